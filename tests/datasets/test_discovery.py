"""Finding the labels in the directory layouts of public datasets."""

import json
from pathlib import Path

import pytest

from oblong import DatasetError, open_dataset, open_splits
from tests.datasets import samples
from tests.datasets.samples import OBJECTS, get_objects, write_file

WRITERS = {
    "voc": samples.write_voc_files,
    "labelme": samples.write_labelme,
    "yolo": lambda images, labels: write_file(
        samples.write_yolo(images.parent, images.name, labels).rename(labels / "classes.txt"), "cat\ndog\n"
    ),
    "csv": lambda images, labels: samples.write_csv(images, labels / "boxes.csv"),
}


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images", "annots"),
        ("images", "images"),
        ("pics", "ground_truth"),
        ("cells/JPEGImages", "cells/Annotations"),
        ("train/images", "train/boxes"),
    ],
)
def test_annotations_are_found_by_content(tmp_path, file_format, images, labels):
    WRITERS[file_format](tmp_path / images, tmp_path / labels)
    write_file(tmp_path / "training/pipeline.config", "batch_size: 8\n")
    if images.startswith("cells"):
        write_file(tmp_path / "example.jpg", (tmp_path / images / "wide.jpg").read_bytes())
    dataset = open_dataset(tmp_path)
    assert (get_objects(dataset), dataset.problems) == (OBJECTS, [])


@pytest.mark.parametrize("file_format", ["voc", "labelme", "yolo"])
def test_split_directories_under_a_nonstandard_annotation_directory(tmp_path, file_format):
    for split in "train", "val":
        WRITERS[file_format](tmp_path / "images" / split, tmp_path / "annots" / split)
    splits = open_splits(tmp_path)
    assert get_objects(splits.train) == get_objects(splits.val) == OBJECTS
    assert {path.parent.name for path in splits.val.paths} == {"val"}


@pytest.mark.parametrize("file_format", ["voc", "labelme", "yolo"])
def test_several_subdirectories_with_sidecar_labels_are_one_dataset(tmp_path, file_format):
    for name in "day", "night":
        WRITERS[file_format](tmp_path / name, tmp_path / name)
    dataset = open_dataset(tmp_path)
    assert (len(dataset), len(dataset.labels.values)) == (4, 6)


@pytest.mark.parametrize("file_format", WRITERS)
def test_two_annotation_directories_are_ambiguous(tmp_path, file_format):
    for name in "first", "second":
        WRITERS[file_format](tmp_path / "images", tmp_path / name)
    with pytest.raises(DatasetError, match=r"first.*second"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("splits", [[""], ["train", "valid"]])
def test_yaml_with_only_names_opens(tmp_path, splits):
    for split in splits:
        samples.write_yolo(tmp_path, f"./{split}/images", f"./{split}/labels")
    source = write_file(tmp_path / "data.yaml", "nc: 2\nnames: [cat, dog]\n")
    assert get_objects(open_dataset(source)) == get_objects(open_dataset(tmp_path)) == OBJECTS
    assert open_splits(source).is_holdout == (len(splits) == 1)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("images/_annotations.txt", "wide.jpg 10,10,50,50,0\n", "from Roboflow as COCO"),
        ("annotations.xml", '<annotations><image name="wide.jpg"/></annotations>', "from CVAT as COCO"),
        ("via.json", '{"1": {"filename": "wide.jpg", "regions": [{"shape_attributes": {}}]}}', "from VIA"),
        ("images/a.json", '[{"image": "wide.jpg", "annotations": [{"coordinates": {"x": 1}}]}]', "Create ML"),
        ("label_2/wide.txt", "Car 0.00 0 -1.58 58 17 61 20 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n", "KITTI"),
        ("train.csv", 'image_id,bbox\nwide.jpg,"[1, 2, 3, 4]"\n', "as COCO JSON or YOLO"),
    ],
)
def test_unsupported_annotations_are_refused_with_advice(tmp_path, name, content, advice):
    samples.write_images(tmp_path / "images")
    write_file(tmp_path / name, content)
    with pytest.raises(DatasetError, match=f"{name}.*{advice}"):
        open_dataset(tmp_path)
    if not name.startswith("images/"):
        [problem] = open_dataset(tmp_path / "images").problems
        assert name in str(problem)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wide.txt", "A photo of 2 cats, taken in 2019.\n"),
        ("wide.json", json.dumps({"caption": "two cats", "file_name": "wide.jpg", "width": 100})),
        ("metadata.jsonl", json.dumps({"file_name": "wide.jpg", "text": "two cats"})),
        ("captions.csv", "image,caption\nwide.jpg,two cats\n"),
        ("captions.json", json.dumps({"images": [{"file_name": "wide.jpg"}], "annotations": [{"caption": "cats"}]})),
    ],
)
def test_captions_do_not_prevent_opening_an_image_directory(tmp_path, name, content):
    samples.write_images(tmp_path)
    write_file(tmp_path / name, content)
    dataset = open_dataset(tmp_path)
    assert (get_objects(dataset), dataset.problems) == ({"tall": [], "wide": []}, [])


