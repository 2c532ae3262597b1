"""The results of a comparison, and their derivation from a side's records."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from oblong.integrations.ultralytics.comparison.records import EpochRecord, RunRecord


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The size of the user's run, and the part of each split that was staged for the measurement."""

    epochs: int
    train_image_count: int
    val_image_count: int
    staged_train_image_count: int
    staged_val_image_count: int


@dataclass(frozen=True, kw_only=True)
class PhaseResult:
    """The training speed with mosaic, or in the last `close_mosaic` epochs.

    Attributes:
        epochs: The phase's length in the whole run.
        measured_step_count: The steps on which `images_per_second` is based.
        is_steady: False if the phase had only its first epoch, which includes warm-up.
        has_complete_epoch: Whether the measured steps include a whole pass over the staged images.
    """

    is_mosaic_closed: bool
    epochs: int
    images_per_second: float
    measured_step_count: int
    is_steady: bool
    has_complete_epoch: bool


@dataclass(frozen=True, kw_only=True)
class SideResult:
    """The figures of one trainer.

    Attributes:
        images_per_second: The steady training speed, over all phases in proportion to their lengths.
        startup_seconds: Setup, plus the time by which warm-up exceeded the steady state.
        validation_seconds, checkpoint_seconds: For one epoch, with the whole validation set.
        finish_seconds: The final evaluation and the plots.
        total_seconds: The whole training call, without imports. It is projected unless the run went to its end.
        peak_host_bytes: The largest sample of the memory of all processes together.
        peak_gpu_bytes: The most memory that torch reserved. None without a CUDA device.
        skipped_image_count: Staged images that the trainer did not accept.
        metrics: The final mAP values. Empty unless the run went to its end.
        map_curve: (seconds, mAP50-95) after each validation. Empty unless the run went to its end.
    """

    device: str
    batch_size: int
    images_per_second: float
    phases: list[PhaseResult]
    startup_seconds: float
    validation_seconds: float
    checkpoint_seconds: float
    finish_seconds: float
    total_seconds: float
    peak_host_bytes: int
    peak_gpu_bytes: int | None
    skipped_image_count: int
    metrics: dict[str, float]
    map_curve: list[tuple[float, float]]

    @property
    def final_map(self) -> float:
        """The final mAP50-95 of the task's own output. Only for a run that went to its end."""
        return _get_task_map(self.metrics)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Both sides of a comparison. Its fields are the keys of `oblong compare --json`.

    Attributes:
        is_projected: True in the quick mode, and False if both sides trained to the end.
        speedup: Stock's `total_seconds` divided by oblong's.
        notes: What was measured and what is projected, as sentences.
        output_directory: The directory with the runs, logs and plot. None in the quick mode.
    """

    model: str
    task: str
    is_projected: bool
    workload: Workload
    stock: SideResult
    oblong: SideResult
    speedup: float
    notes: list[str]
    output_directory: str | None


def summarize_run(
    record: RunRecord, workload: Workload, phase_epochs: dict[bool, int] | None, peak_host_bytes: int
) -> SideResult:
    """Split a run into one-time and per-epoch costs.

    Args:
        phase_epochs: The phases to project to, from `count_phase_epochs`. None if the run went to its end.
    """
    phases = []
    startup_seconds = record.setup_seconds
    for is_closed in dict.fromkeys(epoch.is_mosaic_closed for epoch in record.epochs):
        epochs = [epoch for epoch in record.epochs if epoch.is_mosaic_closed == is_closed]
        phase = _summarize_phase(epochs, phase_epochs[is_closed] if phase_epochs else len(epochs))
        steady_seconds = sum(epoch.image_count for epoch in epochs) / phase.images_per_second
        startup_seconds += max(sum(epoch.training_seconds for epoch in epochs) - steady_seconds, 0)
        phases.append(phase)

    validated = [epoch for epoch in record.epochs if epoch.validation_seconds is not None]
    validation_seconds, validation_warmup = _split_warmup([epoch.validation_seconds or 0 for epoch in validated])
    batch_seconds, _ = _split_warmup([epoch.validation_batch_seconds for epoch in validated])
    unstaged_validation_seconds = batch_seconds * (workload.val_image_count / workload.staged_val_image_count - 1)
    validation_seconds += unstaged_validation_seconds
    checkpoint_seconds, checkpoint_warmup = _split_warmup(
        [epoch.checkpoint_seconds for epoch in record.epochs if epoch.is_checkpoint_timed] or [0]
    )
    startup_seconds += validation_warmup + checkpoint_warmup
    finish_seconds = record.total_seconds - record.epochs[-1].end_seconds + unstaged_validation_seconds

    epoch_count = sum(phase.epochs for phase in phases)
    images_per_second = epoch_count / sum(phase.epochs / phase.images_per_second for phase in phases)
    # With `compile`, stock drops the last short batch, so an epoch can have fewer images than the dataset.
    epoch_image_count = next((e.image_count for e in record.epochs if e.is_complete), record.train_image_count)
    if workload.staged_train_image_count < workload.train_image_count:  # with tiles, each image gives several samples
        epoch_image_count = record.train_image_count * workload.train_image_count // workload.staged_train_image_count
    projected_seconds = (
        startup_seconds
        + epoch_count * (epoch_image_count / images_per_second + checkpoint_seconds)
        + (epoch_count if record.validates_each_epoch else 1) * validation_seconds
        + finish_seconds
    )
    staged_image_count = workload.staged_train_image_count + workload.staged_val_image_count
    return SideResult(
        device=record.device,
        batch_size=record.batch_size,
        images_per_second=images_per_second,
        phases=phases,
        startup_seconds=startup_seconds,
        validation_seconds=validation_seconds,
        checkpoint_seconds=checkpoint_seconds,
        finish_seconds=finish_seconds,
        total_seconds=projected_seconds if phase_epochs else record.total_seconds,
        peak_host_bytes=peak_host_bytes,
        peak_gpu_bytes=record.peak_gpu_bytes,
        skipped_image_count=max(staged_image_count - record.train_image_count - record.val_image_count, 0),
        metrics={} if phase_epochs else record.metrics,
        map_curve=[] if phase_epochs else [(epoch.end_seconds, _get_task_map(epoch.metrics)) for epoch in validated],
    )


def _get_task_map(metrics: dict[str, float]) -> float:
    """Return the mAP50-95 of the task's own output. Ultralytics lists masks and keypoints after boxes."""
    return [value for name, value in metrics.items() if name.startswith("mAP50-95")][-1]


