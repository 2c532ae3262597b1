"""Label rules that prevent silently wrong training data."""

import json
import os
import time

import numpy as np
import pytest
from PIL import Image

import oblong
from oblong import DatasetError, Labels, OptionError, open_dataset, open_splits
from oblong.io import limits
from tests.datasets import samples
from tests.datasets.samples import OBJECTS, get_objects, write_file, write_voc_sample
from tests.synthetic_datasets import write_dataset


def get_kinds(dataset):
    return sorted({problem.kind for problem in dataset.problems})


def test_voc_digit_classes_are_matched_by_name(tmp_path):
    for split, digits in ("train", "0123"), ("val", "13"):
        for digit in digits:
            write_voc_sample(tmp_path / split / f"{digit}.png", [(digit, [5, 5, 30, 30])])
    splits = open_splits(tmp_path)
    assert splits.train.names == ["0", "1", "2", "3"]
    assert splits.val.labels.values.classes.tolist() == [1, 3]


def test_class_ids_agree_however_a_split_is_opened(tmp_path):
    for split, names in ("train", ["bird", "cat", "dog"]), ("val", ["Dog", "fox"]), ("test", ["ant", "fox"]):
        write_voc_sample(tmp_path / split / "a.png", [(name, [5, 5, 30, 30]) for name in names])
    for val in open_dataset(tmp_path, "val"), open_dataset(tmp_path / "val"), open_splits(tmp_path).val:
        assert (val.names, val.labels[0].classes.tolist()) == (["bird", "cat", "dog", "fox"], [2, 3])
    assert open_dataset(tmp_path, "test").labels[0].classes.tolist() == [4, 3]
    assert get_kinds(open_splits(tmp_path).val) == ["class only in validation", "merged classes"]


def test_coco_class_ids_agree_when_only_the_validation_file_is_opened(tmp_path):
    samples.write_coco(tmp_path)
    val = open_dataset(samples.write_coco(tmp_path, "val", ["dog", "cat"]))
    assert (val.names, val.category_ids, get_objects(val)) == (["cat", "dog"], [6, 5], OBJECTS)


def test_free_text_names_are_merged_but_letters_and_declared_names_are_not(tmp_path):
    names = ["stop sign", "stop sign", "Stop  Sign", "a", "A"]
    write_voc_sample(tmp_path / "a.png", [(name, [index, 5, 30, 30]) for index, name in enumerate(names)])
    dataset = open_dataset(tmp_path)
    assert (dataset.names, dataset.labels[0].classes.tolist()) == (["A", "a", "stop sign"], [2, 2, 2, 1, 0])
    assert get_kinds(dataset) == ["merged classes"]
    write_file(tmp_path / "classes.txt", "stop sign\nStop  Sign\na\nA\n")
    assert open_dataset(tmp_path).labels[0].classes.tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("file_format", ["coco", "voc"])
def test_cvat_rotation_turns_the_box_clockwise(tmp_path, file_format):
    if file_format == "coco":
        rotated = {"bbox": [30, 25, 40, 10], "attributes": {"occluded": False, "rotation": 30.0}}

        def modify(document):
            document["annotations"][0].update(rotated)
            document["annotations"][2]["segmentation"] = [[6, 15, 30, 15, 30, 45]]

        samples.write_coco(tmp_path, modify=modify)
    else:
        attribute = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
        write_voc_sample(tmp_path / "a.png", [("cat", [30, 25, 70, 35], attribute)])
    dataset = open_dataset(tmp_path)
    np.testing.assert_allclose(dataset.labels[0].oriented_boxes()[0], [50, 30, 40, 10, np.pi / 6], atol=1e-3)
    np.testing.assert_allclose(dataset.labels[0].boxes[0], [30.18, 15.67, 69.82, 44.33], atol=0.01)
    assert dataset.labels.values.polygons.lengths.tolist() == [1, 0, 1][: len(dataset.labels.values)]


