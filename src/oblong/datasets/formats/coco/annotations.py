"""Conversion of COCO annotations to boxes, polygons, masks and keypoints."""

import contextlib
import re
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.datasets import rle_validation
from oblong.datasets.box_rotation import compute_rotated_corners
from oblong.datasets.builder import DatasetBuilder, Mask
from oblong.datasets.formats.coco.number_parser import OBJECT, OTHER, ParsedLists, parse_number_lists
from oblong.datasets.formats.coco.schema import Annotation, RunLengths
from oblong.datasets.size_mismatch import parse_number
from oblong.geometry.labels import Labels, Polygons, compute_polygon_boxes
from oblong.geometry.ragged import Ragged, compute_offsets
from oblong.io import limits
lazy from oblong.geometry import rle

_ROTATION = re.compile(rb'"rotation"\s*:\s*"?([-+.\deE]+)')


def convert_annotations(
    builder: DatasetBuilder,
    annotations: Sequence[Annotation],
    segmentations: ParsedLists,
    classes: NDArray[np.int64],
    keypoint_count: int,
) -> Labels:
    """Return one object for each of `annotations`, and drop those without a box from `builder`.

    Args:
        builder: The builder in which one row for each annotation was declared.
        annotations: N decoded annotations.
        segmentations: Their parsed `segmentation` fields.
        classes: (N,) class ids.
        keypoint_count: The largest number of keypoint names in a category.
    """
    polygon_lists, value_types = segmentations
    polygons, has_invalid_part = _convert_polygons(polygon_lists)
    masks = _convert_rles(annotations, np.flatnonzero(value_types == OBJECT))
    cause = "has a polygon that is not three or more pairs of numbers"
    builder.report_objects(
        has_invalid_part | (value_types == OTHER),
        "unusable polygon",
        cause,
        "That polygon was skipped, and the box was kept.",
    )
    keypoints = _convert_keypoints(builder, annotations, keypoint_count)

    numbers = _flatten_lists(parse_number_lists([annotation.bbox for annotation in annotations]).lists)
    has_box = numbers.lengths == 4
    boxes = np.zeros((len(annotations), 4), np.float32)
    boxes[has_box] = (numbers if has_box.all() else numbers[has_box]).values.reshape(-1, 4)
    with np.errstate(all="ignore"):
        boxes[:, 2:] += boxes[:, :2]
    # Some tools write a missing or zero box for an object that has a shape.
    needs_box = (numbers.lengths == 0) | (has_box & ~boxes.any(axis=1))
    if polygons is not None:
        rows = np.flatnonzero(needs_box & (polygons.lengths > 0))
        boxes[rows], has_box[rows] = compute_polygon_boxes(polygons[rows]), True
    for row in np.flatnonzero(needs_box & (value_types == OBJECT)):
        if masks is not None and (box := rle_validation.compute_rle_box(masks[row])) is not None:
            boxes[row], has_box[row] = (*box[:2], *(box[:2] + box[2:])), True
    if keypoints is not None:
        for row in np.flatnonzero(needs_box & ~has_box & (keypoints[..., 2] > 0).any(axis=1)):
            points = keypoints[row, keypoints[row, :, 2] > 0, :2]
            boxes[row], has_box[row] = (*points.min(axis=0), *points.max(axis=0)), True
    polygons = _rotate_boxes(annotations, boxes, polygons, has_box & (value_types != OBJECT))
    crowd = np.array([entry.iscrowd in (1, "1", "true", "True") if entry.iscrowd else False for entry in annotations])
    builder.drop_objects(~has_box, "no box", "has no bbox of four numbers")
    return Labels(boxes, classes, crowd.astype(bool), keypoints, polygons, masks)


def _rotate_boxes(
    annotations: Sequence[Annotation], boxes: Array, polygons: Polygons | None, is_candidate: Mask
) -> Polygons | None:
    """Give each plain box with CVAT's `rotation` attribute its corners as a polygon, and update `boxes` in place."""
    degrees = np.zeros(len(annotations))
    for row in [row for row, entry in enumerate(annotations) if entry.attributes]:
        if match := _ROTATION.search(annotations[row].attributes):
            degrees[row] = parse_number(match[1])
    is_rotated = is_candidate & (np.nan_to_num(degrees) % 360 != 0) & (polygons is None or polygons.lengths == 0)
    if not (count := int(is_rotated.sum())):
        return polygons
    corners = compute_rotated_corners(boxes[is_rotated], degrees[is_rotated]).reshape(-1, 2).astype(np.float32)
    rotated: Polygons = Ragged(Ragged(corners, np.arange(count + 1) * 4), compute_offsets(is_rotated))
    boxes[is_rotated] = compute_polygon_boxes(rotated)[is_rotated]
    if polygons is None:
        return rotated
    return Ragged.concatenate([polygons, rotated])[np.arange(len(boxes)) + len(boxes) * is_rotated]


