"""A trainer's choice of canvases."""

from collections.abc import Callable
from dataclasses import replace

from oblong.integrations.torch.distributed import gather
from oblong.integrations.ultralytics.acceleration.hooks import TrainerHooks
from oblong.integrations.ultralytics.acceleration.warmup_cost import estimate_shape_cost
from oblong.planning.canvas_selection import CanvasSelection, select_canvases
from oblong.planning.plan import Plan


class CanvasMixin(TrainerHooks):
    """Use it together with GraphMixin."""

    def resolve_canvases(self, build_plan: Callable[[int], Plan]) -> CanvasSelection:
        """Return the user's `max_shapes`, the selection of the resumed run, or a new selection, which is then saved.

        Args:
            build_plan: Returns the run's plan for a value of `max_shapes`.
        """
        options, args = self.options, self.args
        if options.max_shapes is not None:
            return CanvasSelection(options.max_shapes, None)
        if options.selected_canvases is not None and options.selected_canvases[0] == args.imgsz:
            return CanvasSelection(*options.selected_canvases[1:])
        has_graphs = self.are_graphs_requested and self.find_eager_reason() is None
        mosaic_epochs = max(args.epochs - args.close_mosaic, 0) if args.mosaic == 1 else 0
        other_epochs = args.epochs - mosaic_epochs
        shape_cost = max(gather([estimate_shape_cost(self.model, self.device, has_graphs)]))  # GPUs may differ
        selection = select_canvases(build_plan, mosaic_epochs, other_epochs, shape_cost)
        self.options = replace(options, selected_canvases=(args.imgsz, selection.max_shapes, selection.mosaic_canvas))
        return selection
