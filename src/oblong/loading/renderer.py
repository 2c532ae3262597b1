"""Rendering of a batch layout into pixels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.augmentation.config import IDENTITY_HSV_GAINS
from oblong.augmentation.layout import BatchLayout, Blend
from oblong.geometry.mask_warping import invert_for_opencv
from oblong.geometry.placement_table import Float64Array, is_axis_aligned
from oblong.geometry.ragged import Indices
from oblong.geometry.rasterization import fill_polygons
from oblong.geometry.sizing import Sizes
from oblong.io.semantic_masks import IGNORE_INDEX
from oblong.jit import compile_kernel
from oblong.loading import kernels
from oblong.loading.memory_cache import DecodedImage

_HALF_PIXEL = 0.500001  # the epsilon makes adjacent tiles agree on an edge that passes through pixel centers


@dataclass(frozen=True, slots=True)
class RenderInputs:
    """The source pixels of a rendering call.

    Attributes:
        images: The decoded images, by dataset index.
        fill: (C,) padding value.
        is_semantic: Whether the pixels are class ids, which are not interpolated.
        flip_classes: Each class id's id after a horizontal flip, or None.
    """

    images: Mapping[int, DecodedImage]
    fill: Array
    is_semantic: bool
    flip_classes: Indices | None

    def swap_classes(self, planes: Array) -> None:
        """Update (C, H, W) `planes` in place after a horizontal flip."""
        if self.is_semantic and self.flip_classes is not None:
            table, class_count = np.arange(256, dtype=np.uint8), min(len(self.flip_classes), IGNORE_INDEX)
            table[:class_count] = np.minimum(self.flip_classes[:class_count], IGNORE_INDEX)
            cv2.LUT(planes[0], table, planes[0])


class BatchRenderer:
    """Renders `layout` from images that were resized from the (N, 2) `source_sizes` to `cached_sizes`."""

    def __init__(self, layout: BatchLayout, source_sizes: Sizes, cached_sizes: Sizes) -> None:
        placements = layout.placements
        self.layout, self._image_indices = layout, placements.images.tolist()
        self._sizes = cached_sizes.take(placements.images, 0)
        self._is_axis_aligned = is_axis_aligned(placements.matrices)
        gains = source_sizes.take(placements.images, 0) / self._sizes
        self._matrices, self._crop_boxes, self._rectangles = locate_placements(
            placements.matrices, placements.crop_boxes, gains, *placements.canvas
        )
        self._offsets = placements.layers.searchsorted(np.arange(len(layout.is_mixed) + 1)).tolist()

    def list_image_indices(self, start: int, stop: int) -> list[int]:
        """Return the dataset indices of the images in the layers from `start` up to `stop`, including their blends."""
        indices: list[int] = self._image_indices[self._offsets[start] : self._offsets[stop]]
        blends = (blend for blend in self.layout.blends if blend.source != blend.target)
        sources = [blend.source for blend in blends if start <= blend.target < stop]
        return indices + [*self.list_image_indices(source, source + 1) for source in sources]

    def render_images(self, out: Array, start: int, inputs: RenderInputs) -> None:
        """Write the batch's images from row `start` on into the (n, C, H, W) array `out`."""
        hsv_gains = None if self.layout.hsv_gains is None else self.layout.hsv_gains[start : start + len(out)]
        if self._is_kernel_usable(out) and not self.layout.blends:
            self._run_kernel(out, start, inputs, hsv_gains)
            return
        self._render_layers(out, start, inputs)
        if hsv_gains is not None and out.shape[1] == 3:
            kernels.adjust_colors(out, hsv_gains, float(np.iinfo(out.dtype).max))

    def _is_kernel_usable(self, out: Array) -> bool:
        return self._is_axis_aligned and out.shape[1] == 3 and out.dtype == np.uint8

    def _run_kernel(self, out: Array, start: int, inputs: RenderInputs, hsv_gains: Float64Array | None) -> None:
        rows = slice(self._offsets[start], self._offsets[start + len(out)])
        kernels.render_axis_aligned(
            out,
            self.layout.placements.layers[rows] - start,
            np.array([inputs.images[index].address for index in self._image_indices[rows]], np.int64),
            self._sizes[rows],
            self._matrices[rows],
            self._rectangles[rows],
            inputs.fill,
            IDENTITY_HSV_GAINS.repeat(len(out), 0) if hsv_gains is None else hsv_gains,
        )

    def _render_layers(self, out: Array, start: int, inputs: RenderInputs) -> None:
        if self._is_kernel_usable(out):
            self._run_kernel(out, start, inputs, None)
        else:
            self._warp_layers(out, start, inputs)
        for blend in self.layout.blends:
            if start <= blend.target < start + len(out):
                self._apply_blend(out[blend.target - start], blend, inputs)

    def _apply_blend(self, planes: Array, blend: Blend, inputs: RenderInputs) -> None:
        if blend.region is None and inputs.is_semantic:  # class ids have no mean
            return
        source = np.empty_like(planes)
        target_rows, source_rows = planes.reshape(-1, planes.shape[2]), source.reshape(-1, planes.shape[2])
        if blend.source == blend.target:
            cv2.flip(target_rows, 1, source_rows)
            inputs.swap_classes(source)
        else:
            self._render_layers(source[None], blend.source, inputs)
        if blend.region is None:
            cv2.addWeighted(target_rows, blend.target_weight, source_rows, 1 - blend.target_weight, 0, target_rows)
            return
        mask, plane_indices = np.zeros((1, *planes.shape[1:]), np.uint8), np.zeros(len(blend.region), np.int64)
        fill_polygons(mask, blend.region, plane_indices, plane_indices + 1, 1, (0, 0))
        for source_plane, plane in zip(source, planes, strict=True):
            cv2.copyTo(source_plane, mask[0], plane)

    def _warp_layers(self, out: Array, start: int, inputs: RenderInputs) -> None:
        interpolation = cv2.INTER_NEAREST if inputs.is_semantic else cv2.INTER_LINEAR
        for first_channel in range(0, out.shape[1], 4):  # OpenCV warps at most four channels
            channels = slice(first_channel, first_channel + 4)
            fill_row = np.tile(inputs.fill[channels], (out.shape[3], 1))
            canvas = np.empty((*out.shape[2:], fill_row.shape[1]), out.dtype)
            for layer, planes in enumerate(out, start):
                canvas[:] = fill_row
                for index in range(self._offsets[layer], self._offsets[layer + 1]):
                    image = inputs.images[self._image_indices[index]].pixels[..., channels]
                    self._warp_image(index, image, canvas, interpolation)
                cv2.split(canvas, list(planes[channels]))
                if self.layout.is_flipped[layer]:
                    inputs.swap_classes(planes)

    def _warp_image(self, placement_index: int, image: Array, canvas: Array, interpolation: int) -> None:
        left, top, right, bottom = self._rectangles[placement_index].tolist()
        if right <= left or bottom <= top:
            return
        target, size = canvas[top:bottom, left:right], (right - left, bottom - top)
        matrix = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ self._matrices[placement_index]
        inverse, flags = invert_for_opencv(matrix), interpolation | cv2.WARP_INVERSE_MAP
        if matrix[2, :2].any():
            warped = cv2.warpPerspective(image, inverse, size, None, flags, cv2.BORDER_REPLICATE)
        else:
            warped = cv2.warpAffine(image, inverse[:2], size, None, flags, cv2.BORDER_REPLICATE)
        if self._is_axis_aligned:
            target[...] = warped.reshape(target.shape)
        else:
            mask = _compute_crop_mask(np.linalg.inv(matrix), self._crop_boxes[placement_index], *size)
            cv2.copyTo(warped.reshape(target.shape), mask, target)


