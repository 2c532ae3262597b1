import colorsys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from oblong import Loader, open_dataset
from oblong.loading.kernels import adjust_colors
from tests.augmentation.label_checks import AXIS_ALIGNED, IDENTITY


def test_resampling_kernel_matches_opencv(tmp_path):
    for seed in range(4):
        cv2.imwrite(str(tmp_path / f"{seed}.png"), np.random.default_rng(seed).integers(0, 256, (70, 96, 3), np.uint8))
    dataset, augment = open_dataset(tmp_path), replace(IDENTITY, **AXIS_ALIGNED, mixup=0.5)
    (compiled,), (opencv,) = (Loader(dataset, 96, augment=augment, dtype=dtype) for dtype in (np.uint8, np.uint16))
    assert np.abs(compiled.images - opencv.images / 257).max() < 2.5


@pytest.mark.parametrize("gains", [(0.01, 1.5, 0.7, 0), (-0.4, 0.3, 1.4, 0), (0.9, 1, 1, 1)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_hsv_kernel_matches_colorsys(gains, dtype):
    max_value = np.iinfo(dtype).max
    image = np.random.default_rng(0).integers(0, max_value + 1, (1, 3, 20, 50), dtype)
    image[..., 0, :3] = (0, 114, max_value)
    expected = []
    for pixel in image.reshape(3, -1).T / max_value:
        h, s, v = colorsys.rgb_to_hsv(*pixel)
        expected.append(colorsys.hsv_to_rgb((h + gains[0]) % 1, min(s * gains[1], 1), min(v * gains[2], 1)))
    adjust_colors(image, np.array([gains], float), float(max_value))
    assert np.abs(image.reshape(3, -1).T - np.array(expected)[:, :: -1 if gains[3] else 1] * max_value).max() < 0.55
