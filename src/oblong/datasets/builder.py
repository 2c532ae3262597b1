"""The mutable table that a reader fills. It holds the only code that drops and reports objects."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.box_formats import BoxFormat
from oblong.datasets.problems import IMAGE_EXCLUDED, OBJECT_SKIPPED, Problem
from oblong.datasets.scanner import DatasetScanner
from oblong.errors import FileError
from oblong.geometry.labels import EMPTY_LABELS, Labels
from oblong.geometry.ragged import Indices
lazy from oblong.datasets.memory_images import MemoryImages

type Mask = NDArray[np.bool_]
type OriginGetter = Callable[[int], tuple[str, int | None, str]]
"""Maps an object's row to its file, its line and its description in a message."""
type Cause = str | Callable[[int], str]
"""The text that follows an object's description in a problem, or a function from the object's row to that text."""
type NameSource = Literal["declared", "free text", "generated"]

UNKNOWN_IMAGE = -1


class DatasetBuilder:
    """The images and objects of one split, before validation.

    A reader calls `start_objects`, then `drop_objects` and `report_objects` as needed, then `set_labels`.

    Attributes:
        headers: (N, 5) `ImageHeader` row of each image. The row of an excluded image is zero. By default, they are
            read from `paths`.
        names: The name of each class id. None names each class by its id.
        requires_labels: Whether a split without any usable label is an error.
        has_pixel_format: Whether the format stores pixel coordinates, in which normalized ones are an error.
        box_format: The format that the boxes had before the reader converted them to corners: `xyxy` or `xywh`.
        declared_sizes: (N, 2) height and width in the annotations, with NaN where they are missing, or None.
        get_annotation_file: Maps an image index to the file that declares its size.
        image_indices: The image of each object, in any order.
        keep_mask: The objects that were not dropped.
        invalid_image_indices: The image of each invalid object, or `UNKNOWN_IMAGE`.
        semantic_paths: The mask file of each image, or an empty string. The list is empty without masks.
    """

    def __init__(
        self,
        scanner: DatasetScanner,
        source: str | None,
        paths: list[str],
        *,
        requires_labels: bool = False,
        headers: NDArray[np.int64] | None = None,
    ) -> None:
        self.scanner, self.source, self.paths, self.requires_labels = scanner, source, paths, requires_labels
        self.headers = scanner.read_headers(paths) if headers is None else headers
        self.objects = EMPTY_LABELS
        self.has_pixel_format = True
        self.box_format: BoxFormat = "xyxy"
        self.declared_sizes: NDArray[np.float64] | None = None
        self.get_annotation_file: Callable[[int], str] = lambda index: source or ""
        self.invalid_image_indices: list[int] = []
        self.start_objects(np.zeros(0, np.int64), lambda row: ("", None, ""))
        # These become the `Dataset` fields of the same names.
        self.names: list[str] | None = None
        self.channels: int | None = None
        self.flip_index: tuple[int, ...] | None = None
        self.keypoint_dims = 3
        self.image_classes: NDArray[np.int64] | None = None
        self.semantic_paths: list[str] = []
        self.settings: dict[str, object] = {}
        self.image_ids: list[int | str] | None = None
        self.category_ids: list[int | str | None] | None = None
        self.name_source: NameSource = "declared"
        self.memory_images: MemoryImages | None = None

    @property
    def sizes(self) -> NDArray[np.int64]:
        """(N, 2) height and width of each image."""
        return self.headers[:, :2]

    @property
    def usable_images(self) -> Mask:
        """(N,) mask of the images that were not excluded."""
        return self.headers[:, 0] > 0

    def exclude_image(self, image_index: int, kind: str, error: FileError) -> None:
        """Exclude an image and its objects, and report `error` as the cause."""
        self.scanner.problems.append(Problem.from_error(error, kind, IMAGE_EXCLUDED))
        self.headers[image_index] = 0

    def drop_unparsed_object(self, image_index: int, kind: str, error: FileError) -> None:
        """Report an object that has no row because it could not be parsed."""
        self.scanner.problems.append(Problem.from_error(error, kind, OBJECT_SKIPPED))
        self.invalid_image_indices.append(image_index)

    def start_objects(self, image_indices: Indices, get_origin: OriginGetter) -> None:
        """Declare one row for each object, with its image and its origin in the annotation files."""
        self.image_indices, self.get_origin = image_indices, get_origin
        self.keep_mask = np.ones(len(image_indices), bool)

    def skip_objects(self, mask: Mask) -> None:
        """Drop the rows in `mask` without a problem."""
        self.keep_mask &= ~mask

    def report_objects(self, mask: Mask, kind: str, cause: Cause, action: str) -> None:
        """Report a problem for each row in `mask` that was not dropped."""
        for row in np.flatnonzero(mask & self.keep_mask).tolist():
            file, line, subject = self.get_origin(row)
            text = cause if isinstance(cause, str) else cause(row)
            self.scanner.report_problem(kind, file, f"{subject} {text}", action, line)

    def drop_objects(self, mask: Mask, kind: str, cause: Cause) -> None:
        """Report and drop the invalid rows in `mask`. An image that loses all of its objects is excluded later."""
        self.report_objects(mask, kind, cause, OBJECT_SKIPPED)
        self.invalid_image_indices += self.image_indices[mask & self.keep_mask].tolist()
        self.skip_objects(mask)

    def set_labels(self, objects: Labels) -> None:
        """Store `objects`, which has one entry for each declared row, and remove the dropped rows."""
        rows, get_origin = np.flatnonzero(self.keep_mask), self.get_origin
        self.objects = objects if len(rows) == len(objects) else objects[rows]
        self.start_objects(self.image_indices[rows], lambda row: get_origin(int(rows[row])))
        self.skip_objects(~self.usable_images[self.image_indices])

    def make_error(self, cause: str) -> FileError:
        """Return the error that refuses the split, with an example of its most frequent problem."""
        if problems := self.scanner.problems:
            [(frequent_kind, _)] = Counter(problem.kind for problem in problems).most_common(1)
            example = next(problem for problem in problems if problem.kind == frequent_kind)
            cause += f". For example, {FileError(example.file, example.cause, example.line)}"
        return FileError(self.source or "The dataset", cause)
