"""The number of canvases for a run, given that each batch shape has a one-time warm-up cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from oblong.geometry.sizing import Size
from oblong.planning.plan import Plan

_MAX_CANVAS_COUNT = 8
_SINGLE_CANVAS_PENALTY = 1.05  # one canvas for all mosaics may cost a little accuracy; see docs/gpu.md


@dataclass(frozen=True, slots=True)
class CanvasSelection:
    """The `max_shapes` of a plan and the `mosaic_canvas` of its loader."""

    max_shapes: int
    mosaic_canvas: Size | None


def select_canvases(
    build_plan: Callable[[int], Plan], mosaic_epochs: int, other_epochs: int, shape_cost: float
) -> CanvasSelection:
    """Return the selection with the lowest sum of training pixels and warm-up cost.

    Args:
        build_plan: Returns the run's plan for a value of `max_shapes`.
        mosaic_epochs: The number of epochs in which every sample is a mosaic. They may share one canvas.
        other_epochs: The number of epochs on the plan's canvases.
        shape_cost: The warm-up time of one batch shape, as the pixels that one rank trains on in that time. A short
            batch is a shape of its own.
    """
    plans = {1: build_plan(1)}
    for count in range(2, _MAX_CANVAS_COUNT + 1):
        plans[count] = build_plan(count)
        if count > 2 and plans[count].canvases == plans[count - 2].canvases:  # more canvases no longer help
            break
    finest_plan = plans[max(plans)]
    typical_canvas = _find_typical_canvas(finest_plan)
    costs = {}
    for count, plan in plans.items():
        # A larger canvas of the plan costs pixels in the mosaic epochs, but no further warm-up.
        larger_canvases = [canvas for canvas in plan.canvases if math.prod(canvas) >= math.prod(typical_canvas)]
        for canvas in (None, typical_canvas, *larger_canvases) if mosaic_epochs else (None,):
            mosaic_plan, mosaic_pixels = plan, float(plan.pixels)
            if canvas:
                mosaic_plan = plan.with_single_canvas(canvas)
                # A canvas below the images' mean area shows less of them, which is no saving.
                mosaic_pixels = max(mosaic_plan.pixels, finest_plan.pixels) * _SINGLE_CANVAS_PENALTY
            phases = [(plan, other_epochs), (mosaic_plan, mosaic_epochs)]
            shapes = {*phase.batch_shapes for phase, epochs in phases if epochs}
            pixels = (plan.pixels * other_epochs + mosaic_pixels * mosaic_epochs) / plan.world_size
            costs[CanvasSelection(count, canvas)] = pixels + shape_cost * len(shapes)
    return min(costs, key=costs.__getitem__)


def _find_typical_canvas(plan: Plan) -> Size:
    """Return the canvas whose area is nearest to the plan's mean area. Of two orientations, the commoner one wins."""
    image_counts = plan.images_per_canvas
    mean_area = plan.pixels / sum(image_counts.values())
    return min(image_counts, key=lambda canvas: (abs(math.log(math.prod(canvas) / mean_area)), -image_counts[canvas]))
