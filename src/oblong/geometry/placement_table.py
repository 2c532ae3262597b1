"""Many placements in flat arrays, and the transformation of labels by them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.geometry.labels import EMPTY_PARTS, Labels
from oblong.geometry.ragged import Indices, Polygons, Ragged
from oblong.geometry.sizing import Size
lazy from oblong.geometry.polygon_clipping import transform_objects

type Float64Array = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class PlacementTable:
    """T placements of image crops on canvases of one size. A letterbox has one, and a mosaic has several.

    Attributes:
        layers: (T,) canvas index of each placement, ascending.
        images: (T,) dataset index of each source image.
        matrices: (T, 3, 3) homographies from source pixels to canvas pixels.
        crop_boxes: (T, 4) visible region of each source image, as x1, y1, x2, y2.
        canvas: The (height, width) of every canvas.
    """

    layers: Indices
    images: Indices
    matrices: Float64Array
    crop_boxes: Float64Array
    canvas: Size

    def __getitem__(self, rows: slice | Array) -> PlacementTable:
        return PlacementTable(
            self.layers[rows], self.images[rows], self.matrices[rows], self.crop_boxes[rows], self.canvas
        )

    def transform_labels(
        self, labels: Labels, placement_indices: Indices, flip_index: Sequence[int] | None
    ) -> tuple[Labels, Float64Array]:
        """Transform object i by the placement `placement_indices[i]`, and clip it to the crop box and the canvas.

        Return all N objects, and the (N,) fraction of each box's area that remains visible.
        """
        source_polygons = labels.get_polygons()
        parts = EMPTY_PARTS if source_polygons is None else source_polygons.values
        offsets = np.zeros(len(labels) + 1, np.int64) if source_polygons is None else source_polygons.offsets
        boxes, visible_fractions, points, part_offsets, offsets = transform_objects(
            labels.boxes.astype(np.float64),
            parts.values.astype(np.float32),
            parts.offsets.copy(),
            offsets.copy(),
            placement_indices,
            self.matrices,
            self.crop_boxes,
            *self.canvas,
        )
        polygons: Polygons | None = None if source_polygons is None else Ragged(Ragged(points, part_offsets), offsets)
        keypoints = (
            None
            if labels.keypoints is None
            else self._transform_keypoints(labels.keypoints, placement_indices, flip_index)
        )
        angles = (
            None if labels.angles is None else self._transform_angles(labels.angles, labels.boxes, placement_indices)
        )
        return Labels(boxes, labels.classes, labels.crowd, keypoints, polygons, None, angles), visible_fractions

    def _transform_keypoints(
        self, keypoints: Array, placement_indices: Indices, flip_index: Sequence[int] | None
    ) -> Array:
        xy, crop_boxes = keypoints[..., :2], self.crop_boxes[placement_indices, None]
        transformed = project_points(self.matrices[placement_indices], xy)
        tolerance = 1e-3  # float32 rounding can move a point on an edge to just outside it
        is_inside = (xy >= crop_boxes[..., :2] - tolerance) & (xy <= crop_boxes[..., 2:] + tolerance)
        is_inside &= (transformed >= -tolerance) & (transformed <= np.add(self.canvas[::-1], tolerance))
        result = np.empty(keypoints.shape, np.float32)
        result[..., :2], result[..., 2] = transformed, keypoints[..., 2]
        result[~(is_inside[..., 0] & is_inside[..., 1] & (keypoints[..., 2] > 0))] = 0
        if flip_index is not None:
            is_mirrored = (np.linalg.det(self.matrices) < 0)[placement_indices]
            result[is_mirrored] = result[is_mirrored][:, flip_index]
        return result

    def _transform_angles(self, angles: Array, boxes: Array, placement_indices: Indices) -> NDArray[np.float32]:
        centers = (boxes[:, :2] + boxes[:, 2:]).astype(np.float64) / 2
        ends = np.stack([centers, centers + np.stack([np.cos(angles), np.sin(angles)], 1)], 1)
        x, y = np.diff(project_points(self.matrices[placement_indices], ends), axis=1)[:, 0].T
        return np.arctan2(y, x).astype(np.float32)


def project_points(matrices: Float64Array, xy: Array) -> Float64Array:
    """Transform (..., P, 2) points by one (3, 3) matrix, or by (..., 3, 3) matrices."""
    transformed = xy @ matrices[..., :2].mT + matrices[..., None, :, 2]
    return transformed[..., :2] / transformed[..., 2:]


def is_axis_aligned(matrices: Float64Array) -> bool:
    """Return whether all `matrices` only scale, flip and translate."""
    return not np.count_nonzero(matrices.reshape(-1, 9).take((1, 3, 6, 7), 1))
