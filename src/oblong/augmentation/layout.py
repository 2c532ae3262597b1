"""The data types that describe a batch before it is rendered, and the inputs from which they are sampled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.geometry.labels import Labels, LabelTable
from oblong.geometry.placement_table import Float64Array, PlacementTable
from oblong.geometry.ragged import Indices, Polygons, Ragged, compute_offsets
from oblong.planning.plan import BasePlan
from oblong.planning.steps import Step


@dataclass(frozen=True, slots=True)
class SamplingContext:
    """The inputs of one batch's layout.

    Attributes:
        flip_classes: Each class id's id after a horizontal flip, or None if no id changes.
        partner_pool: The dataset indices of the images that may be mixed in.
    """

    dataset: Dataset
    flip_classes: Indices | None
    plan: BasePlan
    step: Step
    partner_pool: Indices
    rng: np.random.Generator

    def get_extents(self, images: Indices) -> Float64Array:
        """Return the (..., 2) width and height of `images` at the scale of the step."""
        sizes = self.plan.get_resized_sizes(Step(images.ravel(), self.step.canvas, self.step.scale))
        return sizes[:, ::-1].reshape(*images.shape, 2).astype(np.float64, order="C")

    def sample_rows(self, probability: float) -> Indices:
        """Return the indices of batch rows, each included with `probability`."""
        return np.flatnonzero(self.rng.random(len(self.step.indices)) < probability)

    def sample_partners(self, shape: int | tuple[int, ...]) -> Indices:
        """Return dataset indices, sampled uniformly from `partner_pool`."""
        return self.partner_pool[self.rng.integers(len(self.partner_pool), size=shape)]


@dataclass(frozen=True, slots=True)
class LayerRequest:
    """The L layers to sample: each layer's first image, and the batch row whose flips it has."""

    images: Indices
    rows: Indices

    def add_partners(self, context: SamplingContext, targets: Indices) -> LayerRequest:
        """Return this request with one more layer for each of the layers `targets`, starting at index L."""
        partners = context.sample_partners(len(targets))
        return LayerRequest(np.append(self.images, partners), np.append(self.rows, self.rows[targets]))


@dataclass(frozen=True, slots=True)
class Blend:
    """Composites layer `source` onto layer `target`. If both are equal, the source is the target's mirror image.

    Attributes:
        target_weight: Without `region`, the result is the mean of both layers, in which the target has this weight.
        region: The polygons, in canvas pixels, inside which the source replaces the target.
    """

    target: int
    source: int
    target_weight: float = 0.0
    region: Polygons | None = None


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """L layers, each one canvas. The first B are the batch's images, and the others are blended into them.

    Attributes:
        placements: The image crops of all layers.
        labels: Each layer's labels in canvas pixels, including those blended into it.
        is_mixed: (L,) whether a layer has more than one source image.
        is_flipped: (L,) whether a layer is flipped horizontally.
        hsv_gains: (B, 4), see `Augment.sample_hsv_gains`.
        blends: Applied in order. A source layer gets its own blends first.
    """

    placements: PlacementTable
    labels: LabelTable
    is_mixed: NDArray[np.bool_]
    is_flipped: NDArray[np.bool_]
    hsv_gains: Float64Array | None = None
    blends: tuple[Blend, ...] = ()

    def get_boxes(self, layer: int) -> Array:
        """Return the (N, 4) boxes of one layer."""
        return self.labels.values.boxes[self.labels.offsets[layer] : self.labels.offsets[layer + 1]]

    def add_blends(self, blends: Iterable[Blend], labels: Labels, label_layers: Indices) -> BatchLayout:
        """Return this layout with `blends` appended, and with instance i of `labels` in layer `label_layers[i]`."""
        all_blends, is_mixed = (*self.blends, *blends), self.is_mixed.copy()
        is_mixed[[blend.target for blend in all_blends]] = True
        layers = np.append(self.labels.row_indices, label_layers)
        instances = Labels.concatenate([self.labels.values, labels])[layers.argsort(kind="stable")]
        table: LabelTable = Ragged(instances, compute_offsets(np.bincount(layers, minlength=len(is_mixed))))
        return replace(self, labels=table, is_mixed=is_mixed, blends=all_blends)


type LayerSampler = Callable[[LayerRequest], BatchLayout]
