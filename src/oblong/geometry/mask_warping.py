"""Resampling masks through a matrix."""

import cv2
import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.geometry.placement_table import is_axis_aligned
from oblong.geometry.sizing import Size

_TO_PIXEL_CENTERS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


def invert_for_opencv(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the inverse of `matrix` in OpenCV's coordinates, in which pixel centers are integers."""
    return np.linalg.inv(matrix @ _TO_PIXEL_CENTERS) @ _TO_PIXEL_CENTERS


def warp_masks(masks: Array, matrix: NDArray[np.float64], size: Size, fill: float) -> Array:
    """Warp (..., H, W) `masks` by the (3, 3) `matrix` to (..., *size). Uncovered pixels get `fill`."""
    height, width = masks.shape[-2:]
    inverse = np.linalg.inv(matrix)
    x, y = np.arange(size[1]) + 0.5, np.arange(size[0])[:, None] + 0.5
    if axis_aligned := is_axis_aligned(matrix):
        columns, rows = (
            (inverse[0, 0] * x + inverse[0, 2]) / inverse[2, 2],
            (inverse[1, 1] * y + inverse[1, 2]) / inverse[2, 2],
        )
    else:
        columns, rows, depth = (a * x + b * y + c for a, b, c in inverse)
        columns, rows = columns / depth, rows / depth
    is_outside = (columns < 0) | (columns >= width) | (rows < 0) | (rows >= height)
    if masks.dtype.kind == "f":
        result = _interpolate(masks, matrix, size)
    else:
        # The epsilon makes a center on the boundary between two cells independent of rounding error.
        columns, rows = (columns + 1e-9).clip(0, width - 1).astype(int), (rows + 1e-9).clip(0, height - 1).astype(int)
        result = masks.take(rows[:, 0], -2).take(columns, -1) if axis_aligned else masks[..., rows, columns]
    if is_outside.any():
        np.copyto(result, masks.dtype.type(fill), where=is_outside)
    return result


def _interpolate(masks: Array, matrix: NDArray[np.float64], size: Size) -> Array:
    flat = masks.reshape(-1, *masks.shape[-2:]).astype(np.float32, copy=False)
    result = np.empty((len(flat), *size), np.float32)
    inverse, flags = invert_for_opencv(matrix), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for mask, target in zip(flat, result, strict=True):
        cv2.warpPerspective(mask, inverse, size[::-1], target, flags, cv2.BORDER_REPLICATE)
    return result.reshape(*masks.shape[:-2], *size).astype(masks.dtype, copy=False)