def test_swapped_corners_are_ordered_and_images_with_only_invalid_boxes_are_excluded(tmp_path):
    boxes = {"swapped": [80, 50, 40, 20], "empty": [5, 5, 5, 30], "outside": [200, 5, 300, 30], "valid": [1, 2, 30, 40]}
    for stem, box in (boxes | {"normalized": [0.1, 0.2, 0.5, 0.6]}).items():
        write_voc_sample(tmp_path / f"{stem}.png", [("cat", box)])
    assert get_objects(open_dataset(tmp_path)) == {
        "swapped": [("cat", [40, 20, 80, 50])],
        "valid": [("cat", boxes["valid"])],
    }


def test_coco_image_with_only_an_undecodable_annotation_is_excluded(tmp_path):
    source = samples.write_coco(tmp_path, modify=lambda document: document["annotations"][2].update(category_id=[6]))
    assert get_objects(open_dataset(source)) == {"wide": OBJECTS["wide"]}


@pytest.mark.parametrize("file_format", ["voc", "coco", "csv", "labelme", "dota", "memory"])
def test_normalized_boxes_are_refused_in_pixel_formats(tmp_path, file_format):
    box, image = [0.1, 0.2, 0.5, 0.6], tmp_path / "wide.jpg"
    samples.write_images(tmp_path)
    shape = {"label": "cat", "shape_type": "rectangle", "points": [box[:2], box[2:]]}
    document = {
        "images": [{"id": 1, "file_name": image.name}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box}],
    }
    write = {
        "voc": lambda: write_voc_sample(image, [("cat", box)]),
        "coco": lambda: write_file(tmp_path / "a.json", json.dumps(document)),
        "csv": lambda: write_file(tmp_path / "a.csv", "wide.jpg,0.1,0.2,0.5,0.6,cat"),
        "labelme": lambda: write_file(tmp_path / "wide.json", json.dumps({"shapes": [shape]})),
        "dota": lambda: write_file(tmp_path / "wide.txt", "0.1 0.2 0.5 0.2 0.5 0.6 0.1 0.6 cat 0"),
        "memory": lambda: oblong.Dataset.from_memory([image], [Labels.of([box])]),
    }[file_format]
    with pytest.raises(DatasetError, match="normalized, but boxes must be in pixels"):
        write()
        open_dataset(tmp_path)


def test_voc_difficult_objects_are_not_targets(tmp_path):
    objects = [
        ("cat", [1, 1, 50, 50], "<difficult>0</difficult>"),
        *[("cat", [x, 5, 20, 20], "<difficult>1</difficult>") for x in (5, 6)],
    ]
    write_voc_sample(tmp_path / "a.png", objects)
    labels = open_dataset(tmp_path).labels[0]
    assert (labels.crowd.tolist(), labels.boxes[0].tolist()) == ([False, True, True], [1, 1, 50, 50])


def write_voc_mask(root, class_ids):
    mask = np.zeros((60, 100), np.uint8)
    mask[:, :40], mask[:, 60:] = class_ids
    Image.fromarray(mask).save(write_file(root / "SegmentationClass/a.png", ""))


@pytest.mark.parametrize(
    ("names", "mask_ids", "class_list"),
    [
        (["cat", "dog"], [8, 12], ""),
        (["cat", "dog"], [1, 2], ""),
        (["nut", "bolt"], [2, 1], ""),
        (["nut", "bolt"], [1, 2], "nut\nbolt"),
    ],
)
def test_voc_mask_ids_index_the_class_names(tmp_path, names, mask_ids, class_list):
    objects = zip(names, ([0, 0, 40, 60], [60, 0, 100, 60]), strict=True)
    write_voc_sample(tmp_path / "JPEGImages/a.png", objects, tmp_path / "Annotations")
    write_voc_mask(tmp_path, mask_ids)
    if class_list:
        write_file(tmp_path / "classes.txt", class_list)
    dataset = open_dataset(tmp_path)
    assert [dataset.names[class_id] for class_id in [0, *mask_ids]] == ["background", *names]
    assert (dataset.labels[0].classes.tolist(), dataset.problems) == (mask_ids, [])


