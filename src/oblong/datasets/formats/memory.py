"""A dataset from images and labels that the caller provides."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.memory_images import ImageGetter, format_placeholder_path, scan_images
from oblong.datasets.paths import PathLike, Paths
from oblong.datasets.scanner import DatasetScanner
from oblong.datasets.symmetry import validate_flip_index
from oblong.errors import OptionError
from oblong.geometry.labels import EMPTY_LABELS, Labels
from oblong.geometry.ragged import Indices, Ragged
from oblong.geometry.sizing import validate_sizes
from oblong.io import limits
from oblong.io.image_objects import ImageObject
from oblong.validation import validate_int


def read_memory(
    images: Iterable[ImageObject] | ImageGetter,
    labels: Sequence[Labels] | None,
    names: Sequence[str] | None,
    channels: int | None,
    flip_index: Sequence[int] | None,
    image_classes: ArrayLike | None,
    semantic_paths: Sequence[PathLike | None] | None,
    sizes: ArrayLike | None,
) -> DatasetBuilder:
    """Validate the arguments of `Dataset.from_memory`, and return them in a builder."""
    columns: dict[str, Any] = {"labels": labels, "semantic_paths": semantic_paths, "sizes": sizes}
    columns["image_classes"] = None if image_classes is None else np.atleast_1d(image_classes)
    lengths = {name: len(column) for name, column in columns.items() if column is not None}
    if callable(images):
        if not lengths:
            raise OptionError("The image count of a function is unknown. Pass labels, image_classes or sizes too.")
        image_count = next(iter(lengths.values()))
    else:
        if sizes is not None:
            raise OptionError("sizes applies only to images from a function. Remove it.")
        image_count = len(images := _list_images(images))
    for name, length in lengths.items():
        if length != image_count:
            raise OptionError(f"{name} must have one entry for each of {image_count} images, not {length}.")
    labels = [EMPTY_LABELS] * image_count if labels is None else list(labels)
    if not all(isinstance(entry, Labels) for entry in labels):
        raise OptionError("labels must hold one Labels for each image, such as Labels.of(boxes, classes).")
    if len(keypoint_counts := {entry.keypoints.shape[1] for entry in labels if entry.keypoints is not None}) > 1:
        raise OptionError(f"All objects in labels must have the same keypoint count, not {sorted(keypoint_counts)}.")
    table = Ragged.from_rows(labels, EMPTY_LABELS)

    builder = create_builder(images, names, channels, image_count, None if sizes is None else validate_sizes(sizes))
    start_numbered_objects(builder, table.offsets)
    builder.set_labels(table.values)
    builder.semantic_paths = [] if semantic_paths is None else Paths.from_paths(list(semantic_paths)).strings
    if flip_index is not None:
        builder.flip_index = validate_flip_index(list(flip_index), max(keypoint_counts, default=None), "flip_index")
    if image_classes is not None:
        builder.image_classes = validate_image_classes(image_classes, builder, "image_classes")
    return builder


def create_builder(
    images: list[Any] | ImageGetter,
    names: Sequence[str] | None,
    channels: int | None,
    image_count: int,
    sizes: Indices | None = None,
) -> DatasetBuilder:
    """Return a builder with the headers of `image_count` images. The other arguments are those of `from_memory`."""
    if isinstance(names, str):
        raise OptionError(f"names must be a list with the name of each class, not {names!r}.")
    channels = None if channels is None else validate_int("channels", channels, 1, limits.MAX_CHANNELS)
    scanner = DatasetScanner()
    if isinstance(images, list) and all(isinstance(image, str | os.PathLike | None) for image in images):
        builder = DatasetBuilder(scanner, None, Paths.from_paths(images).strings)
    else:
        get_image = images.__getitem__ if isinstance(images, list) else images
        memory_images, headers, scanner.problems = scan_images(get_image, image_count, sizes)
        builder = DatasetBuilder(scanner, None, list(map(format_placeholder_path, range(image_count))), headers=headers)
        builder.memory_images = memory_images
    builder.names, builder.channels = None if names is None else [str(name) for name in names], channels
    return builder


def start_numbered_objects(builder: DatasetBuilder, offsets: Indices) -> None:
    """Declare the objects `offsets[i]` to `offsets[i + 1]` for each image i. Messages number them within the image."""
    indices = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    paths = builder.paths
    builder.start_objects(indices, lambda row: (paths[indices[row]], None, f"object {row - offsets[indices[row]]}"))


def validate_image_classes(image_classes: ArrayLike, builder: DatasetBuilder, name: str) -> Indices:
    """Return (N,) `image_classes` as int64 if each is a class id of `builder`. `name` identifies them in an error."""
    classes = np.asarray(image_classes)
    class_count = limits.MAX_CLASSES if builder.names is None else len(builder.names)
    if classes.ndim != 1 or classes.dtype.kind not in "iu" or ((classes < 0) | (classes >= class_count)).any():
        raise OptionError(f"{name} must be a list of integers from 0 to {class_count - 1}.")
    return classes.astype(np.int64)


def _list_images(images: Iterable[ImageObject]) -> list[ImageObject]:
    shape: tuple[int, ...] = getattr(images, "shape", ())
    is_single_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    if is_single_array or isinstance(images, str | bytes | bytearray) or not isinstance(images, Iterable):
        raise OptionError(
            f"paths must be a list of images or a function, not one {type(images).__name__}. To open a file or a "
            "directory, use open_dataset."
        )
    return list(images)