@compile_kernel
def locate_placements(
    matrices: Float64Array, crop_boxes: Float64Array, gains: Float64Array, height: int, width: int
) -> tuple[Array, Array, Array]:
    """Return `matrices` and `crop_boxes` for the cached images, and each placement's (T, 4) integer canvas bounds.

    `gains` is (T, 2), the source size divided by the cached size. The bounds enclose the covered pixel centers.
    """
    cached_matrices, cached_boxes = matrices.copy(), crop_boxes.copy()
    rectangles = np.empty((len(crop_boxes), 4), np.int64)
    for index in range(len(crop_boxes)):
        matrix, box = matrices[index], crop_boxes[index]
        for axis, side in enumerate((width, height)):
            for row in range(3):
                cached_matrices[index, row, axis] *= gains[index, 1 - axis]
            low, high = float(side), 0.0
            for corner in range(4):
                x, y = box[corner % 2 * 2], box[1 + corner // 2 * 2]
                depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]
                coordinate = (matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2]) / max(depth, 1e-9)
                # A corner behind the camera does not bound the projection.
                low, high = (min(low, coordinate), max(high, coordinate)) if depth > 0 else (0.0, float(side))
            for column, edge in ((axis, low), (axis + 2, high)):
                cached_boxes[index, column] /= gains[index, 1 - axis]
                rectangles[index, column] = math.ceil(min(max(edge, 0), side) - _HALF_PIXEL)
    return cached_matrices, cached_boxes, rectangles


def _compute_crop_mask(inverse: Float64Array, box: Float64Array, width: int, height: int) -> NDArray[np.uint8]:
    """Return a (height, width) mask of the pixels whose centers the matrix `inverse` maps into `box`."""
    # Each side of the box is a half-plane a x + b y + c >= 0, which bounds every row on the left or on the right.
    a, b, c = np.concatenate([inverse[:2] - box[:2, None] * inverse[2], box[2:, None] * inverse[2] - inverse[:2]]).T
    a = np.where(np.abs(a) < 1e-12, 1e-12, a)
    limits = np.ceil(-(b * (np.arange(height)[:, None] + 0.5) + c) / a - _HALF_PIXEL).clip(0, width).astype(np.int16)
    starts, stops = limits[:, a > 0].max(1, initial=0), limits[:, a < 0].min(1, initial=width)
    columns = np.arange(width, dtype=np.int16)
    return ((columns >= starts[:, None]) & (columns < stops[:, None])).view(np.uint8)
