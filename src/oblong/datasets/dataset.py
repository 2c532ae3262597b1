"""The flat table that every format is read into."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oblong.datasets.builder import DatasetBuilder, NameSource
from oblong.datasets.checks import validate_contents
from oblong.datasets.paths import PathLike, Paths
from oblong.datasets.problems import Problem
from oblong.errors import OptionError
from oblong.geometry.labels import EMPTY_LABELS, Labels, LabelTable
from oblong.geometry.ragged import Ragged
from oblong.io import limits
from oblong.io.files import read_bytes
from oblong.io.image_decoding import ImageContent
from oblong.validation import validate_float
lazy from oblong.datasets.box_formats import BoxFormat
lazy from oblong.datasets.formats.huggingface import TableOptions, read_table
lazy from oblong.datasets.formats.memory import read_memory
lazy from oblong.datasets.memory_images import ImageGetter, MemoryImages
lazy from oblong.io.image_objects import ImageObject


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Images and their labels. `open_dataset` reads one from disk. Its arrays are read-only.

    Attributes:
        paths: The absolute path of each image. A list file may repeat one to oversample it. An image that is not a
            file has the placeholder `<memory>/i`, where i is its index in the caller's list, function or table.
        sizes: (N, 2) height and width of each upright image, in pixels.
        names: The name of each class id.
        labels: `labels[i]` holds the objects of image i, in pixels. Boxes are clipped to the image.
        problems: The defects found in the files, and the action taken for each.
        channels: The number of channels to decode.
        flip_index: The index of each keypoint after a horizontal flip, or None if it is unknown.
        keypoint_dims: 2 if the source has keypoints without visibility, otherwise 3.
        image_classes: (N,) class id of each image, such as that of its class directory, or None.
        semantic_paths: The semantic mask file of each image, or None for an image without one.
        source: The file or directory that was opened.
        settings: The data.yaml entries that only a trainer uses, such as `kpt_names`.
        image_ids: The COCO id of each image, or None for other formats.
        category_ids: The COCO category id of each class id, or None for other formats.
        name_source: Whether `names` were declared in a list, collected from free text, or generated from the ids.
        memory_images: The images if they are not files, or None.
    """

    paths: Sequence[Path]
    sizes: NDArray[np.int64]
    names: list[str]
    labels: LabelTable
    problems: list[Problem] = field(default_factory=list)
    channels: int = 3
    flip_index: tuple[int, ...] | None = None
    keypoint_dims: int = 3
    image_classes: NDArray[np.int64] | None = None
    semantic_paths: Sequence[Path | None] | None = None
    source: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    image_ids: list[int | str] | None = None
    category_ids: list[int | str | None] | None = None
    name_source: NameSource = "declared"
    memory_images: MemoryImages | None = None

    def __post_init__(self) -> None:
        labels = self.labels if isinstance(self.labels, Ragged) else Ragged.from_rows(self.labels, EMPTY_LABELS)
        columns = {
            "paths": Paths.from_paths(self.paths),
            "sizes": _make_read_only(np.asarray(self.sizes).reshape(-1, 2)),
            "labels": _make_read_only(labels),
            "image_classes": _make_read_only(self.image_classes),
            "semantic_paths": None if self.semantic_paths is None else Paths.from_paths(self.semantic_paths),
            "memory_images": self.memory_images,
        }
        for name, column in columns.items():
            if column is not None and len(column) != len(self.paths):
                raise OptionError(f"{name} must have one entry for each of {len(self)} images, not {len(column)}.")
            object.__setattr__(self, name, column)

    @classmethod
    def from_builder(cls, builder: DatasetBuilder) -> Dataset:
        """Validate what a reader put in `builder`, and return the usable images and objects."""
        labels = validate_contents(builder)
        dataset = cls(
            paths=Paths(builder.paths),
            sizes=builder.sizes,
            names=builder.names or [],
            labels=labels,
            problems=sorted(
                dict.fromkeys(builder.scanner.problems), key=lambda problem: (problem.file, problem.line or 0)
            ),
            channels=builder.channels or 3,
            flip_index=builder.flip_index,
            keypoint_dims=builder.keypoint_dims,
            image_classes=builder.image_classes,
            semantic_paths=Paths(builder.semantic_paths) if any(builder.semantic_paths) else None,
            source=Path(builder.source) if builder.source else None,
            settings=builder.settings,
            image_ids=builder.image_ids,
            category_ids=builder.category_ids,
            name_source=builder.name_source,
            memory_images=builder.memory_images,
        )
        return dataset if builder.usable_images.all() else dataset.subset(builder.usable_images)

    @staticmethod
    def from_memory(
        paths: Iterable[ImageObject] | ImageGetter,
        labels: Sequence[Labels] | None = None,
        names: Sequence[str] | None = None,
        *,
        channels: int | None = None,
        flip_index: Sequence[int] | None = None,
        image_classes: ArrayLike | None = None,
        semantic_paths: Sequence[PathLike | None] | None = None,
        sizes: ArrayLike | None = None,
    ) -> Dataset:
        """Build a dataset from images and labels, with the same checks as `open_dataset`.

        An unreadable image is excluded and listed in `problems`.

        Args:
            paths: N images, each a file path, encoded bytes, a PIL image, or an (H, W) or (H, W, C) array of uint8 or
                uint16 in RGB order. They are not copied. It may also be a function from an index to such an image,
                which must be deterministic and safe to call from several threads.
            labels: One `Labels` for each image, in pixels of the upright image.
            names: The name of each class id. By default, each name is the id as text.
            channels: The number of channels to decode. By default, it is taken from the images.
            flip_index: The index of each keypoint after a horizontal flip.
            image_classes: (N,) class id of each image.
            semantic_paths: One mask file, or None, for each image.
            sizes: (N, 2) height and width of a function's images. Without it, the function is called for each now.
        """
        return Dataset.from_builder(
            read_memory(paths, labels, names, channels, flip_index, image_classes, semantic_paths, sizes)
        )

    @staticmethod
    def from_huggingface(
        table: object,
        box_format: BoxFormat | None = None,
        *,
        normalized: bool = False,
        names: Sequence[str] | None = None,
        image_column: str | None = None,
        objects_column: str | None = None,
        class_field: str | None = None,
        channels: int | None = None,
    ) -> Dataset:
        """Build a dataset from a Hugging Face table, with the same checks as `open_dataset`. No image is decoded.

        Args:
            table: One split, as a `datasets.Dataset`. Its stored values are read, without any `with_transform`.
            box_format: "xywh" (COCO), "xyxy" (Pascal VOC) or "cxcywh". None is accepted only if the boxes fit their
                images in one format and clearly not in the others.
            normalized: Whether coordinates are fractions of the image's width and height, instead of pixels.
            names: The name of each class id. By default, they come from the `ClassLabel` or from the class strings.
            image_column: The column of images. By default, it is "image" or the only `Image` column.
            objects_column: The column with a dictionary of lists, or a list of dictionaries, for each image. By
                default, it is "objects" or the only column with a `bbox` field.
            class_field: The field of `objects_column` with the classes or, in a table without objects, the column of
                image classes. By default, it is found by its name, such as "category" or "label".
            channels: The number of channels to decode. By default, it is taken from the images.
        """
        options = TableOptions(box_format, normalized, names, image_column, objects_column, class_field, channels)
        return Dataset.from_builder(read_table(table, options))

    def load_image_content(self, index: int) -> ImageContent:
        """Return the encoded bytes of image `index`, or its pixels if it was given as an array or a PIL image."""
        if self.memory_images is not None:
            return self.memory_images.load_content(index)
        return read_bytes(self.paths[index], limits.MAX_IMAGE_BYTES)

    @property
    def has_only_image_classes(self) -> bool:
        """Whether this is a classification dataset: it has `image_classes`, but no objects or semantic masks."""
        return self.image_classes is not None and not len(self.labels.values) and self.semantic_paths is None

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        counts = f"{len(self)} images, {len(self.labels.values)} objects, {len(self.names)} classes"
        return f"<Dataset: {counts}, {len(self.problems)} problems>"

    def repeats_for_rare_classes(self, threshold: float = 0.01) -> NDArray[np.int64]:
        """Return (N,) `repeats=` for a plan: LVIS repeat factors, rounded to integers.

        An image whose rarest class occurs in a fraction f of the images is repeated max(1, sqrt(threshold / f)) times.
        """
        threshold = validate_float("threshold", threshold, 0, 1)
        images, classes = self.labels.row_indices, self.labels.values.classes
        if self.image_classes is not None:
            images, classes = np.append(images, np.arange(len(self))), np.append(classes, self.image_classes)
        classes, images = np.divmod(np.unique(classes * len(self) + images), len(self))
        repeats = np.ones(len(self))
        np.maximum.at(repeats, images, np.sqrt(threshold * len(self) / np.bincount(classes)[classes]))
        return np.rint(repeats).astype(np.int64)

    def subset(self, indices: slice | Sequence[int] | NDArray[np.integer | np.bool_]) -> Dataset:
        """Return the images selected by `indices`: a slice, an (N,) boolean mask or a list of image indices."""
        if not isinstance(indices, slice) and not len(indices := np.asarray(indices)):
            indices = slice(0)
        rows = np.arange(len(self))[indices]
        return replace(
            self,
            paths=Paths.from_paths(self.paths).select_rows(rows.tolist()),
            memory_images=None if self.memory_images is None else self.memory_images.select_rows(rows),
            sizes=self.sizes[rows],
            image_ids=self.image_ids and [self.image_ids[row] for row in rows.tolist()],
            labels=self.labels[rows],
            image_classes=None if self.image_classes is None else self.image_classes[rows],
            semantic_paths=self.semantic_paths and Paths.from_paths(self.semantic_paths).select_rows(rows.tolist()),
        )


def _make_read_only(value: Any) -> Any:
    """Return contiguous, read-only views of the arrays in `value`. The caller's arrays stay writable."""
    if isinstance(value, Ragged | Labels):
        return type(value)(*[_make_read_only(getattr(value, column.name)) for column in fields(value)])
    if value is not None:
        value = np.ascontiguousarray(value).view()
        value.flags.writeable = False
    return value
