"""The invertible transform from an image to a canvas, for pixels and every label type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry.labels import Labels
from oblong.geometry.placement_table import PlacementTable, project_points
from oblong.geometry.sizing import Size, compute_center_offset
lazy from oblong.geometry.boxes import compute_box_corners
lazy from oblong.geometry.mask_warping import warp_masks

type MatrixRow = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class Placement:
    """A transform from a source image to a target, usually a canvas.

    Attributes:
        matrix: The 3x3 homography from source (x, y, 1) to target coordinates, in pixels.
        source: The source's (height, width).
        target: The target's (height, width).
    """

    matrix: tuple[MatrixRow, MatrixRow, MatrixRow]
    source: Size
    target: Size

    @classmethod
    def from_matrix(cls, matrix: ArrayLike, source: Sequence[int], target: Sequence[int]) -> Placement:
        """Build a placement from arrays or lists. `Placement.from_matrix(**saved)` reverses `dataclasses.asdict`."""
        rows: Any = tuple(map(tuple, np.asarray(matrix, np.float64).reshape(3, 3).tolist()))
        return cls(rows, (int(source[0]), int(source[1])), (int(target[0]), int(target[1])))

    @classmethod
    def letterbox(cls, source: Size, content: Size, canvas: Size, center: bool = True) -> Placement:
        """Return the placement that resizes `source` to `content` on `canvas`, centered or at the top left."""
        top, left = (
            (compute_center_offset(content[0], canvas[0]), compute_center_offset(content[1], canvas[1]))
            if center
            else (0, 0)
        )
        return cls(((content[1] / source[1], 0, left), (0, content[0] / source[0], top), (0, 0, 1)), source, canvas)

    @property
    def inverse(self) -> Placement:
        """The transform from the target to the source."""
        return Placement.from_matrix(np.linalg.inv(self.matrix), self.target, self.source)

    @property
    def content_box(self) -> tuple[int, int, int, int]:
        """The target's pixels that the source covers, as x1, y1, x2, y2."""
        x1, y1, x2, y2 = self.boxes([0, 0, self.source[1], self.source[0]], clip=True).round().astype(int).tolist()
        return x1, y1, x2, y2

    @property
    def content(self) -> Size:
        """The (height, width) of `content_box`."""
        x1, y1, x2, y2 = self.content_box
        return y2 - y1, x2 - x1

    def points(self, xy: ArrayLike, *, clip: bool = False) -> NDArray[np.float64]:
        """Transform (..., 2) x, y points, and clip them to the target if `clip`. Extra columns are unchanged."""
        points = _validate_columns(xy, 2, "points")
        points[..., :2] = project_points(np.array(self.matrix), points[..., None, :2])[..., 0, :]
        if clip:
            points[..., :2] = points[..., :2].clip(0, self.target[::-1])
        return points

    def boxes(self, xyxy: ArrayLike, *, clip: bool = False) -> NDArray[np.float64]:
        """Transform (..., 4) x1, y1, x2, y2 boxes, and clip them if `clip`. Extra columns are unchanged."""
        boxes = _validate_columns(xyxy, 4, "boxes")
        corners = self.points(compute_box_corners(boxes), clip=clip)
        boxes[..., :2], boxes[..., 2:4] = corners.min(-2), corners.max(-2)
        return boxes

    def masks(self, masks: ArrayLike, *, fill: float = 0, stride: float | None = None, clip: bool = True) -> Array:
        """Resample masks to the target's size: bilinear for floats, nearest for bools and integers.

        Args:
            masks: (..., H, W). A resolution other than the source's, as models predict, is assumed to span the source.
            fill: The value of pixels that the source does not cover.
            stride: The side of one mask cell in source pixels, if the masks do not span the source exactly.
            clip: Has no effect, because masks always end at the target's edge.
        """
        masks = np.asarray(masks)
        if masks.ndim < 2 or 0 in masks.shape[-2:]:
            raise OptionError(f"masks must have the shape (..., H, W), not {masks.shape}.")
        cell_size = (stride, stride) if stride else np.divide(self.source, masks.shape[-2:])[::-1]
        return warp_masks(masks, np.array(self.matrix) * (*cell_size, 1), self.target, fill)

    def labels(self, labels: Labels, *, flip_index: Sequence[int] | None = None) -> Labels:
        """Transform `labels` and clip them to the target. Objects that are completely outside are dropped.

        `flip_index` is the symmetric partner of each keypoint, for a placement that mirrors the image.
        """
        crop_boxes = np.array([[0, 0, self.source[1], self.source[0]]], np.float64)
        indices = np.zeros(1, np.int64)
        table = PlacementTable(indices, indices, np.array([self.matrix], np.float64), crop_boxes, self.target)
        transformed, visible_fractions = table.transform_labels(labels, np.zeros(len(labels), np.int64), flip_index)
        return transformed[visible_fractions > 0]


def _validate_columns(values: ArrayLike, min_column_count: int, name: str) -> NDArray[np.float64]:
    array = np.asarray(values).astype(np.float64)
    if array.shape == (0,):
        return array.reshape(0, min_column_count)
    if array.ndim == 0 or array.shape[-1] < min_column_count:
        raise OptionError(f"{name} must have the shape (..., {min_column_count}), not {array.shape}.")
    return array