def test_unlabeled_split_does_not_take_the_labels_of_another_split(tmp_path):
    samples.write_images(tmp_path / "test")
    source = write_file(samples.write_yolo(tmp_path, "train", "train"), "train: train\ntest: test\nnames: [cat, dog]")
    assert get_objects(open_dataset(source, "test")) == {"tall": [], "wide": []}


def test_training_runs_beside_a_nested_dataset_are_ignored(tmp_path):
    samples.write_voc(tmp_path / "dataset")
    for name in "train", "train2":
        samples.write_images(tmp_path / "runs" / name)
    assert get_objects(open_dataset(tmp_path)) == OBJECTS


@pytest.mark.parametrize("file_format", ["voc", "labelme", "yolo"])
def test_split_names_pair_image_and_annotation_directories(tmp_path, file_format):
    for split in "train", "val":
        WRITERS[file_format](tmp_path / f"{split}_images", tmp_path / f"{split}_boxes")
    splits = open_splits(tmp_path)
    assert get_objects(splits.train) == get_objects(splits.val) == OBJECTS
    assert {path.parent.name for path in splits.val.paths} == {"val_images"}


def test_unsupported_annotations_beside_split_directories_are_refused(tmp_path):
    for split in "train", "test":
        samples.write_images(tmp_path / split)
    write_file(tmp_path / "train_labels.json", '[{"name": "wide.jpg", "labels": [{"box2d": {}}]}]')
    with pytest.raises(DatasetError, match=r"train_labels\.json: was not read"):
        open_dataset(tmp_path)
    assert not open_dataset(tmp_path, "test").problems


def test_unlabeled_directory_beside_labels_is_excluded_or_reported(tmp_path):
    samples.write_images(tmp_path / "results")
    config = samples.write_darknet(tmp_path / "pets")
    assert len(open_dataset(tmp_path)) == 2
    config.unlink()
    [problem] = open_dataset(tmp_path).problems
    assert problem.file == str(tmp_path / "results")


@pytest.mark.parametrize("other_format", ["voc", "labelme", "yolo"])
@pytest.mark.parametrize("file_format", ["voc", "labelme", "yolo"])
@pytest.mark.parametrize("label_directory", ["images", "labels"])
def test_image_with_labels_in_another_format_is_not_background(tmp_path, file_format, other_format, label_directory):
    suffixes = {"voc": ".xml", "labelme": ".json", "yolo": ".txt"}
    images, labels = tmp_path / "pets/images", tmp_path / "pets" / label_directory
    for name in file_format, other_format:
        WRITERS[name](images, labels)
    if file_format != other_format:
        (labels / f"tall{suffixes[file_format]}").unlink()
        (labels / f"wide{suffixes[other_format]}").unlink()
    dataset = open_dataset(tmp_path / "pets")
    objects = get_objects(dataset)
    assert objects and all(objects[stem] == OBJECTS[stem] for stem in objects)
    assert {(problem.kind, Path(problem.file).stem) for problem in dataset.problems} == {
        ("mixed label formats", stem) for stem in OBJECTS.keys() - objects.keys()
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tall.xml", "<annotation><filename>tall.jpg</filename></annotation>"),
        ("tall.json", '{"shapes": [], "imagePath": "tall.jpg"}'),
        ("tall.json", '{"caption": "an empty box"}'),
    ],
)
def test_image_with_a_file_without_objects_stays_background(tmp_path, name, content):
    source = samples.write_yolo(tmp_path)
    (tmp_path / "labels/train/tall.txt").unlink()
    write_file(tmp_path / "images/train" / name, content)
    dataset = open_dataset(source)
    assert (get_objects(dataset), dataset.problems) == ({"tall": [], "wide": OBJECTS["wide"]}, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", 'image_id,bbox\nphoto_28,"[1, 2, 3, 4]"\n'),
        ("annotation.odgt", '{"ID": "photo_28", "gtboxes": [{"fbox": [1, 2, 3, 4]}]}\n'),
    ],
)
def test_annotations_that_name_an_image_by_its_stem_are_refused(tmp_path, name, content):
    samples.write_images(tmp_path / "images")
    for index in range(45):
        write_file(tmp_path / f"images/photo_{index:02}.jpg", (tmp_path / "images/wide.jpg").read_bytes())
    write_file(tmp_path / name, content)
    with pytest.raises(DatasetError, match=f"{name}: was not read"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("gt/gt.txt", "1,1,912,484,97,109,0,7,1\n", "as COCO JSON"),
        ("gt/gt_wide.txt", "37,11,46,11,46,13,37,13,text\n", "as COCO JSON"),
        ("images/_classes.csv", "filename, cat, dog\nwide.jpg, 0, 1\n", "its own subdirectory"),
    ],
)
def test_possible_labels_are_reported(tmp_path, name, content, advice):
    samples.write_images(tmp_path / "images")
    write_file(tmp_path / name, content)
    [problem] = open_dataset(tmp_path).problems
    assert (problem.file, advice in problem.cause) == (str(tmp_path / name), True)


