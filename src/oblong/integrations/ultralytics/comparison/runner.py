"""A whole comparison: stage the data, run each side in its own process, and collect the results."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from ultralytics.utils.files import increment_path
from ultralytics.utils.torch_utils import parse_device

from oblong.datasets import Dataset
from oblong.errors import OblongError, OptionError
from oblong.integrations.ultralytics.comparison.jobs import build_job
from oblong.integrations.ultralytics.comparison.precompilation import compile_loader_kernels
from oblong.integrations.ultralytics.comparison.process import run_monitored
from oblong.integrations.ultralytics.comparison.records import Job, RunRecord
from oblong.integrations.ultralytics.comparison.report import describe_method
from oblong.integrations.ultralytics.comparison.results import Comparison, Workload, summarize_run
from oblong.integrations.ultralytics.comparison.sampling import count_phase_epochs
from oblong.integrations.ultralytics.comparison.settings import ComparisonSettings, Settings, resolve_settings
from oblong.integrations.ultralytics.comparison.staging import stage_dataset
from oblong.integrations.ultralytics.data_selection import open_run_splits, sample_subset, select_splits
from oblong.integrations.ultralytics.data_source import resolve_data_source
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.registry import get_trainer_class
from oblong.integrations.ultralytics.runner import load_model
from oblong.integrations.ultralytics.short_runs import resolve_close_mosaic
from oblong.io.files import write_atomic
from oblong.validation import validate_float
from oblong.visualization.accuracy_figure import draw_map_curves
from oblong.visualization.figures import encode_figure

# The quick mode stages at most this much data. An epoch must be longer than the 32 batches that stock prefetches.
_MAX_TRAIN_IMAGES = 2048
_MIN_TRAIN_BATCHES = 64
_MAX_VAL_IMAGES_GPU = 1024
_MAX_VAL_IMAGES_CPU = 32
_LOG_TAIL_LINES = 20


def compare_training(
    data: str | os.PathLike[str],
    model: str = "yolo11n.yaml",
    settings: Settings = frozendict(),
    *,
    stock: Settings = frozendict(),
    oblong: Settings = frozendict(),
    train: bool = False,
    seconds: float = 30,
    output_directory: str | os.PathLike[str] | None = None,
    log: Callable[[str], None] = lambda message: None,
) -> Comparison:
    """Time stock Ultralytics and oblong, one after the other, each in its own process.

    Args:
        data: Any dataset that `open_splits` reads. Its files are never written to.
        model: An Ultralytics model: a .yaml, or .pt weights. It decides the task.
        settings: Ultralytics settings for both sides, such as `{"epochs": 50}`.
        stock: Ultralytics settings for the stock side only, such as `{"compile": True}`.
        oblong: Options of `with_options`, and Ultralytics settings, for oblong's side only. `val`, `images` and
            `holdout` select the data of both sides, and `size` sets stock's `imgsz` too.
        train: Train both sides to the end. The default times a sample of the run and projects the rest.
        seconds: The training time to sample on each side, without setup and first use of shapes. Ignored with `train`.
        output_directory: With `train`, an empty directory for both runs, their logs and `map.png`. The default is
            `runs/compare`, numbered if that exists.
        log: Called with each progress message.

    Raises:
        OblongError: An argument is invalid, the dataset is unusable, or a side failed.
    """
    budget_seconds = None if train else validate_float("seconds", seconds)
    output_path = _resolve_output_directory(output_directory, train)
    resolved = resolve_settings(settings, stock, oblong)
    args = resolved.args
    # Loading also downloads the weights, so that neither side pays for it.
    task_class = get_trainer_class(load_model(model)).task_class
    if task_class.name == "semantic":
        raise OptionError(f"A comparison supports box tasks only, but --model {model} has task='semantic'.")
    vars(args).update(task=task_class.name, data=data)
    args.data = resolve_data_source(args)
    options = TrainerOptions().merge(resolved.options)
    selected = select_splits(open_run_splits(args, options), args, options, task_class, log)
    if options.value_range:
        log("Ultralytics has no value_range, so stock trains on the high byte of 16-bit images and its mAP may be low.")
    splits = {name: split.dataset for name, split in selected.items()}
    staged = splits if train else _sample_splits(splits, resolved)
    workload = Workload(
        epochs=args.epochs,
        train_image_count=len(splits["train"]),
        val_image_count=len(splits["val"]),
        staged_train_image_count=len(staged["train"]),
        staged_val_image_count=len(staged["val"]),
    )
    close_mosaic = {
        "stock": args.close_mosaic,
        "oblong": resolve_close_mosaic(args, resolved.by_side["oblong"], options, task_class),
    }
    sides = {}
    with tempfile.TemporaryDirectory(prefix="oblong-compare-") as scratch_name:
        scratch = Path(scratch_name)
        log(f"Staging {len(staged['train']):,} training and {len(staged['val']):,} validation images.")
        config_path = stage_dataset(staged, args.task, scratch / "dataset")
        compile_loader_kernels(staged["train"], task_class(args, is_training=True), options)
        run_directory = output_path or scratch
        run_directory.mkdir(parents=True, exist_ok=True)
        for side in ("stock", "oblong"):
            phase_epochs = count_phase_epochs(args.epochs, close_mosaic[side])
            job = build_job(
                side, model, resolved, workload, phase_epochs, budget_seconds, scratch / f"{side}-record.json"
            )
            job.settings.update(data=str(config_path), save_dir=str(run_directory / side))
            log_path = run_directory / f"{side}.log"
            log(f"Training with {side}. Its log is {log_path}." if train else f"Timing {side}.")
            record, peak_host_bytes = _run_side(side, job, scratch, log_path)
            for line in log_path.read_text(errors="replace").splitlines():
                if line.startswith("oblong: ") and str(scratch) not in line:  # the canvases, and the use of graphs
                    log(line)
            sides[side] = summarize_run(record, workload, None if train else phase_epochs, peak_host_bytes)
            log(f"{side} trained on {sides[side].images_per_second:,.1f} images a second.")
    if output_path:
        curves = {name: side.map_curve for name, side in sides.items()}
        write_atomic(output_path / "map.png", encode_figure(draw_map_curves(curves)))
    return Comparison(
        model=model,
        task=args.task,
        is_projected=not train,
        workload=workload,
        stock=sides["stock"],
        oblong=sides["oblong"],
        speedup=sides["stock"].total_seconds / sides["oblong"].total_seconds,
        notes=list(describe_method(sides, workload, not train)),
        output_directory=str(output_path) if output_path else None,
    )


def _resolve_output_directory(directory: str | os.PathLike[str] | None, train: bool) -> Path | None:
    if directory is None:
        return Path(increment_path("runs/compare")).absolute() if train else None
    if not train:
        raise OptionError(f"--out {directory} needs --train, since the quick mode writes no files.")
    if Path(directory).exists() and any(Path(directory).iterdir()):
        raise OptionError(f"--out {directory} is not empty. Choose a new directory.")
    return Path(directory).absolute()


def _sample_splits(splits: dict[str, Dataset], settings: ComparisonSettings) -> dict[str, Dataset]:
    args = settings.args
    device = parse_device(args.device)
    is_cpu = device == "cpu" or (not device and not torch.cuda.is_available())
    limits = {
        "train": max(_MAX_TRAIN_IMAGES, _MIN_TRAIN_BATCHES * int(args.batch)),
        "val": _MAX_VAL_IMAGES_CPU if is_cpu else _MAX_VAL_IMAGES_GPU,
    }
    return {name: sample_subset(dataset, limits[name], args.seed) for name, dataset in splits.items()}


def _run_side(side: str, job: Job, scratch: Path, log_path: Path) -> tuple[RunRecord, int]:
    """Return the side's record and its peak host memory in bytes."""
    job_path = scratch / f"{side}-job.json"
    job_path.write_bytes(msgspec.json.encode(job, enc_hook=os.fspath))
    command = [sys.executable, "-m", f"{__package__}.worker", str(job_path)]
    environment = os.environ | {"OBLONG_CACHE_DIR": str(scratch / "cache")}  # the staged dataset's index is scratch too
    status, peak_bytes = run_monitored(command, environment, log_path)
    if status:
        cause = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
        tail = log_path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        raise OblongError("\n".join([f"The {side} side {cause}. The end of its log:", *tail]))
    return msgspec.json.decode(Path(job.result_path).read_bytes(), type=RunRecord), peak_bytes
