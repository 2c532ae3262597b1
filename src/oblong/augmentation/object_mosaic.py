"""The object-centered mosaic of `Recipe`: weighted sampling of objects, and one tile for each. Pairs are x, y."""

from collections.abc import Iterator

import numpy as np

from oblong.augmentation.config import Augment
from oblong.augmentation.layout import SamplingContext
from oblong.augmentation.mosaic import MosaicLayout
from oblong.augmentation.recipe import Recipe
from oblong.datasets import Dataset
from oblong.geometry.placement_table import Float64Array
from oblong.geometry.ragged import Indices
from oblong.jit import compile_kernel

RANDOM_VALUES_PER_TILE = 5  # scale, split position, split side, image x, image y
_UNIFORM_TRANSLATE = 0.1  # with this `translate`, all valid positions of an image in its tile are equally likely
_MIN_SPLIT_FRACTION = 0.3  # each part of a split cell gets at least this fraction of it
_MAX_TILE_OBJECT_PRODUCT = 50  # of the tile count and the mean object count of an image
BOX_MARGIN = 1.04  # context around an object, so that its edge differs from the edge of its tile


class ObjectMosaicSampler:
    """A `MosaicSampler` with the sampling weights of `recipe` on `dataset`, under the rules of `version`.

    `canvas_count` is the number of canvases in an epoch, if it is not the number of images.
    """

    def __init__(self, recipe: Recipe, dataset: Dataset, version: int, canvas_count: int | None = None) -> None:
        self._recipe, self._class_names, self._version = recipe, dataset.names, version
        labels = dataset.labels.filter_values(~dataset.labels.values.crowd)
        classes, has_objects = labels.values.classes, labels.lengths > 0
        self._class_counts = np.bincount(classes, minlength=1)
        rarities = self._class_counts.max() / self._class_counts.clip(1)
        self._class_weights = np.minimum(rarities**recipe.balance, recipe.max_weight)
        boxes, sizes = labels.values.boxes, dataset.sizes[labels.row_indices]
        self._normalized_boxes, self._box_offsets = boxes / np.tile(sizes[:, ::-1], 2), labels.offsets
        self._image_weights = np.ones(len(dataset))  # the mean weight, so background images keep their frequency
        self._tile_count = recipe.tiles
        if not len(boxes):
            return
        if version > 1:  # in dense scenes, more tiles only replace large objects with tiny ones
            mean_count = len(boxes) / (canvas_count or len(dataset))
            self._tile_count = min(max(round(_MAX_TILE_OBJECT_PRODUCT / mean_count), 2), recipe.tiles)
        # One object in each tile favors large objects. `small` and `density` compensate for that.
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1).clip(1)) / sizes.max(1)
        weights = self._class_weights[classes] * (np.median(sides) / sides).clip(1 / 3, 3) ** recipe.small
        self._cumulative_weights = np.append(0, weights.cumsum())
        totals, counts = np.diff(self._cumulative_weights[labels.offsets])[has_objects], labels.lengths[has_objects]
        image_weights = totals / counts * np.minimum((counts / counts.mean()) ** recipe.density, recipe.max_weight)
        self._image_weights[has_objects] = image_weights / image_weights.mean()

    def __call__(self, context: SamplingContext, planned_images: Indices, augment: Augment) -> MosaicLayout:
        return self._sample_layout(context, planned_images, augment, self._tile_count)

    def _sample_layout(
        self, context: SamplingContext, planned_images: Indices, augment: Augment, tile_count: int
    ) -> MosaicLayout:
        rng, cumulative_weights = context.rng, self._image_weights[context.partner_pool].cumsum()
        thresholds = rng.random((len(planned_images), tile_count - 1)) * cumulative_weights[-1]
        images = np.column_stack([planned_images, context.partner_pool[cumulative_weights.searchsorted(thresholds)]])
        canvas = np.array(context.step.canvas[::-1], np.float64)
        random_values = rng.random((*images.shape, RANDOM_VALUES_PER_TILE))
        if augment.translate != _UNIFORM_TRANSLATE and self._version > 1:
            random_values[..., 3:] = _spread_positions(random_values[..., 3:], augment.translate)
        regions = self._sample_regions(context, images, random_values[..., 3:])
        origins, extents, starts, stops = pack_tiles(canvas, *regions, random_values, *map(float, augment.scale_range))
        if augment.degrees or augment.shear or augment.perspective:  # these reveal pixels beyond the canvas border
            starts, stops = np.where((starts == 0) & (stops > 0), -canvas, starts), stops + canvas * (stops == canvas)
        return MosaicLayout(images, origins, extents, starts, stops, is_scaled=True)

    def iter_notes(self, augment: Augment, epochs: int | None) -> Iterator[str]:
        """Yield one log line for each part of the recipe: its effect, or the setting that disables it."""
        recipe, rarest_class = self._recipe, int(np.where(self._class_counts, self._class_weights, 0).argmax())
        if not augment.mosaic:
            yield "The object-centered mosaic is not used, because mosaic is off."
        else:
            yield f"Each mosaic has up to {self._tile_count} tiles, each cropped around an object."
            if (weight := self._class_weights[rarest_class]) > 1.05:
                yield f"Rare classes are oversampled: {self._class_names[rarest_class]!r} {weight:.1f} times."
            if recipe.small or recipe.density:
                yield "Small objects are oversampled, because large objects take more of the canvas."
        if recipe.narrow and epochs:
            first_range, last_range = (
                "{:.2g}-{:.2g}".format(*end.scale_range) for end in (augment, recipe.anneal_augmentation(augment, 1))
            )
            yield (
                f"Over the run, the scale range narrows from {first_range} to {last_range} and the HSV ranges by "
                f"{recipe.narrow:.0%}, so that the last epochs resemble the validation data."
            )
        elif recipe.narrow:
            yield "The scale and HSV ranges are not annealed, because epochs is not set."

    def _sample_regions(
        self, context: SamplingContext, images: Indices, positions: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the extent of each of `images` before random scaling, and the normalized box that its tile shows.

        `positions` has the random x and y of each box within its tile, in [0, 1]. A subclass may modify them.
        """
        return context.get_extents(images), self._sample_boxes(context.rng, images)

    def _sample_boxes(self, rng: np.random.Generator, images: Indices) -> Float64Array:
        """Return one normalized box for each image. A background image gets the box of a random other object."""
        if not len(self._normalized_boxes):
            return np.tile(rng.random((*images.shape, 2)), 2)
        starts, stops = self._box_offsets[images], self._box_offsets[images + 1]
        is_background = starts == stops
        starts[is_background], stops[is_background] = 0, len(self._normalized_boxes)
        weights = self._cumulative_weights
        thresholds = weights[starts] + rng.random(images.shape) * (weights[stops] - weights[starts])
        return self._normalized_boxes[np.minimum(weights.searchsorted(thresholds, "right"), stops) - 1]


def _spread_positions(positions: Float64Array, translate: float) -> Float64Array:
    """Redistribute uniform `positions` in [0, 1]: to the center for a small `translate`, to both ends for a large one.

    The mean distance from the center is translate / (translate + 0.1) of the maximum, so no position becomes invalid.
    """
    offsets = 2 * positions - 1
    distances = np.abs(offsets) ** (_UNIFORM_TRANSLATE / translate) if translate else 0
    return (1 + np.sign(offsets) * distances) / 2


@compile_kernel
def pack_tiles(
    canvas: Float64Array,
    extents: Float64Array,
    boxes: Float64Array,
    random_values: Float64Array,
    min_scale: float,
    max_scale: float,
) -> tuple[Float64Array, Float64Array, Float64Array, Float64Array]:
    """Partition L canvases among images of the (L, K, 2) `extents`, each with one of the normalized (L, K, 4) `boxes`.

    Return the origins, extents, starts and stops of a `MosaicLayout`. The first image gets the largest tile. An image
    whose box fits in no tile gets an empty one.
    """
    origins, scaled_extents = np.zeros_like(extents), extents.copy()
    starts, stops = np.zeros_like(extents), np.zeros_like(extents)
    box_extents, scales = (boxes[:, :, 2:] - boxes[:, :, :2]) * extents * BOX_MARGIN + 1e-9, np.empty(extents.shape[1])
    for layer in range(len(extents)):
        start, stop, box_extent, random = starts[layer], stops[layer], box_extents[layer], random_values[layer]
        stop[0] = canvas
        for tile in range(len(scales)):
            if tile:
                _split_cell(tile, start, stop, box_extent, scales, random[tile], min_scale)
            scales[tile] = _sample_scale(
                box_extent[tile], start[tile], stop[tile], random[tile, 0], min_scale, max_scale
            )
        for tile in range(len(scales)):
            # Upscale until the image covers its tile, as far as the scale range and the box allow.
            cover_scale = ((stop[tile] - start[tile]) / extents[layer, tile]).max()
            scale_limit = _sample_scale(box_extent[tile], start[tile], stop[tile], 1.0, min_scale, max_scale)
            for axis in range(2):
                side = extents[layer, tile, axis] * max(scales[tile], min(cover_scale, scale_limit))
                box_start, box_stop = boxes[layer, tile, axis] * side, boxes[layer, tile, axis + 2] * side
                scaled_extents[layer, tile, axis] = side
                origins[layer, tile, axis] = _sample_origin(
                    start[tile, axis], stop[tile, axis], side, box_start, box_stop, random[tile, 3 + axis]
                )
    return origins, scaled_extents, starts, stops


@compile_kernel
def _sample_scale(
    box_extent: Float64Array, start: Float64Array, stop: Float64Array, random: float, min_scale: float, max_scale: float
) -> float:
    """Return a scale from the part of the range in which the box fits its tile."""
    fitting_scale = min((stop[0] - start[0]) / box_extent[0], (stop[1] - start[1]) / box_extent[1])
    return min_scale + (min(max(fitting_scale, min_scale), max_scale) - min_scale) * random


@compile_kernel
def _split_cell(
    new: int,
    start: Float64Array,
    stop: Float64Array,
    box_extent: Float64Array,
    scales: Float64Array,
    random: Float64Array,
    min_scale: float,
) -> None:
    """Split the tile with index `new` off the largest tile in which both boxes fit."""
    areas = (stop[:new, 0] - start[:new, 0]) * (stop[:new, 1] - start[:new, 1])
    for old in np.argsort(-areas):
        long_axis = int(stop[old, 1] - start[old, 1] > stop[old, 0] - start[old, 0])
        for axis in (long_axis, 1 - long_axis):
            length, cross_length = stop[old, axis] - start[old, axis], stop[old, 1 - axis] - start[old, 1 - axis]
            if cross_length < max(box_extent[new, 1 - axis] * min_scale, 1):
                continue
            kept_length = max(box_extent[old, axis] * scales[old], _MIN_SPLIT_FRACTION * length)
            if old == 0:
                kept_length = max(kept_length, length / 2, areas[1:].max() / cross_length if new > 1 else 0.0)
            min_length = np.ceil(max(box_extent[new, axis] * min_scale, _MIN_SPLIT_FRACTION * length))
            max_length = np.floor(length - kept_length)
            if min_length <= max_length:
                new_length = np.rint(min_length + (max_length - min_length) * random[1])
                start[new], stop[new] = start[old], stop[old]
                if random[2] < 0.5:
                    start[old, axis] = stop[new, axis] = start[old, axis] + new_length
                else:
                    stop[old, axis] = start[new, axis] = stop[old, axis] - new_length
                return


@compile_kernel
def _sample_origin(start: float, stop: float, side: float, box_start: float, box_stop: float, random: float) -> float:
    """Return an image coordinate at which the image covers its tile and its box is inside it, as far as possible."""
    min_origin = max(min(start - box_start, stop - box_stop), min(stop - side, start))
    max_origin = min(max(start - box_start, stop - box_stop), max(stop - side, start))
    return min_origin + (max_origin - min_origin) * random