def test_each_label_directory_uses_its_own_class_list(tmp_path):
    for name in "day", "night":
        WRITERS["yolo"](tmp_path / name, tmp_path / name)
    write_file(tmp_path / "night/classes.txt", "fox\ncat\n")
    for name in "day", "night":
        with (tmp_path / name / "tall.txt").open("a") as stream:
            stream.write("2 0.5 0.5 0.2 0.2\n")
    dataset = open_dataset(tmp_path)
    assert dataset.names == ["cat", "dog", "fox"]
    assert [labels.classes.tolist() for labels in dataset.labels] == [[1], [0, 1], [0], [2, 0]]
    assert [problem.kind for problem in dataset.problems] == ["unknown class"] * 2


@pytest.mark.parametrize(("file_format", "has_yaml"), [("yolo", False), ("yolo", True), ("labelme", False)])
def test_split_lists_in_the_root_are_used(tmp_path, file_format, has_yaml):
    WRITERS[file_format](tmp_path / "images", tmp_path / "labels")
    if has_yaml:
        write_file(tmp_path / "data.yaml", "names: [cat, dog]\n")
    write_file(tmp_path / "train.txt", "./images/wide.jpg\n")
    write_file(tmp_path / "val.txt", "./images/tall.jpg\n")
    splits = open_splits(tmp_path)
    assert not splits.is_holdout
    assert (get_objects(splits.train), get_objects(splits.val)) == (
        {"wide": OBJECTS["wide"]},
        {"tall": OBJECTS["tall"]},
    )


def test_cvat_default_subset_is_the_training_split(tmp_path):
    for subset in "default", "Test":
        source = samples.write_coco(tmp_path, subset)
        source.rename(source.with_stem(f"instances_{subset}"))
    assert Path(open_dataset(tmp_path).source).name == "instances_default.json"


@pytest.mark.parametrize("file_format", ["coco", "voc", "labelme", "yolo"])
def test_test_split_beside_unnamed_data_is_not_trained_on(tmp_path, file_format):
    for name in "batch1", "test":
        if file_format == "coco":
            samples.write_coco(tmp_path, name)
        else:
            WRITERS[file_format](tmp_path / name, tmp_path / name)
    with pytest.raises(DatasetError, match=r"has no split 'train'.*path of the training data"):
        open_dataset(tmp_path)
    assert get_objects(open_dataset(tmp_path, "test")) == OBJECTS


@pytest.mark.parametrize("name", ["pets", "test_dataset", "train_v2"])
def test_background_images_do_not_depend_on_the_dataset_name(tmp_path, name):
    samples.write_voc_files(tmp_path / name / "images", tmp_path / name / "annotations")
    (tmp_path / name / "annotations/tall.xml").unlink()
    assert get_objects(open_dataset(tmp_path / name)) == {"tall": [], "wide": OBJECTS["wide"]}


@pytest.mark.parametrize(("images", "labels"), [("images/train", "labels"), ("images", "labels/day")])
def test_yolo_labels_in_other_subdirectories_than_the_images_are_refused(tmp_path, images, labels):
    samples.write_yolo(tmp_path / "pets", images, labels).unlink()
    with pytest.raises(DatasetError, match="same subdirectories"):
        open_dataset(tmp_path / "pets")


def test_validation_split_without_labels_is_reported(tmp_path):
    samples.write_voc_files(tmp_path / "train", tmp_path / "train")
    samples.write_images(tmp_path / "val")
    assert [problem.cause for problem in open_splits(tmp_path).val.problems].count("has no objects") == 1


@pytest.mark.parametrize("other_format", ["labelme", "yolo"])
def test_subdirectory_with_labels_in_another_format_is_reported(tmp_path, other_format):
    for name, file_format in ("day", "voc"), ("dusk", "voc"), ("night", other_format):
        WRITERS[file_format](tmp_path / name, tmp_path / name)
    samples.write_images(tmp_path / "previews")
    dataset = open_dataset(tmp_path)
    assert (len(dataset), [problem.file for problem in dataset.problems]) == (4, [str(tmp_path / "night")])
