"""The selection, clipping and mirroring of the labels of a canvas."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oblong.array_types import Array
from oblong.augmentation.config import Augment
from oblong.geometry.labels import Labels, LabelTable
from oblong.geometry.placement_table import Float64Array, PlacementTable
from oblong.geometry.ragged import Indices, Ragged
from oblong.geometry.sizing import Size
from oblong.jit import compile_kernel

_MIN_VISIBLE_BOX, _MIN_VISIBLE_POLYGON = 0.1, 0.01


def compute_coverage(boxes: Array, covered_boxes: Array) -> Array:
    """Return the (M, N) fraction of each of the (N, 4) `covered_boxes` that is inside each of the (M, 4) `boxes`."""
    sides = np.minimum(boxes[:, None, 2:], covered_boxes[:, 2:]) - np.maximum(boxes[:, None, :2], covered_boxes[:, :2])
    return np.maximum(sides, 0).prod(2) / (covered_boxes[:, 2:] - covered_boxes[:, :2]).prod(1)


def clip_labels(labels: Labels, boxes: Array, canvas: Size) -> tuple[Labels, Float64Array]:
    """Clip each instance to `canvas` and to its own one of the (N, 4) `boxes`. Also return the visible fractions."""
    indices = np.arange(len(labels))
    placements = PlacementTable(indices, indices, np.tile(np.eye(3), (len(labels), 1, 1)), boxes.astype(float), canvas)
    return placements.transform_labels(labels, indices, None)


def mirror_labels(
    labels: Labels, canvas: Size, flip_index: Sequence[int] | None, flip_classes: Indices | None
) -> Labels:
    """Flip `labels` horizontally, and permute keypoints by `flip_index` and class ids by `flip_classes`."""
    matrices, crop_boxes = np.array([[[-1.0, 0, canvas[1]], [0, 1, 0], [0, 0, 1]]]), np.array([[0.0, 0, *canvas[::-1]]])
    placements = PlacementTable(np.zeros(1, np.int64), np.zeros(1, np.int64), matrices, crop_boxes, canvas)
    mirrored, _ = placements.transform_labels(labels, np.zeros(len(labels), np.int64), flip_index)
    return mirrored if flip_classes is None else replace(mirrored, classes=flip_classes[mirrored.classes])


def filter_instances(
    labels: Labels, visible_fractions: Float64Array, rows: Indices, row_count: int, augment: Augment | None
) -> LabelTable:
    """Return a table of the instances that pass the limits of `augment` or, without it, are visible.

    `rows` is (N,) and ascending, and has each instance's row of the table.
    """
    limits: tuple[float, ...] = (0, 0, -1, np.inf)
    if augment:
        min_visible = (
            (_MIN_VISIBLE_BOX, _MIN_VISIBLE_POLYGON) if augment.min_visible is None else [augment.min_visible] * 2
        )
        limits = (*min_visible, augment.min_side, np.inf if augment.max_aspect is None else augment.max_aspect)
    part_counts = np.zeros(len(rows), np.int64) if labels.polygons is None else labels.polygons.lengths
    kept, offsets = select_instances(labels.boxes, visible_fractions, part_counts, rows, row_count, *map(float, limits))
    return Ragged(labels[kept], offsets)


@compile_kernel
def find_intersecting_boxes(
    boxes: Array, offsets: Indices, images: Indices, crop_boxes: Float64Array
) -> tuple[Indices, Indices]:
    """Return the indices of the `boxes` of each of the (T,) `images` that intersect its crop box, and those into T."""
    max_count = (offsets[images + 1] - offsets[images]).sum()
    box_indices, crop_indices, count = np.empty(max_count, np.int64), np.empty(max_count, np.int64), 0
    for crop_index, image in enumerate(images):
        left, top, right, bottom = crop_boxes[crop_index]
        for index in range(offsets[image], offsets[image + 1]):
            if (
                boxes[index, 0] < right
                and boxes[index, 2] > left
                and boxes[index, 1] < bottom
                and boxes[index, 3] > top
            ):
                box_indices[count], crop_indices[count] = index, crop_index
                count += 1
    return box_indices[:count], crop_indices[:count]


@compile_kernel
def select_instances(
    boxes: Array,
    visible_fractions: Float64Array,
    part_counts: Indices,
    rows: Indices,
    row_count: int,
    min_visible_box: float,
    min_visible_polygon: float,
    min_side: float,
    max_aspect: float,
) -> tuple[Indices, Indices]:
    """Return the indices of the instances that pass the limits, and their (row_count + 1,) offsets by row."""
    kept, offsets, count = np.empty(len(boxes), np.int64), np.zeros(row_count + 1, np.int64), 0
    for index in range(len(boxes)):
        width, height = boxes[index, 2] - boxes[index, 0], boxes[index, 3] - boxes[index, 1]
        min_visible = min_visible_polygon if part_counts[index] else min_visible_box
        is_visible = visible_fractions[index] > min(min_visible, 1 - 1e-6)  # an unclipped instance always passes
        is_thin = max_aspect < np.inf and max(width, height) >= np.float32(max_aspect) * min(width, height)
        if is_visible and min(width, height) > np.float32(min_side) and not is_thin:
            kept[count] = index
            count += 1
            offsets[rows[index] + 1] += 1
    for row in range(row_count):
        offsets[row + 1] += offsets[row]
    return kept[:count], offsets