def _summarize_phase(epochs: Sequence[EpochRecord], epoch_count: int) -> PhaseResult:
    usable = [epoch for epoch in epochs if epoch.step_count > epoch.first_use_step_count]
    steady = [epoch for epoch in usable if not epoch.is_warmup]
    measured = steady or usable or epochs
    step_count = sum(epoch.step_count for epoch in measured)
    image_count = sum(epoch.image_count for epoch in measured)
    seconds = sum(epoch.training_seconds for epoch in measured)
    if usable:
        step_count -= sum(epoch.first_use_step_count for epoch in measured)
        image_count -= sum(epoch.first_use_image_count for epoch in measured)
        seconds -= sum(epoch.first_use_seconds for epoch in measured)
    return PhaseResult(
        is_mosaic_closed=epochs[0].is_mosaic_closed,
        epochs=epoch_count,
        images_per_second=image_count / seconds,
        measured_step_count=step_count,
        is_steady=bool(steady),
        has_complete_epoch=any(epoch.is_complete for epoch in measured),
    )


def _split_warmup(durations: Sequence[float]) -> tuple[float, float]:
    """Return the steady value of a repeated duration, and the excess of its first occurrence."""
    steady_seconds = median(durations[1:] or durations)
    return steady_seconds, max(durations[0] - steady_seconds, 0)
