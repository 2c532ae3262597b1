"""Moves labels and semantic masks with an arbitrary spatial transform, which is observed on an image of coordinates."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from oblong.array_types import Array
from oblong.geometry.labels import Labels
from oblong.geometry.placement_table import Float64Array, PlacementTable, project_points
from oblong.geometry.sizing import Size
from oblong.io.semantic_masks import IGNORE_INDEX

_MARKER = 1024  # identifies the pixels that are not padding, or interpolated with padding
_SAMPLE_COUNT = 2000  # pixels to which a homography is fitted
_MAX_RESIDUAL = 1.0  # in source pixels; nearest-neighbor sampling alone causes up to 0.5
# The 5 x 5 neighborhood of a pixel, nearest first. Downscaling skips source pixels.
_NEIGHBOR_OFFSETS = np.array(sorted(np.ndindex(5, 5), key=lambda xy: abs(complex(*xy) - (2 + 2j)))) - 2


def create_coordinate_image(canvas: Size) -> Array:
    """Return an (H, W, 3) float32 image of each pixel's column, row and a constant marker."""
    columns, rows = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in canvas[::-1]))
    return cv2.merge([columns, rows, np.full_like(rows, _MARKER)])


class CoordinateMap:
    """The source pixel of each output pixel, from a transformed `create_coordinate_image` of unchanged size."""

    def __init__(self, coordinate_image: Array) -> None:
        self._canvas: Size = coordinate_image.shape[0], coordinate_image.shape[1]
        columns, rows, markers = cv2.split(coordinate_image)
        is_valid = np.abs(markers - _MARKER) < 0.1
        self._maps, self._valid_indices = (np.where(is_valid, columns, -2), rows), np.flatnonzero(is_valid)
        self._valid_sources = np.stack([columns[is_valid], rows[is_valid]])

    def warp_mask(self, mask: Array, fill: int = IGNORE_INDEX) -> Array:
        """Return the transformed (H, W) `mask`, with `fill` in the padding."""
        return cv2.remap(mask, *self._maps, cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT, fill)

    def transform_labels(self, labels: Labels, flip_index: Sequence[int] | None) -> Labels:
        """Return the instances that remain visible. `flip_index` permutes the keypoints if the transform mirrors."""
        if len(self._valid_indices) < 4 or not len(labels):
            return labels[:0]
        samples = np.random.default_rng(0).integers(len(self._valid_indices), size=_SAMPLE_COUNT)
        targets, sources = self._get_centers(self._valid_indices[samples]), self._valid_sources.T[samples] + 0.5
        inverse = cv2.findHomography(targets, sources)[0]
        if (
            inverse is not None
            and np.abs(project_points(inverse.astype(float), targets) - sources).max() <= _MAX_RESIDUAL
        ):
            return self._apply_homography(labels, np.linalg.inv(inverse).round(7), flip_index)
        masks = np.stack([self.warp_mask(mask, 0) for mask in labels.masks(self._canvas)])
        traced = Labels.of(masks=masks)
        keypoints = None if labels.keypoints is None else self._look_up_keypoints(labels.keypoints)
        if keypoints is not None and flip_index and inverse is not None and np.linalg.det(inverse) < 0:
            keypoints = keypoints[:, flip_index]
        return replace(
            labels,
            boxes=traced.boxes,
            keypoints=keypoints,
            polygons=None if labels.polygons is None else traced.get_polygons(),
            angles=None if labels.angles is None else traced.oriented_boxes()[:, 4],
        )[masks.any((1, 2))]

    def _apply_homography(self, labels: Labels, matrix: Float64Array, flip_index: Sequence[int] | None) -> Labels:
        x, y = self._valid_sources
        crop_box, indices = np.array([[x.min(), y.min(), x.max() + 1, y.max() + 1]], float), np.zeros(1, np.int64)
        placements = PlacementTable(indices, indices, matrix[None], crop_box, self._canvas)
        labels, visible_fractions = placements.transform_labels(labels, indices.repeat(len(labels)), flip_index)
        return labels[visible_fractions > 0]

    def _look_up_keypoints(self, keypoints: Array) -> Array:
        """Move each of the (N, K, 3) `keypoints` to an output pixel that shows it, or mark it as absent."""
        output_indices = np.full(self._canvas, -1)
        output_indices[*np.rint(self._valid_sources[::-1]).astype(np.int64)] = self._valid_indices
        neighbors = (keypoints[..., None, :2].astype(np.int64) + _NEIGHBOR_OFFSETS).clip(0, np.flip(self._canvas) - 1)
        candidates = output_indices[neighbors[..., 1], neighbors[..., 0]]
        nearest = np.take_along_axis(candidates, (candidates >= 0).argmax(2, keepdims=True), 2)[..., 0]
        moved = np.concatenate([self._get_centers(nearest), keypoints[..., 2:]], 2, dtype=np.float32)
        return moved * ((nearest >= 0) & (keypoints[..., 2] > 0))[..., None]

    def _get_centers(self, flat_indices: Array) -> Float64Array:
        return np.stack(np.divmod(flat_indices, self._canvas[1])[::-1], -1) + 0.5
