"""Copy-paste: instances are cut out along their polygons, and pasted where they occlude little."""

import numpy as np

from oblong.array_types import Array
from oblong.augmentation.canvas_labels import compute_coverage, mirror_labels
from oblong.augmentation.config import Augment
from oblong.augmentation.layout import BatchLayout, Blend, LayerRequest, LayerSampler, SamplingContext
from oblong.geometry.ragged import Indices, Polygons, Ragged

_MAX_OCCLUSION = 0.3  # the fraction of an existing box that a pasted instance's box must stay below


def apply_copy_paste(
    context: SamplingContext, augment: Augment, sample_layers: LayerSampler, request: LayerRequest
) -> BatchLayout:
    """Paste the fraction `augment.copy_paste` of the eligible instances into each layer. Existing labels are kept.

    In "flip" mode the instances come from the layer's own mirror image. In "mixup" mode they come from a partner
    layer, and `augment.copy_paste` is also the probability that a layer gets any.
    """
    is_mirrored, canvas = augment.copy_paste_mode == "flip", context.step.canvas
    if is_mirrored:
        targets = sources = np.arange(len(request.images))
    else:
        targets = np.flatnonzero(context.rng.random(len(request.images)) < augment.copy_paste)
        sources = len(request.images) + np.arange(len(targets))
        request = request.add_partners(context, targets)
    layout = sample_layers(request)
    instances, offsets = layout.labels.values, layout.labels.offsets
    if instances.polygons is None:
        return layout
    is_eligible, boxes = (instances.polygons.lengths > 0) & ~instances.crowd, instances.boxes
    if is_mirrored:
        boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (canvas[1], 0, canvas[1], 0)
    selections = []
    for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
        candidates = offsets[source] + np.flatnonzero(is_eligible[offsets[source] : offsets[source + 1]])
        selections.append(candidates[_select_boxes(boxes[candidates], layout.get_boxes(target), augment.copy_paste)])
    selected = Ragged.from_rows(selections, np.zeros(0, np.int64))
    labels = instances[selected.values]
    if is_mirrored:
        labels = mirror_labels(labels, canvas, context.dataset.flip_index, context.flip_classes)
    regions: Ragged[Polygons] = Ragged(labels.polygons, selected.offsets)
    blends = [Blend(targets[index], sources[index], region=regions[index]) for index in selected.lengths.nonzero()[0]]
    return layout.add_blends(blends, labels, targets[selected.row_indices])


def _select_boxes(boxes: Array, existing_boxes: Array, fraction: float) -> Indices:
    """Return the indices of `fraction` of the `boxes` below the occlusion limit, the least occluding first."""
    if not len(existing_boxes):  # a background image stays one
        return np.zeros(0, np.int64)
    occlusions = compute_coverage(boxes, existing_boxes).max(1)
    return occlusions.argsort(kind="stable")[: round(fraction * int((occlusions < _MAX_OCCLUSION).sum()))]
