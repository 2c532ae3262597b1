"""The box formats of tables that do not declare one, and the detection of boxes in the wrong format."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from oblong.errors import OptionError

type BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
type Boxes = NDArray[np.float64]

BOX_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat.__value__)
BOX_FIELDS: dict[BoxFormat, str] = {
    "xywh": "x, y, width, height",
    "xyxy": "x1, y1, x2, y2",
    "cxcywh": "center x, center y, width, height",
}

_MAX_FITTING_FRACTION = 0.01  # of invalid boxes, up to which a format fits
_MIN_REJECTED_FRACTION = 0.1  # of invalid boxes, from which a format is ruled out
_MIN_CONTRADICTING_FRACTION, _MIN_CONTRADICTING_COUNT = 0.25, 10


def convert_to_corners(boxes: Boxes, box_format: BoxFormat) -> Boxes:
    """Convert (N, 4) `boxes` to x1, y1, x2, y2."""
    if box_format == "xyxy":
        return boxes
    top_left = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.hstack([top_left, top_left + boxes[:, 2:]])


def resolve_box_format(boxes: Boxes, image_sizes: Boxes, box_format: BoxFormat | None) -> BoxFormat:
    """Return `box_format`, or for None the only format in which the boxes lie inside their images.

    Args:
        boxes: (N, 4) finite values in pixels.
        image_sizes: (N, 2) height and width of each box's image.
        box_format: The format that the caller declared, or None.

    Raises:
        OptionError: The boxes do not determine the format, or they fit only another format than `box_format`.
    """
    if not len(boxes):
        return box_format or "xyxy"
    counts = _count_invalid_boxes(boxes, image_sizes)
    best, second = sorted(BOX_FORMATS, key=counts.__getitem__)[:2]
    summary = ", ".join(f"{count:,} as {name!r}" for name, count in counts.items())
    evidence = f"Of {len(boxes):,} boxes, these are inverted or extend beyond their image: {summary}."
    if box_format is None:
        if counts[best] <= _MAX_FITTING_FRACTION * len(boxes) and counts[second] >= _MIN_REJECTED_FRACTION * len(boxes):
            return best
        raise OptionError(
            f"The table's box format is ambiguous; its first box is {boxes[0].round(2).tolist()}. {evidence} Pass "
            "box_format='xywh' (COCO), 'xyxy' (Pascal VOC) or 'cxcywh', as the dataset's description states."
        )
    if find_contradicting_format(boxes, image_sizes, box_format):
        raise OptionError(f"The boxes do not have box_format={box_format!r}. {evidence} Pass the format that fits.")
    return box_format


def find_contradicting_format(boxes: Boxes, image_sizes: Boxes, box_format: BoxFormat) -> BoxFormat | None:
    """Return the format that fits `boxes` if many are invalid in `box_format`. See `resolve_box_format`."""
    counts = _count_invalid_boxes(boxes, image_sizes)
    best = min(BOX_FORMATS, key=counts.__getitem__)
    min_count = max(_MIN_CONTRADICTING_FRACTION * len(boxes), _MIN_CONTRADICTING_COUNT)
    return best if counts[best] <= _MAX_FITTING_FRACTION * len(boxes) and counts[box_format] >= min_count else None


def _count_invalid_boxes(boxes: Boxes, image_sizes: Boxes) -> dict[BoxFormat, int]:
    """Return, for each format, the number of `boxes` that are inverted or extend beyond their image."""
    counts = {}
    for name in BOX_FORMATS:
        top_left, bottom_right = np.hsplit(convert_to_corners(boxes, name), 2)
        is_invalid = (bottom_right < top_left) | (top_left < -1) | (bottom_right > image_sizes[:, ::-1] + 1)
        counts[name] = int(is_invalid.any(axis=1).sum())
    return counts
