"""Conversions between box formats: corners, oriented boxes and normalized YOLO boxes."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oblong.array_types import Array
from oblong.geometry.ragged import Polygons, Ragged

_CORNER_COLUMNS = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])


def compute_box_corners(boxes: Array) -> Array:
    """Return the (..., 4, 2) corners of (..., 4) x1, y1, x2, y2 boxes, clockwise from the top left."""
    return boxes[..., _CORNER_COLUMNS]


def fit_oriented_boxes(polygons: Polygons, angles: Array | None) -> NDArray[np.float32]:
    """Return an (N, 5) oriented box around each object, in the format of `Labels.oriented_boxes`.

    The boxes have the (N,) `angles` in radians or, if `angles` is None, the minimum area.
    """
    points: Ragged[Array] = Ragged(polygons.values.values, polygons.values.offsets[polygons.offsets])
    if angles is None:
        rectangles = map(cv2.minAreaRect, points)
        result = np.array([(*center, *sides, np.radians(angle)) for center, sides, angle in rectangles]).reshape(-1, 5)
    else:
        rotations = np.exp(1j * angles.astype(np.float64))
        unrotated = ((points.values @ (1, 1j)) / rotations.repeat(points.lengths)).view(np.float64).reshape(-1, 2)
        low, high = (extreme.reduceat(unrotated, points.offsets[:-1]) for extreme in (np.minimum, np.maximum))
        centers = (low + high) / 2 @ (1, 1j) * rotations
        result = np.column_stack([centers.real, centers.imag, high - low, angles])
    is_tall = result[:, 2] < result[:, 3]
    result[is_tall, 2:4] = result[is_tall, 3:1:-1]
    result[:, 4] = (result[:, 4] + is_tall * np.pi / 2 + np.pi / 4) % np.pi - np.pi / 4
    return result.astype(np.float32)


def compute_oriented_corners(boxes: ArrayLike) -> NDArray[np.float64]:
    """Return the (N, 4, 2) corners of (N, 5) oriented boxes."""
    x, y, long_side, short_side, angle = np.asarray(boxes, np.float64).reshape(-1, 5).T[..., None]
    points = x + 1j * y + (long_side * (-1, 1, 1, -1) + 1j * short_side * (-1, -1, 1, 1)) / 2 * np.exp(1j * angle)
    return np.stack([points.real, points.imag], -1)


def convert_to_yolo_boxes(boxes: Array, size: ArrayLike) -> Array:
    """Convert (N, 4) x1, y1, x2, y2 boxes to normalized center x, center y, width and height.

    `size` is one (height, width), or an (N, 2) array with one for each box.
    """
    scale = np.asarray(size, boxes.dtype)[..., ::-1]
    return np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / (2 * scale), (boxes[:, 2:] - boxes[:, :2]) / scale], 1)
