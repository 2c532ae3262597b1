from dataclasses import replace

import cv2
import numpy as np
import pytest

from oblong import Dataset, Labels, Loader, OptionError, open_dataset
from tests.augmentation.label_checks import assert_masks_fit, list_samples
from tests.synthetic_datasets import write_dataset

A = pytest.importorskip("albumentations")

from oblong.integrations.albumentations import Albumentations  # noqa: E402

TRANSFORMS = {
    "flip": [A.HorizontalFlip(p=1)],
    "rotate_with_reflection": [A.Rotate(60, p=0.8)],
    "nested_affine": [A.OneOf([A.ShiftScaleRotate(0.3, 0.4, p=1)], p=1), A.HorizontalFlip()],
    "perspective": [A.Perspective(0.1, p=1)],
    "crop_and_pad": [A.RandomCrop(70, 90), A.PadIfNeeded(96, 160)],
    "distortion": [A.GridDistortion(distort_limit=0.4, p=1), A.HorizontalFlip()],
}


def create_dataset(directory, task):
    return open_dataset(write_dataset(directory, 14, task=task, sizes=[(96, 160)], sides=(0.3, 0.5)))


@pytest.mark.parametrize("task", ["segment", "obb"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_spatial_transform_moves_polygons(tmp_path, name, task):
    dataset = create_dataset(tmp_path, task)
    samples, unchanged = (
        list_samples(dataset, {}, transform=Albumentations(TRANSFORMS[name])),
        list_samples(dataset, {}),
    )
    # Albumentations resamples masks by nearest neighbor, which these two transforms magnify.
    assert_masks_fit(samples, max_distance=2 if name in ("perspective", "distortion") else 1)
    assert sum(not np.array_equal(new[0], old[0]) for new, old in zip(samples, unchanged, strict=True)) > 14


@pytest.mark.parametrize("name", TRANSFORMS)
def test_spatial_transform_moves_and_swaps_keypoints(tmp_path, name):
    image = np.zeros((96, 160, 3), np.uint8)
    image[38:43, 58:63, 0] = image[48:53, 98:103, 1] = 255
    cv2.imwrite(str(tmp_path / "image.png"), image[..., ::-1])
    labels = Labels.of([[50, 30, 110, 60]], keypoints=[[[60.5, 40.5, 2], [100.5, 50.5, 1], [0, 0, 0]]])
    dataset = Dataset.from_memory([tmp_path / "image.png"], [labels], flip_index=[1, 0, 2]).subset([0] * 12)
    visible_count = 0
    for image, labels in list_samples(dataset, {}, transform=Albumentations(TRANSFORMS[name], dataset.flip_index)):
        ((left, right, absent),) = labels.keypoints
        assert not absent.any()
        assert left[0] < right[0] or not (left[2] and right[2])
        for x, y, visibility in (left, right):
            if visibility:
                assert image[2 - int(visibility), min(int(y), 95), min(int(x), 159)] > 127
                visible_count += 1
    assert visible_count > 24


def test_flip_gives_exact_oriented_boxes(tmp_path):
    dataset = create_dataset(tmp_path, "obb")
    instances = replace(dataset.labels.values, angles=dataset.labels.values.oriented_boxes()[:, 4])
    dataset = replace(dataset, labels=replace(dataset.labels, values=instances))
    flipped = list_samples(dataset, {}, transform=Albumentations(TRANSFORMS["flip"]))
    for (_, labels), (_, expected) in zip(flipped, list_samples(dataset, {"fliplr": 1}), strict=True):
        np.testing.assert_allclose(labels.oriented_boxes(), expected.oriented_boxes(), atol=1e-3)


def test_spatial_transform_moves_semantic_mask_and_ignores_padding(tmp_path):
    mask = np.zeros((96, 160), np.uint8)
    mask[:, 70:] = 1
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    cv2.imwrite(str(tmp_path / "image.png"), 200 + mask * 50)
    dataset = Dataset.from_memory([tmp_path / "image.png"], semantic_paths=[tmp_path / "mask.png"]).subset([0] * 6)
    (batch,) = Loader(dataset, 160, transform=Albumentations([A.Rotate((30, 60), p=1)]))
    for gray_level, class_id in ((0, 255), (200, 0), (250, 1)):
        assert (batch.semantic[batch.images[:, 0] == gray_level] == class_id).mean() > 0.99


def test_transform_that_changes_canvas_size_is_rejected(tmp_path):
    with pytest.raises(OptionError, match="shape"):
        list(Loader(create_dataset(tmp_path, "segment"), 160, transform=Albumentations([A.RandomCrop(64, 64)])))
