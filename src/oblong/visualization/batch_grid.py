"""Batches drawn in a grid, all at one scale."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from oblong.errors import OptionError
from oblong.geometry.sizing import Size, round_up
from oblong.io.semantic_masks import IGNORE_INDEX
from oblong.loading.batch import Batch
from oblong.loading.loader import Loader
from oblong.reports.formatting import format_count, format_size
from oblong.validation import validate_int
from oblong.visualization import overlays
from oblong.visualization.figures import TEXT_COLOR, create_figure, encode_figure
from oblong.visualization.fonts import LabelFont

MAX_IMAGE_COUNT = 256
_MARGIN, _GAP, _TITLE_HEIGHT, _PANEL_GAP, _LEGEND_LINE_HEIGHT = 14, 6, 30, 36, 24
_LEGEND_POINTS, _MAX_LEGEND_ENTRIES = 10, 120


@dataclass(frozen=True)
class Panel:
    """The first `image_count` images of `batch` under a title."""

    batch: Batch
    title: str
    image_count: int
    marks_padding: bool = False

    @classmethod
    def from_batch(cls, batch: Batch, name: str, max_image_count: int, marks_padding: bool = False) -> Panel:
        """Build a panel titled with `name` and the batch's shape."""
        title = f"{name}: {format_count(len(batch), 'image')} of {format_size(batch.canvas)}"
        if marks_padding:
            content = np.mean([np.prod(placement.content) for placement in batch.placements if placement])
            title += f", {1 - content / np.prod(batch.canvas):.0%} padding"
        if max_image_count < len(batch):
            title += f" (the first {max_image_count} are shown)"
        return cls(batch, title, min(max_image_count, len(batch)), marks_padding)

    def list_class_ids(self) -> list[int]:
        """Return the class ids that occur in the drawn images."""
        batch, image_count = self.batch, self.image_count
        semantic_ids = [] if batch.semantic is None else np.unique(batch.semantic[:image_count]).tolist()
        image_class_ids = [] if batch.image_classes is None else batch.image_classes[:image_count].tolist()
        return [
            *batch.labels[:image_count].values.classes.tolist(),
            *image_class_ids,
            *set(semantic_ids) - {IGNORE_INDEX},
        ]


