"""A comparison as text."""

from collections.abc import Callable, Iterator

from oblong.integrations.ultralytics.comparison.results import Comparison, SideResult, Workload
from oblong.reports.formatting import format_count

_PHASE_NAMES = frozendict({False: "before close_mosaic", True: "after close_mosaic"})


def format_duration(seconds: float) -> str:
    if seconds < 300:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_comparison(comparison: Comparison) -> str:
    """Return a table with a column for each side, followed by the ratio and the notes."""
    stock, oblong, workload = comparison.stock, comparison.oblong, comparison.workload
    rows = [("", "stock", "oblong")]

    def add_row(label: str, format_cell: Callable[[SideResult], str]) -> None:
        rows.append((label, format_cell(stock), format_cell(oblong)))

    add_row("Training images a second", lambda side: f"{side.images_per_second:,.1f}")
    if len(stock.phases) == len(oblong.phases) > 1:
        for phases in zip(stock.phases, oblong.phases, strict=True):
            stock_speed, oblong_speed = (f"{phase.images_per_second:,.1f}" for phase in phases)
            rows.append((f"  {_PHASE_NAMES[phases[0].is_mosaic_closed]}", stock_speed, oblong_speed))
    add_row("Start-up", lambda side: format_duration(side.startup_seconds))
    add_row("Validation, each", lambda side: format_duration(side.validation_seconds))
    add_row("Checkpoint, each", lambda side: format_duration(side.checkpoint_seconds))
    add_row("Final evaluation and plots", lambda side: format_duration(side.finish_seconds))
    add_row("Peak host memory", lambda side: _format_bytes(side.peak_host_bytes))
    if stock.peak_gpu_bytes or oblong.peak_gpu_bytes:
        add_row("Peak GPU memory, reserved", lambda side: _format_bytes(side.peak_gpu_bytes or 0))
    rows += [(name, f"{value:.4f}", f"{oblong.metrics[name]:.4f}") for name, value in stock.metrics.items()]
    method = "projected" if comparison.is_projected else "measured"
    add_row(f"Whole run, {method}", lambda side: format_duration(side.total_seconds))
    return "\n".join(
        [
            f"{comparison.model} ({comparison.task}) on {oblong.device}: {format_count(workload.epochs, 'epoch')} of "
            f"{format_count(workload.train_image_count, 'image')}, batch {oblong.batch_size}",
            "",
            *(f"{label:<28}{stock_cell:>12}{oblong_cell:>12}" for label, stock_cell, oblong_cell in rows),
            "",
            f"oblong takes {1 / comparison.speedup:.2f} of stock's time ({comparison.speedup:.2f}x, {method}).",
            *comparison.notes,
            *([f"Runs, logs and map.png: {comparison.output_directory}"] if comparison.output_directory else []),
        ]
    )


def describe_method(sides: dict[str, SideResult], workload: Workload, is_projected: bool) -> Iterator[str]:
    """Yield sentences on what was measured, and on each way in which the sides did different work."""
    for name, side in sides.items():
        if is_projected:
            samples = [
                f"{format_count(phase.measured_step_count, 'step')} {_PHASE_NAMES[phase.is_mosaic_closed]}"
                + ("" if phase.has_complete_epoch else " (part of an epoch)")
                for phase in side.phases
            ]
            yield f"Measured for {name}: {' and '.join(samples)}."
        elif (epoch_count := sum(phase.epochs for phase in side.phases)) < workload.epochs:
            yield f"{name} stopped early, after {format_count(epoch_count, 'epoch')}."
        if side.skipped_image_count:
            yield f"{name} skipped {format_count(side.skipped_image_count, 'image')}, so the sides had different data."
    if not all(phase.is_steady for side in sides.values() for phase in side.phases):
        yield "A phase had no epoch after its first, so its speed includes some warm-up."
    if sides["stock"].batch_size != sides["oblong"].batch_size:
        yield f"The batch sizes differ: {sides['stock'].batch_size} for stock, {sides['oblong'].batch_size} for oblong."
    if workload.staged_train_image_count < workload.train_image_count:
        yield (
            f"Training was timed on a random {workload.staged_train_image_count:,} of the images. Start-up and host "
            "memory are for that subset: they omit scanning and caching the others."
        )
    if workload.staged_val_image_count < workload.val_image_count:
        yield (
            f"Validation was timed on a random {workload.staged_val_image_count:,} of its "
            f"{workload.val_image_count:,} images, and scaled."
        )
    if is_projected:
        yield "The projection assumes no early stopping, and says nothing about accuracy. --train measures both."


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB"
