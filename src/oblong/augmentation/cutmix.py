"""CutMix: a rectangle of another canvas, pasted where it occludes no instance."""

import numpy as np

from oblong.augmentation.canvas_labels import clip_labels, compute_coverage, filter_instances
from oblong.augmentation.config import Augment
from oblong.augmentation.layout import BatchLayout, Blend, LayerRequest, LayerSampler, SamplingContext
from oblong.geometry.labels import Labels
from oblong.geometry.placement_table import Float64Array

_CANDIDATE_COUNT = 3


def apply_cutmix(
    context: SamplingContext, augment: Augment, sample_layers: LayerSampler, request: LayerRequest
) -> BatchLayout:
    """Try to paste a rectangle of a partner layer into each image of the batch, with probability `augment.cutmix`.

    An image is unchanged if every candidate rectangle overlaps one of its boxes, or if the rectangle brings no label.
    """
    targets = context.sample_rows(augment.cutmix)
    layout = sample_layers(request.add_partners(context, targets))
    sources = len(request.images) + np.arange(len(targets))
    rectangles = np.zeros((len(targets), 4))
    for index, candidates in enumerate(_sample_rectangles(context, len(targets))):
        is_free = ~compute_coverage(candidates, layout.get_boxes(targets[index])).any(1)
        if is_free.any():
            rectangles[index] = candidates[is_free.argmax()]
    source_labels = layout.labels[sources]
    labels, visible = clip_labels(source_labels.values, rectangles[source_labels.row_indices], context.step.canvas)
    pasted = filter_instances(labels, visible, source_labels.row_indices, len(targets), augment)
    applied = np.flatnonzero(pasted.lengths)
    if context.dataset.semantic_paths is not None:  # every pixel is a label
        applied = np.flatnonzero((rectangles[:, 2:] > rectangles[:, :2]).all(1))
    regions = Labels.of(rectangles).get_polygons_or_boxes()
    blends = [Blend(targets[index], sources[index], region=regions[index : index + 1]) for index in applied]
    return layout.add_blends(blends, pasted.values, targets[pasted.row_indices])


def _sample_rectangles(context: SamplingContext, count: int) -> Float64Array:
    """Return (count, candidates, 4) whole-pixel boxes, with a uniform center and area before clipping to the canvas."""
    canvas = np.array(context.step.canvas[::-1])
    half_sides = np.floor(canvas / 2 * np.sqrt(context.rng.random((count, _CANDIDATE_COUNT, 1))))
    centers = context.rng.integers(canvas, size=(count, _CANDIDATE_COUNT, 2))
    return np.concatenate([np.maximum(centers - half_sides, 0), np.minimum(centers + half_sides, canvas)], 2)
