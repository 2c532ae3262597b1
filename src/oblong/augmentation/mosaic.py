"""The arrangement of images on a canvas: one centered image, or the four-image mosaic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oblong.augmentation.config import Augment
from oblong.augmentation.layout import SamplingContext
from oblong.geometry.placement_table import Float64Array, PlacementTable
from oblong.geometry.ragged import Indices
from oblong.geometry.sizing import Sizes, compute_center_offset
from oblong.jit import compile_kernel


@dataclass(frozen=True, slots=True)
class MosaicLayout:
    """L canvases with K images each, before the homography. Coordinates are (L, K, 2) x, y in canvas pixels.

    Attributes:
        images: (L, K) dataset indices.
        origins, extents: The top left corner and the size of each image.
        starts, stops: The top left and bottom right corners of the cell to which each image is clipped.
        is_scaled: Whether random scale and translation are already applied.
    """

    images: Indices
    origins: Float64Array
    extents: Float64Array
    starts: Float64Array
    stops: Float64Array
    is_scaled: bool = False

    def build_placements(self, context: SamplingContext, layers: Indices, homographies: Float64Array) -> PlacementTable:
        """Return the placements of all non-empty cells, for the (L,) `layers` and their (L, 3, 3) `homographies`."""
        cells = self.origins, self.extents, self.starts, self.stops
        columns: tuple[Indices, Indices, Float64Array, Float64Array] = place_cells(
            layers, self.images, context.dataset.sizes, homographies, *cells
        )
        return PlacementTable(*columns, context.step.canvas)


type MosaicSampler = Callable[[SamplingContext, Indices, Augment], MosaicLayout]
"""Returns one canvas for each of the (L,) planned images."""


class MosaicSamplers(NamedTuple):
    """The samplers of the canvases with a mosaic, and of those with one image."""

    mosaic: MosaicSampler
    single: MosaicSampler


def center_images(context: SamplingContext, images: Indices, _augment: Augment | None = None) -> MosaicLayout:
    """Center each image on its own canvas, as `letterbox` does."""
    extents = context.get_extents(images[:, None])
    origins = compute_center_offset(extents, np.array(context.step.canvas[::-1]))
    return MosaicLayout(images[:, None], origins, extents, origins, origins + extents)


def sample_mosaic4(context: SamplingContext, images: Indices, _augment: Augment) -> MosaicLayout:
    """Sample Ultralytics' mosaic: four images meet at a random point, clipped to twice the sides of the canvas."""
    images = np.concatenate([images[:, None], context.sample_partners((len(images), 3))], 1)
    extents, random_values = context.get_extents(images), context.rng.random((len(images), 2))
    origins, starts, stops = arrange_quadrants(extents, random_values, *context.step.canvas)
    return MosaicLayout(images, origins, extents, starts, stops)


@compile_kernel
def arrange_quadrants(
    extents: Float64Array, random_values: Float64Array, height: int, width: int
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the origins, starts and stops of (L, 4) images around the junctions at the (L, 2) `random_values`."""
    origins, starts, stops = np.empty_like(extents), np.empty_like(extents), np.empty_like(extents)
    for layer, cell in np.ndindex(extents.shape[:2]):
        for axis, side in enumerate((width, height)):
            is_before_junction = (cell >> axis) % 2 == 0
            origin = np.floor(random_values[layer, axis] * side) - extents[layer, cell, axis] * is_before_junction
            origins[layer, cell, axis] = origin
            starts[layer, cell, axis] = max(origin, -side / 2)
            stops[layer, cell, axis] = min(origin + extents[layer, cell, axis], side * 1.5)
    return origins, starts, stops


@compile_kernel
def place_cells(
    layers: Indices,
    images: Indices,
    sizes: Sizes,
    homographies: Float64Array,
    origins: Float64Array,
    extents: Float64Array,
    starts: Float64Array,
    stops: Float64Array,
) -> tuple[Indices, Indices, Float64Array, Float64Array]:
    """Return the columns of a `PlacementTable` for the non-empty cells of a `MosaicLayout`."""
    cell_layers, cell_images = np.empty(images.size, np.int64), np.empty(images.size, np.int64)
    matrices, boxes, count = np.empty((images.size, 3, 3)), np.empty((images.size, 4)), 0
    for layer, cell in np.ndindex(images.shape):
        cell_layers[count], cell_images[count] = layers[layer], images[layer, cell]
        for axis in range(2):
            origin, extent = origins[layer, cell, axis], extents[layer, cell, axis]
            gain = extent / sizes[images[layer, cell], 1 - axis]
            boxes[count, axis] = max(starts[layer, cell, axis] - origin, 0) / gain
            boxes[count, axis + 2] = min(stops[layer, cell, axis] - origin, extent) / gain
            for row in range(3):
                matrices[count, row, axis] = homographies[layer, row, axis] * gain
        for row in range(3):
            shift = homographies[layer, row, 0] * origins[layer, cell, 0]
            shift += homographies[layer, row, 1] * origins[layer, cell, 1]
            matrices[count, row, 2] = shift + homographies[layer, row, 2]
        count += boxes[count, 2] > boxes[count, 0] and boxes[count, 3] > boxes[count, 1]
    return cell_layers[:count], cell_images[:count], matrices[:count], boxes[:count]
