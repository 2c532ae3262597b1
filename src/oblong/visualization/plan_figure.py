"""The figure of a plan: the aspect ratio histogram with the canvases, and the padding by canvas count."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from oblong.errors import OptionError
from oblong.planning.plan import BasePlan, Plan
from oblong.reports.formatting import format_count, format_size
from oblong.reports.padding_report import PaddingReport
from oblong.visualization.figures import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PADDING_COLOR,
    TEXT_COLOR,
    create_figure,
    encode_figure,
)

_SHAPE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_RATIOS = ((1, 64), (1, 16), (1, 8), (1, 4), (1, 2), (3, 4), (1, 1), (4, 3), (2, 1), (4, 1), (8, 1), (16, 1), (64, 1))
_MAX_LABELS_ACROSS = 36  # the number of vertical canvas labels that fit side by side


def draw_plan_figure(plan: BasePlan) -> Figure:
    figure = create_figure(1200, 460, "constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_ratios(left, plan)
    _draw_padding(right, PaddingReport.from_plan(plan))
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def render_plan_png(plan: BasePlan) -> bytes:
    return encode_figure(draw_plan_figure(plan))


def _draw_ratios(axes: Axes, plan: BasePlan) -> None:
    """Draw the histogram of log2(width / height), on which tall and wide images are symmetric."""
    log_ratios = np.log2(plan.sizes[:, 1] / plan.sizes[:, 0])
    canvas_positions = {canvas: float(np.log2(canvas[1] / canvas[0])) for canvas in plan.canvases}
    axis_limit = 1.1 * max(np.abs([log_ratios.min(), log_ratios.max(), *canvas_positions.values()]).max(), 1)
    axes.hist(log_ratios, bins=101, range=(-axis_limit, axis_limit), color=MUTED_COLOR, label="images")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.3)
    axes.vlines(
        list(canvas_positions.values()),
        0,
        0.8,
        ACCENT_COLOR,
        lw=1,
        transform=axes.get_xaxis_transform(),
        label="canvases",
    )
    label_positions: list[float] = []
    for canvas in sorted(canvas_positions, key=plan.images_per_canvas.__getitem__, reverse=True):
        if all(
            abs(canvas_positions[canvas] - other) > 2 * axis_limit / _MAX_LABELS_ACROSS / 1.6
            for other in label_positions
        ):
            label_positions.append(canvas_positions[canvas])
            style: dict[str, Any] = {"rotation": 90, "ha": "center", "va": "bottom", "size": 9, "color": ACCENT_COLOR}
            axes.text(
                canvas_positions[canvas], 0.81, format_size(canvas), transform=axes.get_xaxis_transform(), **style
            )
    ticks = {np.log2(w / h): f"{w}:{h}" for w, h in _RATIOS if axis_limit < 3 or 1 in (w, h)}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(-axis_limit, axis_limit), xlabel="width : height", ylabel="images")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title(f"{format_count(len(log_ratios), 'image')} and their canvases (height x width)", loc="left")


def _draw_padding(axes: Axes, report: PaddingReport) -> None:
    plan, curve = report.plan, {}
    for max_shapes in _SHAPE_COUNTS:
        try:
            other = Plan.from_config(plan.sizes, replace(plan.config, max_shapes=max_shapes))
        except OptionError:  # a pixel budget may not hold the larger canvases that fewer shapes need
            continue
        curve[len(other.canvases)] = other.padding
    shapes = sorted(curve)
    axes.plot(
        shapes, [curve[count] for count in shapes], ".-", color=ACCENT_COLOR, alpha=0.5, label="oblong, by max_shapes"
    )
    for cost, label, marker, color, size in (
        (report.square, "square", "s", PADDING_COLOR, 11),
        (report.sorted_once, "sorted once", "D", TEXT_COLOR, 9),
        (report.oblong, "this plan", "o", ACCENT_COLOR, 8),
    ):
        text = f"{label}: {cost.padding:.1%}{'' if cost.shuffles else ', not shuffled'}"
        axes.plot(cost.shape_count, cost.padding, marker, color=color, ms=size, label=text, clip_on=False)
    axes.set(xlabel="shapes", xlim=(0, max(axes.get_xlim()[1], 4)), ylim=(0, max(axes.get_ylim()[1], 0.05)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10)))
    axes.legend(frameon=False, loc="upper right", labelspacing=0.8)
    axes.set_title("Padding, as a fraction of all pixels", loc="left")