def test_voc_mask_ids_in_an_unknown_order_are_reported(tmp_path):
    root = tmp_path / "parts"
    write_voc_sample(root / "JPEGImages/a.png", [("nut", [0, 0, 40, 60])], root / "Annotations")
    write_voc_mask(root, [5, 5])
    assert get_kinds(open_dataset(root)) == ["unknown mask classes"]


def test_voc_masks_need_no_xml(tmp_path):
    Image.new("RGB", (100, 60)).save(write_file(tmp_path / "JPEGImages/a.jpg", ""))
    write_voc_mask(tmp_path, [1, 2])
    assert open_dataset(tmp_path).names == ["0", "1", "2"]
    write_file(tmp_path / "class_names.txt", "_background_\nnut\nbolt\n")
    dataset = open_dataset(tmp_path)
    assert (dataset.names, dataset.paths[0].suffix) == (["_background_", "nut", "bolt"], ".jpg")
    assert list(dataset.semantic_paths) == [tmp_path / "SegmentationClass/a.png"]


@pytest.mark.parametrize("line", ["{}", "JPEGImages/{}.jpg", "./JPEGImages/{0}.jpg ./Annotations/{0}.xml"])
def test_voc_split_lists_in_the_root_are_used(tmp_path, line):
    (samples.write_voc(tmp_path) / "ImageSets/Main/train.txt").unlink()
    write_file(tmp_path / "train.txt", line.format("wide"))
    write_file(tmp_path / "valid.txt", line.format("tall"))
    for splits in open_splits(tmp_path), open_splits(tmp_path / "train.txt"):
        assert (get_objects(splits.train), get_objects(splits.val)) == (
            {"wide": OBJECTS["wide"]},
            {"tall": OBJECTS["tall"]},
        )


@pytest.mark.parametrize(("crowd_count", "expected"), [(1, [True, False, False]), (2, [False] * 3)])
def test_coco_crowds_are_instances_only_if_they_are_the_majority(tmp_path, crowd_count, expected):
    def modify(document):
        for annotation in document["annotations"][:crowd_count]:
            annotation["iscrowd"] = 1

    dataset = open_dataset(samples.write_coco(tmp_path, modify=modify))
    assert dataset.labels.values.crowd.tolist() == expected
    assert get_kinds(dataset) == ["crowds as instances"] * (crowd_count - 1)


def test_loader_state_from_other_labels_is_refused_with_the_cause(tmp_path):
    samples.write_images(tmp_path)
    before, after = (
        oblong.Dataset.from_memory([tmp_path / "wide.jpg"], [Labels.of([[5, 5, 30, 30]], crowd=[is_crowd])])
        for is_crowd in (False, True)
    )
    with pytest.raises(OptionError, match=r"labels changed.*read them differently"):
        oblong.Loader(after, 64).load_state_dict(oblong.Loader(before, 64).state_dict())


def test_darknet_comments_are_ignored(tmp_path):
    source = samples.write_darknet(tmp_path)
    write_file(
        source,
        "# pets\n;old\nclasses = 2 # cat, dog\ntrain = data/train.txt\t# list\n#valid = x\nnames = obj.names ; x\n",
    )
    write_file(tmp_path / "obj.names", "# one class on each line\ncat\ndog\n")
    assert get_objects(open_dataset(source)) == OBJECTS


def test_list_file_may_name_a_file_that_is_not_utf_8(tmp_path):
    source, stem = samples.write_darknet(tmp_path), os.fsdecode(b"caf\xe9")
    for path in list(tmp_path.rglob("wide.*")):
        path.rename(path.with_stem(stem))
    write_file(tmp_path / "train.txt", b"obj_train_data/caf\xe9.jpg\n")
    time.sleep(0.05)
    assert get_objects(open_dataset(source)) == get_objects(open_dataset(source)) == {stem: OBJECTS["wide"]}


