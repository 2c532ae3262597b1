"""Labels stay on their objects after every augmentation."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from oblong import Augment, Dataset, Labels, Loader, OptionError, Recipe, letterbox, open_dataset, read_image
from tests.augmentation.label_checks import AXIS_ALIGNED, IDENTITY, assert_boxes_fit, assert_masks_fit, list_samples
from tests.synthetic_datasets import write_dataset

GEOMETRIC = {
    "mosaic": 1,
    "scale": 0.5,
    "translate": 0.4,
    "degrees": 60,
    "shear": 20,
    "perspective": 0.002,
    "fliplr": 0.5,
    "flipud": 0.5,
}


@pytest.mark.parametrize("recipe", [None, Recipe()])
@pytest.mark.parametrize(
    "options", [*({name: GEOMETRIC[name]} for name in GEOMETRIC), AXIS_ALIGNED, GEOMETRIC], ids=str
)
def test_boxes_fit_objects(dataset, options, recipe):
    # The tip of a rotated and clipped corner can be thinner than a pixel.
    assert_boxes_fit(list_samples(dataset, options, recipe=recipe), quantile=0.9 if options is GEOMETRIC else 1)


def test_mixup_keeps_labels_of_both_images(tmp_path):
    samples = list_samples(open_dataset(write_dataset(tmp_path, 42, object_counts=[1])), {"mixup": 1})
    assert {len(labels) for _, labels in samples} == {2}
    assert_boxes_fit(samples, threshold=60, max_gap=2)


@pytest.mark.parametrize("task", ["segment", "obb"])
@pytest.mark.parametrize("options", [AXIS_ALIGNED, GEOMETRIC], ids=["axis_aligned", "rotated"])
def test_polygons_fit_objects(tmp_path, task, options):
    dataset = open_dataset(write_dataset(tmp_path, 12, task=task, sizes=[(300, 500), (400, 400)]))
    assert_masks_fit(list_samples(dataset, options))


def test_rotation_fits_boxes_to_polygons(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path, 12, task="segment", sizes=[(300, 500)]))
    assert_boxes_fit(list_samples(dataset, {"degrees": 45}), max_gap=1.5)


def test_keypoints_follow_box_corners_and_swap_on_flip(tmp_path):
    dataset, visibilities = open_dataset(write_dataset(tmp_path, 12, task="pose")), []
    for _, labels in list_samples(dataset, AXIS_ALIGNED | {"flipud": 0}):
        corners, is_visible = labels.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], labels.keypoints[..., 2] > 0
        assert np.allclose(labels.keypoints[..., :2][is_visible], corners[is_visible], atol=0.01)
        visibilities.extend(is_visible.ravel())
    assert 0.5 < np.mean(visibilities) < 1
    assert Loader(replace(dataset, flip_index=None), augment=Augment()).augment.fliplr == 0


@pytest.mark.parametrize("options", [{}, AXIS_ALIGNED, GEOMETRIC], ids=["identity", "axis_aligned", "rotated"])
def test_semantic_masks_follow_pixels_and_ignore_padding(tmp_path, options):
    mask = np.zeros((100, 150), np.uint8)
    mask[:, 70:] = 1
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    cv2.imwrite(str(tmp_path / "image.png"), 200 + mask * 50)
    dataset = Dataset.from_memory([tmp_path / "image.png"], semantic_paths=[tmp_path / "mask.png"]).subset([0] * 6)
    (batch,) = Loader(dataset, 150, augment=replace(IDENTITY, **options), fill=0)
    gray = batch.images[:, 0]
    assert np.array_equal(batch.semantic == 255, gray == 0)
    assert set(batch.semantic[gray == 200]) == {0}
    assert set(batch.semantic[gray == 250]) == {1}


def test_crowds_are_in_labels_but_not_in_yolo_targets(dataset):
    masks = np.zeros((2, *dataset.sizes[0]), bool)
    masks[0, 10:30, 10:50] = masks[1, 40:60, 60:90] = True
    labels = Labels.of(classes=[0, 1], masks=masks, crowd=[1, 0])
    (batch,) = Loader(Dataset.from_memory(dataset.paths[:1], [labels]), 160)
    assert batch.labels[0].crowd.tolist() == [True, False]
    assert np.array_equal(batch.labels[0].masks(batch.canvas), batch.placements[0].masks(masks))
    np.testing.assert_allclose(batch.yolo_targets(), [[0, 1, 75 / 160, 53 / 96, 30 / 160, 20 / 96]], atol=1e-6)


def test_identity_augmentation_equals_letterbox(dataset):
    for batch in Loader(dataset, 160, 6, augment=IDENTITY):
        for index, image in zip(batch.indices, batch.images, strict=True):
            resized, _ = letterbox(read_image(dataset.paths[index]), 160, stride=1)
            assert np.array_equal(image.transpose(1, 2, 0), letterbox(resized, batch.canvas, upscale=False)[0])


def test_filter_options_drop_instances(dataset):
    def count_instances(**options):
        return sum(len(labels) for _, labels in list_samples(dataset, {"mosaic": 1, "scale": 0.5} | options))

    assert count_instances() > count_instances(min_visible=0.5) > count_instances(min_visible=1) > 0
    assert count_instances() > count_instances(min_side=30)
    assert count_instances() > count_instances(max_aspect=1.5)


@pytest.mark.parametrize(
    "options",
    [
        {"mosaic": 2},
        {"cutmix": None},
        {"copy_paste_mode": "tile"},
        {"scale": (2, 1)},
        {"hsv_h": "high"},
        {"degrees": float("nan")},
    ],
)
def test_invalid_augment_option_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Augment(**options)
