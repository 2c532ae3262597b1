"""The canvases of crop training: tiles cut from images that are larger than the canvas."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from oblong.array_types import Array
from oblong.augmentation.config import Augment
from oblong.augmentation.layout import SamplingContext
from oblong.augmentation.mosaic import MosaicLayout
from oblong.augmentation.object_mosaic import BOX_MARGIN, ObjectMosaicSampler
from oblong.augmentation.recipe import Recipe
from oblong.datasets import Dataset
from oblong.geometry.placement_table import Float64Array
from oblong.geometry.ragged import Indices, Ragged
from oblong.planning.crop_plan import CropPlan

#: What `augment=None` means for crops.
CROP_ONLY_AUGMENT = Augment(mosaic=0, scale=0, fliplr=0, hsv_h=0, hsv_s=0, hsv_v=0)
_EMPTY_WEIGHT = 0.8  # the fraction of background tiles in the mosaics of an almost empty image
#: An object whose side exceeds that of the canvas by this factor is not detected at the scale of training.
OVERSIZE_FACTOR = 1.5
_UNWEIGHTED_RECIPE = Recipe(tiles=4, balance=0, density=0, small=0, narrow=0)


def get_target_boxes(dataset: Dataset) -> Ragged[Array]:
    """Return the boxes that a `CropPlan` counts: no crowds, and none at all if semantic masks label every pixel."""
    labels = dataset.labels
    boxes: Ragged[Array] = Ragged(labels.values.boxes, labels.offsets)
    return boxes.filter_values(~labels.values.crowd & (dataset.semantic_paths is None))


class CropMosaicSampler(ObjectMosaicSampler):
    """An `ObjectMosaicSampler` with background tiles. Without `recipe`, all objects have equal weights."""

    def __init__(self, recipe: Recipe | None, dataset: Dataset, version: int, plan: CropPlan) -> None:
        super().__init__(
            replace(recipe or _UNWEIGHTED_RECIPE, density=0), dataset, version, int(plan.canvas_counts.sum())
        )
        self._image_weights *= plan.canvas_counts  # which follow from the object counts, and so replace `density`
        self._single_background_fractions = plan.background_fractions
        # A mosaic shows each object several times, so it can spend more of its tiles on the empty regions.
        self._mosaic_background_fractions = np.maximum(plan.background_fractions, _EMPTY_WEIGHT * plan.empty_fractions)

    def sample_single_crops(self, context: SamplingContext, planned_images: Indices, augment: Augment) -> MosaicLayout:
        """A `MosaicSampler` with one tile on each canvas."""
        return self._sample_layout(context, planned_images, augment, 1)

    def iter_notes(self, augment: Augment, epochs: int | None) -> Iterator[str]:
        fractions = self._mosaic_background_fractions if augment.mosaic else self._single_background_fractions
        fraction = np.average(fractions, weights=self._image_weights)
        yield f"{fraction:.0%} of the crops are at random positions, and the others around objects."
        yield from super().iter_notes(augment, epochs)

    def _sample_layout(
        self, context: SamplingContext, planned_images: Indices, augment: Augment, tile_count: int
    ) -> MosaicLayout:
        layout = super()._sample_layout(context, planned_images, augment, tile_count)
        return replace(layout, origins=np.rint(layout.origins))  # at scale 1, interpolation would blur small objects

    def _sample_regions(
        self, context: SamplingContext, images: Indices, positions: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        extents, boxes = super()._sample_regions(context, images, positions)
        rng, canvas = context.rng, np.array(context.step.canvas[::-1])
        fractions = self._mosaic_background_fractions if images.shape[1] > 1 else self._single_background_fractions
        is_background = rng.random(images.shape) < fractions[images]
        boxes[is_background] = np.tile(rng.random((is_background.sum(), 2)), 2)
        # With the random point in a corner of the tile, the image's borders are covered as often as its interior.
        positions[is_background] = positions[is_background].round()
        # An object that exceeds the canvas is shrunk to fit it. A much larger one is shrunk further, at most until its
        # whole image fits, which is its scale in the overview of Ultralytics' tiled inference.
        box_ratios = ((boxes[..., 2:] - boxes[..., :2]) * extents * BOX_MARGIN / canvas).max(-1)
        exponents = np.maximum(rng.random(images.shape), box_ratios <= OVERSIZE_FACTOR)
        divisors = box_ratios**exponents * (extents / canvas).max(-1) ** (1 - exponents)
        return extents / np.where(box_ratios > 1, divisors, 1)[..., None], boxes