def test_class_limit_applies_to_name_files_and_from_memory(tmp_path):
    names = [f"class{index}" for index in range(limits.MAX_CLASSES + 1)]
    samples.write_yolo(tmp_path).unlink()
    write_file(tmp_path / "classes.txt", "\n".join(names))
    with pytest.raises(DatasetError, match=r"classes\.txt.*limit is 100,000"):
        open_dataset(tmp_path)
    with pytest.raises(DatasetError, match="limit is 100,000"):
        oblong.Dataset.from_memory([tmp_path / "images/train/wide.jpg"], names=names)


@pytest.mark.parametrize("file_format", ["voc", "coco", "csv", "memory"])
@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_in_another_box_format_are_refused(tmp_path, file_format, box_format):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(0, [100, 60], (80, 2, 2)), axis=1).reshape(-1, 4)
    top_left, sides = corners[:, :2], corners[:, 2:] - corners[:, :2]
    boxes = {"xyxy": corners, "xywh": np.c_[top_left, sides], "cxcywh": np.c_[top_left + sides / 2, sides]}
    rows, image = boxes[box_format].tolist(), tmp_path / "wide.jpg"
    samples.write_images(tmp_path)
    if file_format == "voc":
        write_voc_sample(image, [("cat", row) for row in rows])
    elif file_format == "csv":
        write_file(tmp_path / "a.csv", "".join("wide.jpg,{},{},{},{},cat\n".format(*row) for row in rows))
    elif file_format == "coco":
        annotations = [{"image_id": 1, "category_id": 1, "bbox": row} for row in rows]
        document = {"images": [{"id": 1, "file_name": image.name}], "annotations": annotations}
        write_file(tmp_path / "a.json", json.dumps(document))

    def read_boxes():
        is_memory = file_format == "memory"
        dataset = oblong.Dataset.from_memory([image], [Labels.of(rows)]) if is_memory else open_dataset(tmp_path)
        return dataset.labels.values.boxes

    if box_format == ("xywh" if file_format == "coco" else "xyxy"):
        np.testing.assert_allclose(read_boxes(), corners, atol=1e-3)
    else:
        first_fields = {"xyxy": "x1, y1", "xywh": "x, y", "cxcywh": "center x"}[box_format]
        with pytest.raises(DatasetError, match=rf"They fit as \[{first_fields},"):
            read_boxes()


def test_boxes_that_are_all_drawn_in_reverse_are_not_another_box_format(tmp_path):
    corners = np.sort(np.random.default_rng(0).uniform(0, [100, 60], (80, 2, 2)), axis=1)
    write_voc_sample(tmp_path / "a.png", [("cat", box) for box in corners[:, ::-1].reshape(-1, 4)])
    np.testing.assert_allclose(open_dataset(tmp_path).labels.values.boxes, corners.reshape(-1, 4), atol=1e-3)


def test_cvat_masks_that_stay_crowds_are_reported(tmp_path):
    source = samples.write_coco_with_shapes(tmp_path)
    assert not open_dataset(source).problems
    write_file(source, source.read_text().replace('"iscrowd"', '"attributes": {"occluded": false}, "iscrowd"'))
    dataset = open_dataset(source)
    assert (dataset.labels.values.crowd.tolist(), get_kinds(dataset)) == ([False, False, True], ["masks as crowds"])


def test_polygons_of_two_lengths_are_not_read_as_keypoints(tmp_path):
    data_yaml = write_dataset(tmp_path, 2, object_counts=[1])
    for index, vertex_count in enumerate((6, 7)):  # rows of 13 and 15 numbers; their mean fits 3 keypoints
        angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
        points = 0.5 + 0.3 * np.column_stack([np.cos(angles), np.sin(angles)])
        (tmp_path / f"labels/train/{index:04}.txt").write_text(f"0 {' '.join(map(str, points.ravel()))}")
    labels = open_dataset(data_yaml).labels.values
    assert labels.keypoints is None and labels.polygons.values.lengths.tolist() == [6, 7]
