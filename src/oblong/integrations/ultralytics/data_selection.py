"""The images and labels that a run's settings select."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from ultralytics.data.utils import get_split_fraction

from oblong.datasets import Dataset, Splits, open_splits
from oblong.errors import OptionError, quote_value
from oblong.integrations.ultralytics.channels import needs_red_blue_swap, reject_three_page_tiffs, set_channel_count
from oblong.integrations.ultralytics.data_source import get_base_directories, read_yaml_entries
from oblong.integrations.ultralytics.dataset_adapter import DatasetAdapter
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.tasks import Task
from oblong.planning.resume_state import compute_digest
from oblong.reports.formatting import format_count, format_problem_summary

type Log = Callable[[str], None]


def open_run_splits(args: SimpleNamespace, options: TrainerOptions) -> Splits:
    """Return the training and validation sets of the local dataset `args.data`, before any selection."""
    return open_splits(
        args.data,
        val=options.val,
        split=args.split,
        images=options.images,
        seed=args.seed,
        holdout=options.holdout,
        holdout_version=options.rules_version,
        base_directories=get_base_directories(),
        extend_classes=args.single_cls and options.rules_version > 1,
    )


def select_splits(
    splits: Splits,
    args: SimpleNamespace,
    options: TrainerOptions,
    task_class: type[Task],
    log: Log,
    model_channels: int | None = None,
) -> dict[str, DatasetAdapter]:
    """Return the "train" and "val" splits that a run uses.

    Args:
        splits: The result of `open_run_splits`.
        args: The run's Ultralytics settings.
        options: The run's oblong options.
        task_class: Selects the labels.
        log: Called with each line of a summary of the splits and their problems.
        model_channels: The number of input channels of a resumed model.
    """
    for line in (splits.note, *format_problem_summary([*splits.train.problems, *splits.val.problems])):
        log(line)
    train = set_channel_count(splits.train, model_channels)
    if options.rules_version > 1:
        reject_three_page_tiffs(train)
    keypoint_count = 0 if train.labels.values.keypoints is None else train.labels.values.keypoints.shape[1]
    selected = {
        "train": select_subset(train, task_class(args, True, keypoint_count, options.rules_version), options),
        "val": select_subset(
            replace(splits.val, channels=train.channels), task_class(args, False, keypoint_count), options
        ),
    }
    for name, split in selected.items():
        log(f"{name}: {format_label_counts(split.dataset)}")
    return selected


def select_subset(dataset: Dataset, task: Task, options: TrainerOptions) -> DatasetAdapter:
    """Apply `fraction`, `classes` and `single_cls` to `dataset`, and keep the labels that `task` uses."""
    args = task.args
    if args.classes is not None and not args.single_cls:
        unknown_ids = set(np.ravel(args.classes).tolist()) - set(range(len(dataset.names)))
        if unknown_ids:
            raise OptionError(
                f"classes={args.classes} contains {unknown_ids}, but class ids are 0 to {len(dataset.names) - 1}."
            )
    fraction = get_split_fraction(args.fraction, "train" if task.is_training else args.split)
    image_count = fraction if isinstance(fraction, int) else max(round(len(dataset) * fraction), 1)
    # Ultralytics applies `fraction` while it converts NDJSON, and marks the result as complete.
    if image_count < len(dataset) and not read_yaml_entries(dataset).get("complete"):
        is_sampled = options.data_rules == "v2"
        dataset = sample_subset(dataset, image_count, args.seed) if is_sampled else dataset.subset(slice(image_count))
    swaps_red_blue = options.data_rules != "v1" and needs_red_blue_swap(dataset)
    return DatasetAdapter(task.select_labels(dataset), task, swaps_red_blue)


def sample_subset(dataset: Dataset, max_image_count: int, seed: int) -> Dataset:
    """Return at most `max_image_count` random images of `dataset`, in their original order."""
    return dataset.subset(np.sort(np.random.default_rng(seed).permutation(len(dataset))[:max_image_count]))


def format_label_counts(dataset: Dataset) -> str:
    """Return a sentence with the number of images in `dataset`, and of those without labels."""
    if dataset.semantic_paths is not None:
        return f"{format_count(len(dataset), 'image')} with class masks."
    background_count = np.count_nonzero(dataset.labels.lengths == 0)
    counts = format_count(len(dataset), "image"), format_count(len(dataset.labels.values), "instance")
    return f"{', '.join(counts)}, {background_count:,} without labels (background)."


def summarize_splits(splits: Splits) -> dict[str, object]:
    """Return what must not change during a run, as built-in types. The keys are a file format, so never rename one."""
    summary: dict[str, object] = {}
    for name, dataset in (("train", splits.train), ("val", splits.val)):
        summary |= {
            f"{name} image count": len(dataset),
            f"{name} file names": compute_digest(b"\0".join(os.fsencode(path.name) for path in dataset.paths)),
            f"{name} instance count": len(dataset.labels.values),
        }
    return summary


def validate_unchanged_dataset(source: str, previous: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Raise an error that names each entry of `previous` that has another value in `current`."""
    changes = [
        f"the {key} differ"
        if key.endswith("file names")
        else f"{key}: {quote_value(value)} before, {quote_value(current.get(key))} now"
        for key, value in previous.items()
        if current.get(key) != value
    ]
    if changes:
        raise OptionError(
            f"Cannot resume, because the dataset {source} has changed ({'; '.join(changes)}). Restore the dataset, or "
            "start a new run from the checkpoint without resume."
        )