def draw_batch_grid(rows: Sequence[Sequence[Panel]], width: int = 1600, column_count: int = 4) -> Figure:
    """Draw `rows` of panels in a figure of `width` pixels. `column_count` of the longest canvas side fit in a panel."""
    panels = [panel for row in rows for panel in row]
    column_count = min(column_count, max(panel.image_count for panel in panels))
    panel_width = (width - 2 * _MARGIN + _PANEL_GAP) // max(map(len, rows)) - _PANEL_GAP
    long_side = min((panel_width + _GAP) // column_count - _GAP, 800)
    scale = long_side / max(max(panel.batch.canvas) for panel in panels)
    font = LabelFont.from_classes(
        panels[0].batch.names, [class_id for panel in panels for class_id in panel.list_class_ids()]
    )

    figure = create_figure(width, width)
    axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    thumbnails, top = [], _MARGIN // 2
    for row in rows:
        bottom = top
        for column, panel in enumerate(row):
            left = _MARGIN + column * (panel_width + _PANEL_GAP)
            axes.text(left, top + _TITLE_HEIGHT - 9, panel.title, size=12, color=TEXT_COLOR, **font.style)
            height, thumbnail_width = (max(round(side * scale), 1) for side in panel.batch.canvas)
            images_per_line = (panel_width + _GAP) // (thumbnail_width + _GAP)
            for index in range(panel.image_count):
                line, slot = divmod(index, images_per_line)
                x, y = left + slot * (thumbnail_width + _GAP), top + _TITLE_HEIGHT + line * (height + _GAP)
                thumbnails.append((x, y, _render_thumbnail(panel, index, (height, thumbnail_width))))
                _draw_labels(axes, panel, index, np.array([x, y, x + thumbnail_width, y + height]), font)
                bottom = max(bottom, y + height + _GAP)
        top = bottom
    figure_height = _draw_legend(axes, top + _GAP, width, font) + _MARGIN // 2

    # A single image of the figure's size prevents Matplotlib from resampling the thumbnails again.
    pixels = np.full((figure_height, width, 3), 255, np.uint8)
    for x, y, thumbnail in thumbnails:
        pixels[y : y + len(thumbnail), x : x + thumbnail.shape[1]] = thumbnail
    figure.figimage(pixels, origin="upper", zorder=-1, resize=True)
    axes.set(xlim=(0, width), ylim=(figure_height, 0))
    return figure


def draw_preview(loader: Loader, batch_count: int, max_image_count: int) -> Figure:
    """Draw the first `batch_count` batches of `loader`, with at most `max_image_count` images of each."""
    numbered_batches = enumerate(_load_first_batches(loader, batch_count, max_image_count), 1)
    return draw_batch_grid(
        [[Panel.from_batch(batch, f"Batch {number}", max_image_count)] for number, batch in numbered_batches]
    )


def draw_comparison(loader: Loader, batch_count: int, max_image_count: int) -> Figure:
    """Draw the first batches of a `loader` without augmentation, beside the same images on square canvases."""
    dataset, rows = loader.data, []
    side = round_up(max(map(max, loader.plan.canvases)), loader.plan.sizing.stride)
    for batch in _load_first_batches(loader, batch_count, 2 * max_image_count):
        subset = dataset.subset(batch.indices)
        [square] = Loader(
            subset,
            (side, side),
            len(batch),
            shuffle=False,
            cache=False,
            workers=loader.workers,
            value_range=loader.value_range,
            validate_pixels=False,
        )
        pair = (square, "Square"), (batch, "oblong")
        rows.append([Panel.from_batch(panel_batch, name, max_image_count, True) for panel_batch, name in pair])
    return draw_batch_grid(rows, width=1800, column_count=3)


def _load_first_batches(loader: Loader, count: int, images_per_batch: int) -> list[Batch]:
    count = min(validate_int("batches", count), len(loader))
    if (image_count := count * min(images_per_batch, 2 * loader.plan.batch_size)) > MAX_IMAGE_COUNT:
        raise OptionError(
            f"A figure has at most {MAX_IMAGE_COUNT} images, not {image_count:,}. Lower --batches or --shown."
        )
    with closing(loader.epoch(0)) as batches:
        return list(islice(batches, count))


def render_batch_png(batch: Batch) -> bytes:
    return encode_figure(draw_batch_grid([[Panel.from_batch(batch, "Batch", 16)]], width=1100))


def _render_thumbnail(panel: Panel, index: int, size: Size) -> np.ndarray:
    batch, placement = panel.batch, panel.batch.placements[index]
    semantic = None if batch.semantic is None else batch.semantic[index]
    return overlays.render_thumbnail(
        batch.images[index], size, semantic, placement.content_box if placement and panel.marks_padding else None
    )


def _draw_labels(axes: Axes, panel: Panel, index: int, frame: np.ndarray, font: LabelFont) -> None:
    scale = (frame[2:] - frame[:2]) / panel.batch.canvas[::-1]
    overlays.draw_labels(axes, panel.batch.labels[index], frame, scale, font)
    if panel.batch.image_classes is not None:
        class_id = int(panel.batch.image_classes[index])
        overlays.draw_tag(axes, frame[0], frame[1], font.names[class_id], overlays.get_class_color(class_id), 10, font)


def _draw_legend(axes: Axes, top: int, width: int, font: LabelFont) -> int:
    """Draw each class name in its color, in lines from `top` down, and return the bottom y."""
    entries: list[tuple[str, ColorType]] = [
        (name, overlays.get_class_color(class_id)) for class_id, name in font.names.items()
    ]
    if len(entries) > _MAX_LEGEND_ENTRIES:
        entries[_MAX_LEGEND_ENTRIES:] = [(f"and {len(entries) - _MAX_LEGEND_ENTRIES} more", "white")]
    x = float(_MARGIN)
    for text, color in entries:
        length = overlays.measure_text_width(text, _LEGEND_POINTS, font) * 1.04 + 12
        if x + length > width - _MARGIN:
            x, top = _MARGIN, top + _LEGEND_LINE_HEIGHT
        overlays.draw_tag(axes, x, top, text, color, _LEGEND_POINTS, font)
        x += length
    return top + _LEGEND_LINE_HEIGHT * bool(entries)
