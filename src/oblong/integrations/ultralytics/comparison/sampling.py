"""The quick mode: a training call with its real settings, cut down to a sample of each phase."""

import math
import time
from dataclasses import dataclass

from oblong.integrations.ultralytics.comparison.recorder import Recorder, Trainer
from oblong.integrations.ultralytics.comparison.records import EpochRecord

_MOSAIC_BUDGET_FRACTION = 0.65  # if the run has both phases
_WARMUP_BUDGET_FRACTION = 0.4  # of a phase's budget
_MIN_STEADY_STEPS = 2
_UNTRAINED_CONFIDENCE = 0.25


@dataclass(frozen=True)
class Stage:
    """Consecutive epochs of one kind. They end after `budget_seconds` and `min_steps`, or after `max_epochs`."""

    is_mosaic_closed: bool
    is_warmup: bool
    budget_seconds: float
    min_steps: int
    max_epochs: int
    forces_validation: bool


def count_phase_epochs(epochs: int, close_mosaic: int) -> dict[bool, int]:
    """Return the epoch count of each non-empty phase, keyed by whether mosaic is closed in it."""
    closed_count = min(max(close_mosaic, 0), epochs)
    return {is_closed: count for is_closed, count in ((False, epochs - closed_count), (True, closed_count)) if count}


def plan_stages(epochs: int, close_mosaic: int, budget_seconds: float) -> list[Stage]:
    """Return a warm-up and a steady stage for each phase. No phase gets more epochs than the real run has."""
    phases = count_phase_epochs(epochs, close_mosaic)
    fractions = {False: _MOSAIC_BUDGET_FRACTION, True: 1 - _MOSAIC_BUDGET_FRACTION}
    stages = []
    for is_closed, count in phases.items():
        seconds = budget_seconds * (fractions[is_closed] if len(phases) > 1 else 1)
        if count == 1:
            stages.append(Stage(is_closed, True, seconds, _MIN_STEADY_STEPS, 1, True))
        else:
            warmup_seconds = seconds * _WARMUP_BUDGET_FRACTION
            stages.append(Stage(is_closed, True, warmup_seconds, 0, 1, False))
            stages.append(Stage(is_closed, False, seconds - warmup_seconds, _MIN_STEADY_STEPS, count - 1, True))
    if len(phases) == 1:  # one more step, for a second validation: the first includes its own warm-up
        stages.append(Stage(stages[0].is_mosaic_closed, True, 0, 0, 1, True))
    return stages


class SamplingRecorder(Recorder):
    """A `Recorder` that ends epochs, closes mosaic and stops the run early, as `plan_stages` says.

    Args:
        budget_seconds: The time for all stages. The first step on each batch shape does not count toward it.
        is_subset: Whether the trainer has only a subset of the training set.
    """

    def __init__(self, budget_seconds: float, is_subset: bool) -> None:
        super().__init__()
        self._budget_seconds = budget_seconds
        self._is_subset = is_subset
        self._stages: list[Stage] = []
        self._stage_epochs: list[EpochRecord] = []
        self._user_val = self._user_save = True

    def on_pretrain_routine_end(self, trainer: Trainer) -> None:
        super().on_pretrain_routine_end(trainer)
        args = trainer.args
        self._stages = plan_stages(trainer.epochs, args.close_mosaic, self._budget_seconds)
        self._user_val, self._user_save = args.val, args.save
        # The learning-rate warm-up accumulates fewer batches, so it has more optimizer steps than the steady state.
        args.warmup_epochs = 0
        trainer.stopper.patience = math.inf

    def on_train_batch_end(self, trainer: Trainer) -> None:
        super().on_train_batch_end(trainer)
        assert self._epoch is not None
        if not self._stage_epochs:  # once a whole epoch has fit in the budget, later ones are whole too
            seconds = time.perf_counter() - self._interval_start - self._epoch.first_use_seconds
            trainer.stop = self._is_budget_used(seconds, [self._epoch])

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        super().on_train_epoch_end(trainer)
        assert self._epoch is not None
        stage, epochs = self._stages[0], [*self._stage_epochs, self._epoch]
        seconds = sum(epoch.training_seconds - epoch.first_use_seconds for epoch in epochs)
        seconds += sum((epoch.validation_seconds or 0) + epoch.checkpoint_seconds for epoch in epochs)
        is_stage_over = trainer.stop or len(epochs) >= stage.max_epochs or self._is_budget_used(seconds, epochs)
        self._stage_epochs = [] if is_stage_over else epochs
        if is_stage_over:
            del self._stages[0]
        trainer.stop = not self._stages
        if not any(epoch.is_complete for epoch in (*self.epochs, self._epoch)):
            # After a few steps a model passes nearly every box to NMS, which then takes ten times as long as in a run.
            trainer.validator.args.conf = max(trainer.validator.args.conf, _UNTRAINED_CONFIDENCE)
        # Loader workers prefetch during validation. After a shortened epoch, that would inflate the next one's speed.
        is_real_epoch = self._epoch.is_complete and not self._is_subset
        is_forced = is_stage_over and stage.forces_validation
        trainer.args.val = is_forced or (is_real_epoch and self._user_val)
        self._epoch.is_checkpoint_timed = (is_forced or is_real_epoch) and self._user_save
        trainer.args.save = self._epoch.is_checkpoint_timed or trainer.stop  # the final evaluation loads a checkpoint

    def on_fit_epoch_end(self, trainer: Trainer) -> None:
        super().on_fit_epoch_end(trainer)
        trainer.args.val, trainer.args.save = self._user_val, self._user_save

    def _create_epoch_record(self, trainer: Trainer) -> EpochRecord:
        # After a NaN recovery the trainer repeats an epoch, and may do so after the last stage.
        self._stages = self._stages or [Stage(self.epochs[-1].is_mosaic_closed, True, 0, 0, 1, True)]
        stage = self._stages[0]
        if stage.is_mosaic_closed and self.epochs and not self.epochs[-1].is_mosaic_closed:
            trainer.args.close_mosaic = trainer.epochs - trainer.epoch  # the trainer then closes it in this epoch
        return EpochRecord(is_mosaic_closed=stage.is_mosaic_closed, is_warmup=stage.is_warmup)

    def _is_budget_used(self, seconds: float, epochs: list[EpochRecord]) -> bool:
        step_count = sum(epoch.step_count - epoch.first_use_step_count for epoch in epochs)
        return seconds >= self._stages[0].budget_seconds and step_count >= self._stages[0].min_steps
