"""Text about plans and datasets, for logs."""

from collections.abc import Sequence

import numpy as np

from oblong.geometry.sizing import Size, round_up
lazy from oblong.datasets import Problem
lazy from oblong.planning.plan import BasePlan

_MAX_PROBLEM_LINES = 5


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or the plural."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(size: int | Size) -> str:
    """Return `size` in the syntax of `--size`."""
    return "{}x{}".format(*size) if isinstance(size, tuple) else str(size)


def format_pixel_savings(plan: BasePlan) -> str:
    """Return a sentence with the pixel savings and the canvases of `plan`, or with its crops."""
    if plan.crop:
        canvas_count, long_side = sum(plan.images_per_canvas.values()), int(np.median(plan.resized_sizes.max(1)))
        return (
            f"An epoch has {format_count(canvas_count, 'crop')} of {format_size(plan.crop)}, from "
            f"{format_count(len(plan.sizes), 'image')} with a median long side of {long_side:,} pixels after resizing."
        )
    side, saved = round_up(plan.long_side, plan.sizing.stride), plan.pixel_savings
    shapes = ", ".join(map(format_size, plan.canvases))
    return f"{saved:.1%} of the pixels saved against {side}x{side} squares, on canvases of {shapes} (height x width)."


def format_problem_summary(problems: Sequence[Problem]) -> list[str]:
    """Return the first distinct `problems` as lines, followed by the count of the others."""
    lines = list(dict.fromkeys(map(str, problems)))
    if len(lines) > _MAX_PROBLEM_LINES:
        lines[_MAX_PROBLEM_LINES:] = [
            f"{len(lines) - _MAX_PROBLEM_LINES} more problems; `oblong check` lists them all."
        ]
    return lines
