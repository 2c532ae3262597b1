"""CVAT's rotated boxes, which it exports as an axis-aligned box with a `rotation` attribute."""

import numpy as np
from numpy.typing import ArrayLike

from oblong.array_types import Array
from oblong.geometry.boxes import compute_oriented_corners


def compute_rotated_corners(boxes: ArrayLike, degrees: ArrayLike) -> Array:
    """Return the (N, 4, 2) corners of (N, 4) `x1, y1, x2, y2` boxes, rotated clockwise about their centers."""
    corners = np.reshape(boxes, (-1, 2, 2)).astype(np.float64)
    with np.errstate(all="ignore"):  # A coordinate that is not finite is reported later.
        centers, sides = corners.mean(axis=1), corners[:, 1] - corners[:, 0]
        return compute_oriented_corners(np.column_stack([centers, sides, np.radians(np.ravel(degrees))]))
