"""Reading one split of a dataset."""

import contextlib
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import takewhile

import numpy as np

from oblong.datasets.class_alignment import align_class_ids
from oblong.datasets.dataset import Dataset
from oblong.datasets.discovery import discover_splits
from oblong.datasets.formats.base import DatasetSplits, SplitReader
from oblong.datasets.index_cache import load_or_build_index
from oblong.datasets.paths import PathLike
from oblong.datasets.scanner import DatasetScanner, ProgressCallback
from oblong.errors import DatasetError
from oblong.geometry.labels import EMPTY_LABELS
from oblong.geometry.ragged import Ragged
from oblong.io import limits
from oblong.validation import validate_int


def open_dataset(
    path: PathLike,
    split: str = "train",
    *,
    images: PathLike | None = None,
    channels: int | None = None,
    base_directories: Sequence[PathLike] = (),
    extend_classes: bool = False,
    progress: ProgressCallback | None = None,
) -> Dataset:
    """Read one split of a dataset in any supported format, or a directory of images.

    Args:
        path: A data.yaml, an obj.data, an annotation file, a list of images, one image, or a directory of these.
        split: The split to read. With the default, a source without splits is read completely.
        images: The directory of the images, if they are not near the annotations.
        channels: The number of channels to decode. By default, it is taken from the data.yaml or the images.
        base_directories: Further directories that a relative `path:` in a data.yaml may start from.
        extend_classes: Adds a class for each id beyond the declared names, instead of dropping its labels.
        progress: Called with the scanned and the total image count. It is not called if the index is current.

    Raises:
        DatasetError: The dataset is unusable. Smaller defects are listed in its `problems`.
    """
    if channels is not None:
        channels = validate_int("channels", channels, 1, limits.MAX_CHANNELS)
    splits = discover_splits(path, images, base_directories)
    return read_aligned_split(splits, splits.get_reader(split), channels, progress, extend_classes)


def read_aligned_split(
    splits: DatasetSplits,
    reader: SplitReader,
    channels: int | None = None,
    progress: ProgressCallback | None = None,
    extend_classes: bool = False,
) -> Dataset:
    """Return the dataset of `reader`, one of `splits`, with the class ids of the training and validation splits."""
    dataset = read_split(reader, channels, progress, extend_classes)
    if not dataset.names or dataset.name_source == "generated":
        return dataset
    references = [splits.readers.get("train") or splits.readers.get("trainval"), splits.readers.get("val")]
    combined = None
    for reference in takewhile(lambda other: other != reader, filter(None, references)):
        with contextlib.suppress(DatasetError):  # An unusable split has no class ids to agree with.
            if combined is None and _read_declared_names(reference) == dataset.names:
                break
            other = read_split(reference, channels, progress)
            combined = other if combined is None else align_class_ids(combined, other, allow_disjoint=True)[0]
    with contextlib.suppress(DatasetError):
        return dataset if combined is None else align_class_ids(combined, dataset, allow_disjoint=True)[1]
    return dataset


def _read_declared_names(reader: SplitReader) -> list[str]:
    """Return the names that `reader` declares. They have an index of their own, since a COCO file may be large."""

    def build_dataset(scanner: DatasetScanner) -> Dataset:
        names = reader.read_declared_names(scanner) or []
        return Dataset([], np.zeros((0, 2), np.int64), names, Ragged.from_rows([], EMPTY_LABELS))

    return load_or_build_index(f"names {reader!r} {__file__}", build_dataset, None).names


def read_split(
    reader: SplitReader,
    channels: int | None = None,
    progress: ProgressCallback | None = None,
    extend_classes: bool = False,
) -> Dataset:
    """Return the dataset of `reader`, from the index if it is current. The other arguments are `open_dataset`'s."""

    def build_dataset(scanner: DatasetScanner) -> Dataset:
        builder = reader.read(scanner)
        builder.channels = channels or builder.channels
        if extend_classes and builder.names is not None:
            class_count = min(int(builder.objects.classes[builder.keep_mask].max(initial=0)) + 1, limits.MAX_CLASSES)
            builder.names = [*builder.names, *map(str, range(len(builder.names), class_count))]
        return Dataset.from_builder(builder)

    has_heic_extra = find_spec("pillow_heif") is not None
    key = f"{reader!r} {channels} {extend_classes} {has_heic_extra} {__file__}"
    return load_or_build_index(key, build_dataset, progress)