def _flatten_lists(lists: Ragged[Ragged[Array]]) -> Ragged[Array]:
    return Ragged(lists.values.values, lists.values.offsets[lists.offsets])


def _convert_polygons(lists: Ragged[Ragged[Array]]) -> tuple[Polygons | None, Mask]:
    """Return the valid parts of each object, and a mask of the objects that have invalid parts."""
    lengths = lists.values.lengths
    if (lengths == 2).any():
        # A polygon written as [[x, y], [x, y], ...] is one part.
        is_point_list = np.bincount(lists.row_indices, lengths != 2, len(lists)) == 0
        starts_part = ~is_point_list[lists.row_indices] | np.isin(np.arange(len(lengths)), lists.offsets)
        parts: Ragged[Array] = Ragged(lists.values.values, lists.values.offsets[np.append(starts_part, True)])
        lists, lengths = Ragged(parts, compute_offsets(starts_part)[lists.offsets]), parts.lengths
    is_valid = (lengths >= 6) & (lengths % 2 == 0)
    if not (is_finite := np.isfinite(lists.values.values)).all():
        is_valid[lists.values.offsets.searchsorted(np.flatnonzero(~is_finite), "right") - 1] = False
    has_invalid_part = np.zeros(len(lists), bool)
    if not is_valid.all():
        has_invalid_part[lists.row_indices[~is_valid]] = True
        parts = Ragged(lists.values.values[is_valid.repeat(lengths)], compute_offsets(lengths[is_valid]))
        lists = Ragged(parts, compute_offsets(is_valid)[lists.offsets])
    if not len(lists.values):
        return None, has_invalid_part
    return Ragged(
        Ragged(lists.values.values.reshape(-1, 2), lists.values.offsets // 2), lists.offsets
    ), has_invalid_part


def _convert_rles(annotations: Sequence[Annotation], rows: NDArray[np.int64]) -> Ragged[Array] | None:
    """Pack the compressed and uncompressed masks of `rows`. `drop_invalid_rles` later removes the invalid ones."""
    decoder = msgspec.json.Decoder(RunLengths, strict=False)
    masks = []
    for row in rows.tolist():
        try:
            masks.append(decoder.decode(annotations[row].segmentation))
        except msgspec.DecodeError, UnicodeDecodeError:
            masks.append(RunLengths(msgspec.Raw(), (0, 0)))
    run_lengths = _flatten_lists(parse_number_lists([mask.counts for mask in masks], np.float64).lists)
    packed_masks = []
    for mask, counts in zip(masks, run_lengths, strict=True):
        text = rle_validation.compress_counts(counts)
        if bytes(mask.counts).startswith(b'"'):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                text = msgspec.json.decode(mask.counts).encode()
        packed_masks.append(rle.pack({"size": mask.size, "counts": text}))
    lengths = np.zeros(len(annotations), np.int64)
    lengths[rows] = list(map(len, packed_masks))
    return Ragged(np.concatenate(packed_masks), compute_offsets(lengths)) if packed_masks else None


def _convert_keypoints(
    builder: DatasetBuilder, annotations: Sequence[Annotation], declared_count: int
) -> NDArray[np.float32] | None:
    """Return (N, K, 3) keypoints. An object with fewer than `declared_count` has the remainder marked as missing."""
    if not any(texts := [annotation.keypoints for annotation in annotations]):
        return None
    lists, value_types = parse_number_lists(texts)
    numbers = _flatten_lists(lists)
    lengths = numbers.lengths
    is_valid = (lengths % 3 == 0) & (lengths <= 3 * (declared_count or limits.MAX_KEYPOINTS))
    cause = f"has keypoints that are not {f'{declared_count} ' if declared_count else ''}triples of x, y and visibility"
    builder.report_objects(
        ~is_valid | (value_types != 0),
        "unusable keypoints",
        cause,
        "They were marked as missing, and the box was kept.",
    )
    if not lengths[is_valid].any():
        return None
    value_count = 3 * declared_count or lengths[is_valid].max()
    keypoints = np.zeros((len(annotations), value_count), np.float32)
    keypoints[np.arange(value_count) < (lengths * is_valid)[:, None]] = numbers.values[is_valid.repeat(lengths)]
    return keypoints.reshape(len(annotations), -1, 3)
