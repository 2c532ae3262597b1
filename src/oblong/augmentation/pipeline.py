"""The order of the augmentations: mosaic, homography and flips, then the registered mixers, then HSV."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from oblong.augmentation.canvas_labels import filter_instances, find_intersecting_boxes
from oblong.augmentation.config import Augment
from oblong.augmentation.copy_paste import apply_copy_paste
from oblong.augmentation.cutmix import apply_cutmix
from oblong.augmentation.homography import sample_homographies
from oblong.augmentation.layout import BatchLayout, LayerRequest, LayerSampler, SamplingContext
from oblong.augmentation.mixup import apply_mixup
from oblong.augmentation.mosaic import MosaicSamplers, center_images
from oblong.geometry.labels import LabelTable
from oblong.geometry.placement_table import PlacementTable

type Mixer = Callable[[SamplingContext, Augment, LayerSampler, LayerRequest], BatchLayout]
"""Requests layers from the preceding stage, including any partner layers, and adds blends and labels to them."""

#: In order of application. The key is the `Augment` field that enables the mixer.
MIXERS: Mapping[str, Mixer] = frozendict(copy_paste=apply_copy_paste, mixup=apply_mixup, cutmix=apply_cutmix)
#: The `Augment` fields that use partner images, and that `close_mosaic` sets to 0.
MIXING_FIELDS = ("mosaic", *MIXERS)


def build_letterbox_layout(context: SamplingContext) -> BatchLayout:
    """Return the layout of a step without augmentation."""
    layers = np.arange(len(context.step.indices))
    identities = np.eye(3)[None].repeat(len(layers), 0)
    placements = center_images(context, context.step.indices).build_placements(context, layers, identities)
    labels = _place_labels(context, None, placements, len(layers))
    return BatchLayout(placements, labels, np.zeros(len(layers), bool), np.zeros(len(layers), bool))


def sample_augmented_layout(context: SamplingContext, augment: Augment, samplers: MosaicSamplers) -> BatchLayout:
    """Return a random layout of a step. Resumed runs depend on the order in which `context.rng` is used."""
    sample_layers: LayerSampler = partial(_sample_layers, context, augment, samplers)
    for name, mixer in MIXERS.items():
        if getattr(augment, name):
            sample_layers = partial(mixer, context, augment, sample_layers)
    row_count = len(context.step.indices)
    layout = sample_layers(LayerRequest(context.step.indices, np.arange(row_count)))
    return replace(layout, labels=layout.labels[:row_count]) if len(layout.labels) > row_count else layout


def _sample_layers(
    context: SamplingContext, augment: Augment, samplers: MosaicSamplers, request: LayerRequest
) -> BatchLayout:
    rng, row_count = context.rng, len(context.step.indices)
    is_mosaic = rng.random(len(request.images)) < augment.mosaic
    is_flipped = augment.sample_flips(rng, row_count).take(request.rows, 0)
    tables = []
    for arrange, is_selected in ((samplers.mosaic, is_mosaic), (samplers.single, ~is_mosaic)):
        if len(layers := is_selected.nonzero()[0]):
            mosaic = arrange(context, request.images[layers], augment)
            homographies = sample_homographies(context, augment, is_flipped.take(layers, 0), mosaic.is_scaled)
            tables.append(mosaic.build_placements(context, layers, homographies))
    placements = tables[0] if len(tables) == 1 else _merge_placements(*tables)
    labels = _place_labels(context, augment, placements, len(is_mosaic))
    if context.flip_classes is not None:
        classes, is_swapped = labels.values.classes, is_flipped[labels.row_indices, 0]
        classes[is_swapped] = context.flip_classes[classes[is_swapped]]
    return BatchLayout(placements, labels, is_mosaic, is_flipped[:, 0], augment.sample_hsv_gains(rng, row_count))


def _merge_placements(first: PlacementTable, second: PlacementTable) -> PlacementTable:
    """Return the placements of both tables, sorted by layer."""
    layers, images, matrices, crop_boxes = (
        np.concatenate([getattr(first, name), getattr(second, name)])
        for name in ("layers", "images", "matrices", "crop_boxes")
    )
    return PlacementTable(layers, images, matrices, crop_boxes, first.canvas)[layers.argsort(kind="stable")]


def _place_labels(
    context: SamplingContext, augment: Augment | None, placements: PlacementTable, layer_count: int
) -> LabelTable:
    """Return each layer's labels in canvas pixels, without the instances that are clipped too much."""
    table = context.dataset.labels
    if context.plan.crop:  # most objects of the image are outside the crop
        label_indices, placement_indices = find_intersecting_boxes(
            table.values.boxes, table.offsets, placements.images, placements.crop_boxes
        )
        source_labels = table.values[label_indices]
    else:
        table = table[placements.images]
        source_labels, placement_indices = table.values, table.row_indices
    labels, visible = placements.transform_labels(source_labels, placement_indices, context.dataset.flip_index)
    return filter_instances(labels, visible, placements.layers[placement_indices], layer_count, augment)
