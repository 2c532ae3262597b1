"""The defaults that differ from Ultralytics' in a short run with the object-centered mosaic."""

import math
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import patch

from torch import nn

from oblong.integrations.ultralytics.acceleration.hooks import TrainerHooks, log_on_main_rank
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.settings import Settings, is_user_setting
from oblong.integrations.ultralytics.tasks import Task

# Of the epochs. A single crop has few objects, whereas whole images are closer to validation than mosaics are.
_CLOSED_FRACTION, _CLOSED_CROP_FRACTION = 0.5, 0.15
_BATCH_NORM_TIME_CONSTANTS = 20  # of the running statistics, in a whole run
_MAX_BATCH_NORM_MOMENTUM = 0.3


def resolve_close_mosaic(
    args: SimpleNamespace, overrides: Settings, options: TrainerOptions, task_class: type[Task]
) -> int:
    """Return the number of final epochs without mosaic in a new run.

    Ultralytics' default is meant for 100 epochs, and would leave a short run almost without mosaic.
    """
    if is_user_setting(overrides, "close_mosaic") or not _has_short_run_defaults(args, options, task_class):
        return args.close_mosaic
    count = round(args.epochs * _CLOSED_CROP_FRACTION) if options.crop else math.ceil(args.epochs * _CLOSED_FRACTION)
    return min(count, args.close_mosaic)


class ShortRunMixin(TrainerHooks):
    task_class: ClassVar[type[Task]]

    def build_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Let `optimizer="auto"` select the learning rate of a step on `nbs` images.

        In a short run, Ultralytics accumulates fewer batches and lowers the learning rate to match. With the recipe,
        that lowered the mAP in every trial; see docs/accuracy.md.
        """
        settings, accumulate = self.args, self.accumulate
        if _has_short_run_defaults(settings, self.options, self.task_class):
            accumulate = max(round(settings.nbs / self.batch_size), 1)
        with patch.object(self, "accumulate", accumulate):
            return super().build_optimizer(*args, **kwargs)

    def _model_train(self) -> None:
        """Raise BatchNorm's momentum in a run of few steps, where its statistics would lag behind the weights."""
        if _has_short_run_defaults(self.args, self.options, self.task_class):
            momentum = min(
                _BATCH_NORM_TIME_CONSTANTS / (len(self.train_loader) * self.epochs), _MAX_BATCH_NORM_MOMENTUM
            )
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm2d) and module.momentum:
                    module.momentum = max(module.momentum, momentum)
        super()._model_train()

    def _update_close_mosaic(self, overrides: Settings) -> None:
        args = self.args
        if (count := resolve_close_mosaic(args, overrides, self.options, self.task_class)) != args.close_mosaic:
            log_on_main_rank(f"close_mosaic={count} for epochs={args.epochs}. Pass close_mosaic to set it yourself.")
            args.close_mosaic = count


def _has_short_run_defaults(args: SimpleNamespace, options: TrainerOptions, task_class: type[Task]) -> bool:
    """With `time`, the length of the run is unknown. A run that was started with other rules keeps them."""
    has_recipe = options.crop or (options.recipe and task_class.has_short_run_defaults)
    return bool(has_recipe and args.mosaic and not args.time and options.data_rules == "v2")
