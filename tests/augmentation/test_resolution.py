"""Class swapping, thin boxes, and the rules of version 1 for resumed runs."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from oblong import Augment, Dataset, Labels, Loader, OptionError, Recipe
from tests.augmentation.label_checks import IDENTITY
from tests.synthetic_datasets import snapshot_batches

NAMES = ["Left hand", "face", "right hand"]
KEYS_ADDED_AFTER_VERSION_1 = (
    "augmentation_version",
    "flip_classes",
    "augment.cutmix",
    "augment.copy_paste",
    "augment.copy_paste_mode",
)


@pytest.mark.parametrize(
    ("names", "swapped_classes", "expected"),
    [
        (NAMES, None, [2, 1, 0]),
        (NAMES, [0, 2], [2, 1, 0]),
        (NAMES, [0, 1], [0, 1, 2]),
        (["turn_right", "turn_left", "stop"], None, [1, 0, 2]),
        (["left", "light", "up"], None, [0, 1, 2]),
    ],
)
def test_horizontal_flip_swaps_left_and_right_classes(dataset, names, swapped_classes, expected):
    augment, flips = replace(IDENTITY, fliplr=0.5, flipud=0.5), set()
    for batch in Loader(replace(dataset, names=names), 96, augment=augment, swapped_classes=swapped_classes):
        for index, labels, placement in zip(batch.indices, batch.labels, batch.placements, strict=True):
            is_flipped, classes = placement.matrix[0][0] < 0, dataset.labels[index].classes
            assert np.array_equal(labels.classes, np.take(expected, classes) if is_flipped else classes)
            flips.add((is_flipped, placement.matrix[1][1] < 0))
    assert len(flips) == 4


def test_horizontal_flip_swaps_semantic_classes(tmp_path):
    mask = np.tile(np.repeat(np.uint8([0, 0, 1, 255]), 16), (32, 1))
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    dataset = Dataset.from_memory([tmp_path / "mask.png"], names=NAMES, semantic_paths=[tmp_path / "mask.png"])
    for fliplr, expected in ((0, [0, 0, 1, 255]), (1, [255, 1, 2, 2])):
        (batch,) = Loader(dataset, 64, augment=replace(IDENTITY, fliplr=fliplr))
        assert batch.semantic[0, 5, ::16].tolist() == expected


def test_thin_box_is_kept_by_default(dataset):
    thin = Dataset.from_memory([dataset.paths[5]], [Labels.of([[10, 100, 490, 104]], [0])])
    augment = Augment(mosaic=0, scale=0, translate=0)
    assert len(next(iter(Loader(thin, 500, augment=augment))).labels[0]) == 1
    assert len(next(iter(Loader(thin, 500, augment=augment, augmentation_version=1))).labels[0]) == 0


def test_version_1_state_resumes_with_version_1_rules(dataset):
    def create_loader(names, **options):
        return Loader(replace(dataset, names=names), 96, 4, augment=Augment(**options), recipe=Recipe())

    equivalent = create_loader(dataset.names, fliplr=0, max_aspect=100)
    fingerprint = {key: value for key, value in equivalent.fingerprint.items() if key not in KEYS_ADDED_AFTER_VERSION_1}
    state = {"version": 1, "epoch": 1, "step": 3, "identity": fingerprint | {"augment.translate": 0.4}}
    resumed, resumed_again, other = (create_loader(NAMES, translate=translate) for translate in (0.4, 0.4, 0.3))
    expected = snapshot_batches(equivalent.epoch(1, 3))
    assert snapshot_batches(resumed.epoch(1, 3)) != expected
    resumed.load_state_dict(state)
    resumed_again.load_state_dict(resumed.state_dict())
    assert snapshot_batches(resumed) == snapshot_batches(resumed_again) == expected
    with pytest.raises(OptionError, match="translate"):
        other.load_state_dict(state)
    assert (other.augmentation_version, other.augment.fliplr) == (2, 0.5)


def test_state_with_other_class_pairs_or_later_rules_is_rejected(dataset):
    loader = Loader(dataset, augment=Augment())
    with pytest.raises(OptionError, match="flip_classes"):
        loader.load_state_dict(Loader(replace(dataset, names=NAMES), augment=Augment()).state_dict())
    with pytest.raises(OptionError, match="augmentation_version"):
        loader.load_state_dict(loader.state_dict() | {"identity": loader.fingerprint | {"augmentation_version": 3}})
