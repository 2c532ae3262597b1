"""Drawing one image with every label type."""

import colorsys

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.typing import ColorType

from oblong.array_types import Array
from oblong.geometry import boxes
from oblong.geometry.labels import Labels
from oblong.geometry.letterbox import Interpolation, resize_image
from oblong.geometry.sizing import Size
from oblong.io.semantic_masks import IGNORE_INDEX
from oblong.visualization.figures import DPI, PADDING_COLOR
from oblong.visualization.fonts import LabelFont

_TAG_POINTS, _TAG_HEIGHT = 8, 15
_MAX_TAG_COUNT = 12  # per image; the other objects are identified by their color


def get_class_color(class_id: int) -> tuple[float, float, float]:
    """Return an RGB color that is light enough for black text. Golden-ratio steps separate the hues of nearby ids."""
    return colorsys.hsv_to_rgb((0.14 + class_id * 0.618034) % 1, (0.7, 0.55)[class_id // 8 % 2], 1)


def render_thumbnail(
    planes: Array, size: Size, semantic: Array | None, content_box: tuple[int, int, int, int] | None
) -> Array:
    """Return (C, H, W) `planes` as 8-bit RGB of `size`, tinted by `semantic` and striped outside `content_box`."""
    rgb_planes = planes[:3] if len(planes) >= 3 else planes[:1].repeat(3, axis=0)
    interpolation: Interpolation = "area" if size[1] < planes.shape[2] else "nearest"
    pixels = (
        resize_image(np.ascontiguousarray(rgb_planes.transpose(1, 2, 0)), size, interpolation)
        / np.iinfo(planes.dtype).max
    )
    if semantic is not None:
        classes = resize_image(np.ascontiguousarray(semantic), size, "nearest")
        tints = np.array([get_class_color(class_id) for class_id in range(256)])[classes]
        pixels = np.where((classes == IGNORE_INDEX)[..., None], pixels, 0.55 * pixels + 0.45 * tints)
    if content_box is not None:
        x1, y1, x2, y2 = np.rint(np.multiply(content_box, np.tile(np.divide(size, planes.shape[1:])[::-1], 2))).astype(
            int
        )
        is_padding = np.ones(size, bool)
        is_padding[y1:y2, x1:x2] = False
        stripes = np.add(*np.indices(size, sparse=True)) % 8 < 2
        stripe_color = np.frombuffer(bytes.fromhex(PADDING_COLOR[1:]), np.uint8) / 255
        pixels[is_padding] = np.where(stripes[is_padding][:, None], stripe_color, 0.75 + 0.25 * stripe_color)
    return np.rint(pixels * 255).astype(np.uint8)


def draw_labels(axes: Axes, labels: Labels, frame: Array, scale: Array, font: LabelFont) -> None:
    """Draw `labels` on the thumbnail at `frame` (x1, y1, x2, y2), with the (x, y) `scale`. Crowds are dashed."""
    if not len(labels):
        return
    colors = np.array([get_class_color(class_id) for class_id in labels.classes.tolist()])
    corners = boxes.compute_box_corners(labels.boxes)
    if labels.angles is not None:
        corners = boxes.compute_oriented_corners(labels.oriented_boxes())
    corners = corners * scale + frame[:2]
    widths = np.full(len(labels), 1.3)
    if (polygons := labels.get_polygons()) is not None:
        parts, object_indices = [part * scale + frame[:2] for part in polygons.values], polygons.row_indices
        fills = np.column_stack([colors[object_indices], np.full(len(object_indices), 0.35)])
        edge_widths = np.where(
            labels.crowd[object_indices], 0, 1.1
        )  # a traced mask has bridges to its holes, which must stay invisible
        axes.add_collection(
            PolyCollection(parts, facecolors=fills, edgecolors=colors[object_indices], linewidths=edge_widths)
        )
        widths[(polygons.lengths > 0) & ~labels.crowd] = 0.6
    dashes = ["--" if crowd else "-" for crowd in labels.crowd]
    # A dark line underneath keeps a box visible on an object of the same color.
    axes.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors="#0007", linewidths=widths + 1))
    axes.add_collection(
        PolyCollection(list(corners), fc="none", edgecolors=colors, linewidths=widths, linestyles=dashes)
    )
    if labels.keypoints is not None:
        _draw_keypoints(axes, labels.keypoints, frame[:2], scale)
    _draw_tags(axes, labels, corners, frame, font)


def _draw_keypoints(axes: Axes, keypoints: Array, origin: Array, scale: Array) -> None:
    """Draw each keypoint index in its own color, which reveals a wrong left/right swap. Occluded ones are crosses."""
    visibility = keypoints[..., 2]
    for marker, is_selected in ("o", visibility > 1), ("X", (visibility > 0) & (visibility <= 1)):
        x, y = (keypoints[is_selected][:, :2] * scale + origin).T
        colors = [get_class_color(keypoint_index) for keypoint_index in np.nonzero(is_selected)[1].tolist()]
        if colors:
            axes.scatter(x, y, 20, marker=marker, color=colors, edgecolors="black", linewidths=0.5, zorder=4)


def _draw_tags(axes: Axes, labels: Labels, corners: Array, frame: Array, font: LabelFont) -> None:
    """Tag the largest object of each class and then the others by area, skipping tags that would overlap."""
    area_order = np.argsort(-np.ptp(corners, axis=1).prod(axis=1), kind="stable")
    largest_per_class = area_order[np.sort(np.unique(labels.classes[area_order], return_index=True)[1])]
    tag_boxes = np.zeros((0, 4))
    for row in list(dict.fromkeys([*largest_per_class, *area_order]))[: 3 * _MAX_TAG_COUNT]:
        class_id = int(labels.classes[row])
        text = font.names[class_id] + " (crowd)" * bool(labels.crowd[row])
        size = np.array([measure_text_width(text, _TAG_POINTS, font) + 4, _TAG_HEIGHT])
        start = (corners[row].min(axis=0) - (0, _TAG_HEIGHT)).clip(max=frame[2:] - size).clip(min=frame[:2])
        if (
            len(tag_boxes) < _MAX_TAG_COUNT
            and not ((start < tag_boxes[:, 2:]) & (start + size > tag_boxes[:, :2])).all(axis=1).any()
        ):
            tag_boxes = np.vstack([tag_boxes, [*start, *start + size]])
            draw_tag(axes, start[0], start[1], text, get_class_color(class_id), _TAG_POINTS, font)


def draw_tag(axes: Axes, x: float, y: float, text: str, color: ColorType, points: float, font: LabelFont) -> None:
    """Draw `text` on a patch of `color` whose top left is at (`x`, `y`)."""
    patch = {"facecolor": color, "linewidth": 0, "pad": 1.2}
    axes.text(x + 2, y + 2, text, size=points, color="black", va="top", bbox=patch, zorder=5, **font.style)


def measure_text_width(text: str, points: float, font: LabelFont) -> float:
    """Return the width of `text` in pixels."""
    properties = FontProperties(family=font.style["family"], size=points)
    return float(text_to_path.get_text_width_height_descent(text, properties, ismath=False)[0]) * DPI / 72
