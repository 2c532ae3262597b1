import cv2
import numpy as np
import pytest

from oblong import Augment, Loader, open_dataset
from tests.augmentation.label_checks import IDENTITY
from tests.synthetic_datasets import write_dataset


@pytest.mark.parametrize(
    ("sides", "options", "is_exact"),
    [
        ((0.02, 0.04), {}, True),
        ((0.2, 0.4), {"reduce_jpeg": False}, True),
        ((0.02, 0.04), {"reduce_jpeg": True}, False),
        ((0.02, 0.04), {"augmentation_version": 1}, False),
    ],
)
def test_small_objects_train_on_the_pixels_of_evaluation(tmp_path, sides, options, is_exact):
    dataset = open_dataset(write_dataset(tmp_path, 2, sizes=[(900, 1200)], suffix=".jpg", sides=sides))
    (training,) = Loader(dataset, 256, augment=IDENTITY, shuffle=False, **options)
    (evaluation,) = Loader.for_evaluation(dataset, 256)
    assert np.array_equal(training.images, evaluation.images) == is_exact


def test_reduced_jpeg_decoding_is_training_only_and_stays_aligned(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path, 2, sizes=[(1203, 1601)], suffix=".jpg", object_counts=[1]))
    identity = Augment(mosaic=0, scale=0, translate=0, fliplr=0, hsv_h=0, hsv_s=0, hsv_v=0)
    (reduced,) = Loader(dataset, 192, augment=identity, shuffle=False, fill=0)
    (full,) = Loader.for_evaluation(dataset, 192, fill=0)
    assert not np.array_equal(reduced.images, full.images)
    for image, labels in zip(reduced.images, reduced.labels, strict=True):
        moments = cv2.moments(image[labels.classes[0]])
        center = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        assert np.allclose(center, labels.boxes.reshape(2, 2).mean(0), atol=0.1)


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_16_bit_images_with_any_channel_count_reach_the_batch(tmp_path, channels):
    pixels = np.random.default_rng(0).integers(0, 65536, (channels, 32, 64), np.uint16)
    if channels == 3:
        cv2.imwrite(str(tmp_path / "a.png"), pixels[::-1].transpose(1, 2, 0))
    else:
        cv2.imwritemulti(str(tmp_path / "a.tif"), list(pixels))
    dataset = open_dataset(tmp_path, channels=channels)
    assert np.array_equal(next(iter(Loader(dataset, 64, dtype=np.uint16))).images[0], pixels)
    assert np.array_equal(next(iter(Loader(dataset, 64))).images[0], np.rint(pixels / 257))
    assert next(iter(Loader(dataset, 64, augment=Augment(degrees=10, mixup=1)))).images.shape == (1, channels, 32, 64)
