"""Reading a training and a validation split that agree in classes and channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oblong.datasets import split_names
from oblong.datasets.class_alignment import align_class_ids, find_untrained_classes
from oblong.datasets.dataset import Dataset
from oblong.datasets.discovery import discover_splits
from oblong.datasets.duplicates import find_shared_images
from oblong.datasets.formats.base import SplitReader
from oblong.datasets.formats.yolo.reader import YoloReader
from oblong.datasets.holdout import HOLDOUT_VERSION, select_holdout
from oblong.datasets.opening import read_split
from oblong.datasets.paths import PathLike, Paths
from oblong.datasets.problems import Problem
from oblong.datasets.scanner import ProgressCallback
from oblong.errors import EmptySplitError, FileError, OptionError, escape_control_characters
from oblong.validation import validate_float, validate_int


@dataclass(frozen=True)
class Splits:
    """Two datasets with the same classes and channels. `note` describes the source of the validation images."""

    train: Dataset
    val: Dataset
    note: str
    is_holdout: bool = False


def open_splits(
    path: PathLike,
    *,
    val: PathLike | None = None,
    split: str = "val",
    images: PathLike | None = None,
    seed: int = 0,
    holdout: float = 0.1,
    holdout_version: int = HOLDOUT_VERSION,
    base_directories: Sequence[PathLike] = (),
    extend_classes: bool = False,
    progress: ProgressCallback | None = None,
) -> Splits:
    """Read the training split and a validation split of a dataset, with classes matched by name.

    Args:
        path: The dataset, as in `open_dataset`.
        val: Another dataset to validate on. If it has splits, `split` is taken from it.
        split: The split to validate on. It must exist, except that a missing or empty `val` is replaced by a holdout.
        images: The directory of the images, if they are not near the annotations.
        seed: Selects the images of the holdout.
        holdout: The expected fraction of the images in the holdout.
        holdout_version: 1 selects the images as oblong 0.1.0 did, which also used a repeated image only once.
        base_directories: Further directories that a relative `path:` in a data.yaml may start from.
        extend_classes: Adds a class for each id beyond the declared names, instead of dropping its labels.
        progress: Called with the scanned and the total image count of each split.
    """
    seed = validate_int("seed", seed, 0)
    holdout_version = validate_int("holdout_version", holdout_version, 1, HOLDOUT_VERSION)
    if validate_float("holdout", holdout, 0, 1) in (0, 1):
        raise OptionError(f"holdout must be greater than 0 and less than 1, not {holdout!r}.")

    def read(reader: SplitReader, channels: int | None = None) -> Dataset:
        dataset = read_split(reader, channels, progress, extend_classes)
        return _drop_repeats(dataset) if holdout_version == 1 else dataset

    splits, split_name = discover_splits(path, images, base_directories), split_names.normalize_split(split)
    train_reader = splits.get_reader("train")
    allows_holdout = val is None and split_name == "val"
    if val is not None:
        other = discover_splits(val, None, base_directories)
        is_unambiguous = other.is_single_split or len(other.splits) == 1
        val_reader = other.main if other.main and is_unambiguous else other.get_reader(split)
    elif allows_holdout and (
        splits.splits.get("val") in (None, train_reader) or train_reader is splits.readers.get("trainval")
    ):
        return _split_holdout(read(train_reader), seed, holdout, holdout_version)
    else:
        val_reader = splits.get_reader(split)
    train_set = read(train_reader)
    try:
        val_set = read(val_reader)
    except EmptySplitError:
        if not allows_holdout:
            raise
        return _split_holdout(train_set, seed, holdout, holdout_version)
    if train_set.channels != val_set.channels:
        is_declared = isinstance(train_reader, YoloReader) and train_reader.config and train_reader.config.channels
        channels = 3 if {train_set.channels, val_set.channels} == {1, 3} and not is_declared else train_set.channels
        train_set, val_set = read(train_reader, channels), read(val_reader, channels)
    train_set, val_set = align_class_ids(train_set, val_set, allow_disjoint=extend_classes)
    val_set = replace(val_set, problems=val_set.problems + find_untrained_classes(train_set, val_set))
    if len(train_set.labels.values) and not len(val_set.labels.values) and not any(val_set.semantic_paths or ()):
        cause, action = "has no objects", "Its scores will be 0; add its labels, or remove it to hold out images."
        val_set.problems.append(Problem("unlabelled images", str(val_set.source), None, cause, action))
    prefix = f"the {split_name} split of " if val is None and val_set.source == train_set.source else ""
    return _create_splits(train_set, val_set, f"Validating on {len(val_set):,} images from {prefix}{val_set.source}.")


def _drop_repeats(dataset: Dataset) -> Dataset:
    """Return `dataset` with the first occurrence of each image."""
    first_indices: dict[str, int] = {}
    for index, path in enumerate(Paths.from_paths(dataset.paths).strings):
        first_indices.setdefault(path, index)
    return dataset if len(first_indices) == len(dataset) else dataset.subset(list(first_indices.values()))


def _split_holdout(dataset: Dataset, seed: int, fraction: float, version: int) -> Splits:
    unique_set = _drop_repeats(dataset)
    if len(unique_set) < 2:
        raise FileError(dataset.source, "has one image and no validation split; set val= or --val")
    val_set = unique_set.subset(select_holdout(Paths.from_paths(unique_set.paths).strings, seed, fraction, version))
    val_paths = set(Paths.from_paths(val_set.paths).strings)
    train_set = dataset.subset([path not in val_paths for path in Paths.from_paths(dataset.paths).strings])
    counts = f"{len(val_set):,} of the {len(unique_set):,} images"
    note = f"There is no validation split, so {counts} are held out (seed {seed})."
    return _create_splits(train_set, replace(val_set, problems=[]), note, is_holdout=True)


def _create_splits(train: Dataset, val: Dataset, note: str, *, is_holdout: bool = False) -> Splits:
    if problems := find_shared_images(train, val):
        note += f" {len(problems):,} of them are training images too, so scores will be too high."
    return Splits(train, replace(val, problems=val.problems + problems), escape_control_characters(note), is_holdout)
