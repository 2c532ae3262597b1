"""MixUp: the weighted mean of two canvases, with the labels of both."""

import numpy as np

from oblong.augmentation.config import Augment
from oblong.augmentation.layout import BatchLayout, Blend, LayerRequest, LayerSampler, SamplingContext

_BETA_CONCENTRATION = 32  # the weights are 0.5 with a standard deviation of 0.06


def apply_mixup(
    context: SamplingContext, augment: Augment, sample_layers: LayerSampler, request: LayerRequest
) -> BatchLayout:
    """Blend a partner layer into each image of the batch, with probability `augment.mixup`."""
    targets = context.sample_rows(augment.mixup)
    weights = context.rng.beta(_BETA_CONCENTRATION, _BETA_CONCENTRATION, len(targets))
    layout = sample_layers(request.add_partners(context, targets))
    sources = len(request.images) + np.arange(len(targets))
    labels = layout.labels[sources]
    blends = map(Blend, targets.tolist(), sources.tolist(), weights.tolist(), strict=True)
    return layout.add_blends(blends, labels.values, targets[labels.row_indices])
