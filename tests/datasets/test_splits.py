import shutil
import time

import numpy as np
import pytest
from PIL import Image

from oblong import DatasetError, open_dataset, open_splits
from oblong.datasets.duplicates import compute_content_hashes
from oblong.datasets.symmetry import compute_class_flip_index
from tests.datasets import samples
from tests.datasets.samples import get_objects, write_file


def write_noise_images(root, stems, split="train", seed=None):
    """Write a YOLO image and label for each stem. The pixels depend on `seed`, or else on the stem."""
    for stem in stems:
        pixels = np.random.default_rng(list(stem.encode()) if seed is None else seed).integers(0, 256, (20, 30, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(write_file(root / f"images/{split}/{stem}.jpg", ""))
        write_file(root / f"labels/{split}/{stem}.txt", "0 0.5 0.5 0.4 0.4\n")
    return write_file(root / "data.yaml", "train: images/train\nnames: [part]\n")


def get_stems(dataset):
    return {path.stem for path in dataset.paths}


def test_holdout_is_seeded_and_near_its_fraction(tmp_path):
    source = write_noise_images(tmp_path, map(str, range(200)))
    first, second, other = (open_splits(source, seed=seed, holdout=0.25) for seed in (0, 0, 1))
    assert get_stems(first.val) == get_stems(second.val) != get_stems(other.val)
    assert sorted([*first.train.paths, *first.val.paths]) == list(open_dataset(source).paths)
    assert 35 <= len(first.val) <= 65
    assert first.is_holdout and f"{len(first.val)} of the 200 images are held out" in first.note


def test_holdout_keeps_sides_when_images_are_added(tmp_path):
    before = open_splits(write_noise_images(tmp_path, map(str, range(60))))
    for path in before.val.paths:
        shutil.copy(path, path.with_stem(f"0 copy of {path.stem}"))
    after = open_splits(write_noise_images(tmp_path, map(str, range(60, 120))))
    assert get_stems(before.train) < get_stems(after.train)
    assert get_stems(before.val) | {f"0 copy of {stem}" for stem in get_stems(before.val)} <= get_stems(after.val)


def test_holdout_keeps_roboflow_copies_on_one_side(tmp_path):
    stems = [f"photo{index}_jpg.rf.{index * 3 + copy:032x}" for index in range(40) for copy in range(3)]
    splits = open_splits(write_noise_images(tmp_path, stems))
    train_sources, val_sources = (
        {stem.split("_")[0] for stem in get_stems(side)} for side in (splits.train, splits.val)
    )
    assert val_sources and train_sources.isdisjoint(val_sources) and "too high" not in splits.note


def test_holdout_of_identical_images_reports_the_leak(tmp_path):
    splits = open_splits(write_noise_images(tmp_path, map(str, range(10)), seed=0))
    assert (len(splits.train), len(splits.val)) == (9, 1) and "too high" in splits.note


def test_holdout_version_1_is_the_released_permutation(tmp_path):
    write_noise_images(tmp_path, [f"{index:02}" for index in range(30)])
    write_file(tmp_path / "list.txt", "".join(f"images/train/{index:02}.jpg\n" for index in [5, 5, *range(30)]))
    splits = open_splits(
        write_file(tmp_path / "data.yaml", "train: list.txt\nnames: [part]"), seed=3, holdout_version=1
    )
    assert get_stems(splits.val) == {f"{index:02}" for index in np.random.default_rng(3).permutation(30)[:3]}
    assert len(splits.train) == 27


def test_list_file_repeats_oversample_the_training_split_only(tmp_path):
    write_noise_images(tmp_path, map(str, range(20)))
    write_file(tmp_path / "list.txt", "".join(f"images/train/{index}.jpg\n" for index in range(20)) * 3)
    splits = open_splits(write_file(tmp_path / "data.yaml", "train: list.txt\nnames: [part]"))
    assert len(splits.train) == len(splits.train.labels.values) == 3 * (20 - len(splits.val))
    assert not splits.train.problems and get_stems(splits.train).isdisjoint(get_stems(splits.val))


@pytest.mark.parametrize("entry", ["images/val", "empty.txt"])
def test_empty_validation_split_gives_a_holdout(tmp_path, entry):
    source = write_noise_images(tmp_path, map(str, range(10)))
    (tmp_path / "images/val").mkdir()
    write_file(tmp_path / "empty.txt", "\n")
    assert open_splits(write_file(source, source.read_text() + f"val: {entry}")).is_holdout


def test_shared_images_are_reported_through_links_and_copies(tmp_path):
    write_noise_images(tmp_path, ["a", "b", "c", f"d_jpg.rf.{1:032}"])
    source = write_noise_images(tmp_path, ["new", f"d_jpg.rf.{2:032}"], "val")
    (tmp_path / "images/val/link.jpg").symlink_to(tmp_path / "images/train/a.jpg")
    shutil.copy(tmp_path / "images/train/b.jpg", tmp_path / "images/val/copy.jpg")
    splits = open_splits(write_file(source, source.read_text() + "val: images/val"))
    assert [problem.file.rpartition("/")[2][:4] for problem in splits.val.problems] == ["copy", "d_jp", "link"]
    assert "3 of them are training images too" in splits.note


def test_content_hash_distinguishes_uncompressed_images_by_one_pixel(tmp_path):
    pixels = np.zeros((300, 300), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.bmp")
    pixels[70, 5] = 1
    Image.fromarray(pixels).save(tmp_path / "b.bmp")
    assert len(set(compute_content_hashes([str(tmp_path / name) for name in ("a.bmp", "b.bmp")]))) == 2


def test_coco_ids_survive_the_index_subset_and_alignment(tmp_path):
    def rename_image(document):
        document["images"][1]["id"] = document["annotations"][2]["image_id"] = "007"

    source = samples.write_coco(tmp_path, modify=rename_image)
    samples.write_coco(tmp_path, "val", ["dog", "cat"])
    time.sleep(0.05)
    for dataset in open_dataset(source), open_dataset(source):
        assert (dataset.image_ids, dataset.subset([1]).image_ids, dataset.category_ids) == ([0, "007"], ["007"], [5, 6])
    val = open_splits(source).val
    assert dict(zip(val.names, val.category_ids, strict=True)) == {"cat": 6, "dog": 5}


def test_relative_path_is_resolved_under_base_directories(tmp_path):
    samples.write_yolo(tmp_path / "storage/pets")
    source = write_file(
        tmp_path / "a/b/data.yaml", "path: pets\ntrain: images/train\nnames: [cat, dog]\ncolors: ['#00ff00']"
    )
    dataset = open_dataset(source, base_directories=[tmp_path / "storage"])
    assert (get_objects(dataset), dataset.problems, dataset.settings) == (samples.OBJECTS, [], {"colors": ["#00ff00"]})
    with pytest.raises(DatasetError, match="are not at"):
        open_dataset(source)


def test_two_value_keypoint_at_the_origin_is_missing(tmp_path):
    source = write_noise_images(tmp_path, ["a"])
    write_file(tmp_path / "labels/train/a.txt", "0 0.5 0.5 0.4 0.4 0 0 0 0.5 0.5 0.5\n")
    dataset = open_dataset(write_file(source, source.read_text() + "kpt_shape: [3, 2]"))
    assert dataset.labels[0].keypoints.tolist() == [[[0, 0, 0], [0, 10, 2], [15, 10, 2]]]


def test_class_flip_index_swaps_left_and_right_pairs():
    names = ["Left hand", "face", "right hand", "left foot", "turn_right", "turn_left"]
    assert compute_class_flip_index(names) == (2, 1, 0, 3, 5, 4)
    assert compute_class_flip_index(names, [0, 4, 5]) == (0, 1, 2, 3, 5, 4)
    assert compute_class_flip_index(names, 0) is compute_class_flip_index(["left", "up"]) is None


def test_roboflow_export_without_a_validation_directory_gives_a_holdout(tmp_path):
    samples.write_yolo(tmp_path, "train/images", "train/labels")
    entries = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat, dog]\n"
    source = write_file(tmp_path / "data.yaml", entries)
    splits = open_splits(source)
    assert splits.is_holdout and get_objects(splits.train) | get_objects(splits.val) == samples.OBJECTS
    write_file(tmp_path / "valid/labels/wide.txt", "0 0.5 0.5 0.4 0.4\n")
    with pytest.raises(DatasetError, match="val images are not at"):
        open_splits(source)
