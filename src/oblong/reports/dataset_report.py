"""The results of `oblong check`, as JSON and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from rich.console import RenderableType
from rich.table import Table

from oblong.datasets import Dataset, Problem
from oblong.datasets.class_alignment import align_class_ids, find_untrained_classes
from oblong.datasets.duplicates import find_shared_images
from oblong.datasets.pixel_checks import find_alpha_problem
from oblong.datasets.scanner import ProgressCallback
from oblong.errors import FileError, escape_control_characters
from oblong.geometry.labels import Labels
from oblong.geometry.sizing import Size, Sizing
from oblong.io.image_decoding import read_image
from oblong.io.jpeg_integrity import validate_jpeg_data
from oblong.io.semantic_masks import read_semantic_mask
from oblong.reports.crop_advice import CropAdvice, compute_crop_advice
from oblong.reports.formatting import format_count, format_size

MIN_BOX_SIDE = 2  # In pixels at the training size. Training drops a box with a shorter side.


@dataclass(frozen=True)
class ClassCount:
    """The number of targets of one class, of images that have one, of targets below `MIN_BOX_SIDE`, and of crowds."""

    name: str
    objects: int
    images: int
    too_small: int
    crowds: int


@dataclass(frozen=True)
class SplitReport:
    """The counts and problems of one split, or the `error` that prevented opening it.

    The field names of this class and of `ClassCount` are the keys of `oblong check --json`, so never rename one.
    """

    split: str
    images: int = 0
    backgrounds: int = 0
    classes: list[ClassCount] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    error: str | None = None
    crop_advice: CropAdvice | None = None

    @classmethod
    def from_dataset(
        cls, split: str, dataset: Dataset, size: int | Size, extra_problems: Sequence[Problem] = ()
    ) -> SplitReport:
        """Count the objects of `dataset` at the training `size`. `extra_problems` follow the dataset's own."""
        all_objects, class_count = dataset.labels.values, len(dataset.names)
        is_target = ~all_objects.crowd
        objects = Labels(all_objects.boxes, all_objects.classes, all_objects.crowd)[is_target]
        image_indices = dataset.labels.row_indices[is_target]
        scales = (Sizing(size).compute_resized_sizes(dataset.sizes) / dataset.sizes)[image_indices, ::-1]
        is_too_small = ((objects.boxes[:, 2:] - objects.boxes[:, :2]) * scales < MIN_BOX_SIDE).any(axis=1)
        image_class_ids = np.unique(image_indices * class_count + objects.classes) % max(class_count, 1)
        columns = (
            objects.classes,
            image_class_ids if dataset.image_classes is None else dataset.image_classes,
            objects.classes[is_too_small],
            all_objects.classes[all_objects.crowd],
        )
        counts = [np.bincount(column, minlength=class_count).tolist() for column in columns]
        classes = [ClassCount(*row) for row in zip(dataset.names, *counts, strict=True)]
        background_count = int((dataset.labels.lengths == 0).sum()) if len(all_objects) else 0
        problems = [*dataset.problems, *extra_problems]
        advice = compute_crop_advice(dataset, size) if split == "train" else None
        return cls(split, len(dataset), background_count, classes, problems, None, advice)

    @property
    def objects(self) -> int:
        return sum(entry.objects for entry in self.classes)

    @property
    def too_small(self) -> int:
        return sum(entry.too_small for entry in self.classes)

    @property
    def crowds(self) -> int:
        return sum(entry.crowds for entry in self.classes)

    def to_json(self) -> dict[str, object]:
        totals = {"objects": self.objects, "too_small": self.too_small, "crowds": self.crowds}
        lists = {"classes": list(map(vars, self.classes)), "problems": [entry._asdict() for entry in self.problems]}
        return vars(self) | totals | lists | {"crop_advice": self.crop_advice and vars(self.crop_advice)}

    def to_text(self, size: int | Size, limit: int) -> Iterator[RenderableType]:
        """Yield the report's lines and tables, with at most `limit` problems of each kind. 0 means no limit."""
        split = escape_control_characters(self.split)
        if self.error:
            yield f"{split}: cannot be opened"
            return
        background_text = f", {self.backgrounds:,} with no object" if self.backgrounds else ""
        image_text, object_text = format_count(self.images, "image"), format_count(self.objects, "object")
        crowd_text = f", {self.crowds:,} ignored (crowd or difficult)" if self.crowds else ""
        yield f"{split}: {image_text}{background_text}, {object_text}{crowd_text}"
        if self.classes:
            table = Table("class", box=None, padding=(0, 0, 0, 2))
            table.columns[0].overflow = "fold"
            for heading in "objects", "images", "too small":
                table.add_column(heading, justify="right", no_wrap=True)
            for entry in self.classes:
                table.add_row(
                    escape_control_characters(entry.name),
                    f"{entry.objects:,}",
                    f"{entry.images:,}",
                    f"{entry.too_small:,}",
                )
            yield table
        if self.too_small:
            size_text = format_size(size)
            yield f"  Too small: {self.too_small:,} with a side under {MIN_BOX_SIDE} pixels at --size {size_text}."
        if self.crop_advice:
            yield f"  {self.crop_advice.format_text(size, is_command=True)}"
        problems_by_kind: dict[str, list[Problem]] = {}
        for problem in self.problems:
            problems_by_kind.setdefault(problem.kind, []).append(problem)
        for kind, problems in sorted(problems_by_kind.items(), key=lambda group: -len(group[1])):
            yield f"\n  {kind} ({len(problems):,})"
            yield "\n".join(f"    {problem}" for problem in problems[: limit or None])
            if 0 < limit < len(problems):
                yield f"    and {len(problems) - limit:,} more; --limit 0 shows all"


def compare_splits(train: Dataset, val: Dataset) -> list[Problem]:
    """Return the images of `val` that are also in `train`, and its classes that `train` has no example of."""
    problems = find_shared_images(train, val)
    try:
        return problems + find_untrained_classes(*align_class_ids(train, val))
    except FileError as error:
        return [*problems, Problem.from_error(error, "incompatible splits", "Training would stop here.")]


def find_decoding_problems(dataset: Dataset, progress: ProgressCallback, thread_count: int) -> list[Problem]:
    """Decode every image and semantic mask, and return the failures, which a header scan cannot find."""

    def find_problem(index: int) -> Problem | None:
        try:
            read_image(dataset.paths[index], channels=dataset.channels)
            mask_path: Path | None = dataset.semantic_paths[index] if dataset.semantic_paths else None
            if mask_path:
                read_semantic_mask(mask_path)
        except FileError as error:
            return Problem.from_error(error, "damaged pixels", "Training would stop here; replace or remove the file.")
        try:
            validate_jpeg_data(dataset.paths[index])
        except FileError as error:
            return Problem.from_error(error, "damaged pixels", "Training would use them; replace or remove the file.")
        return find_alpha_problem(dataset, index)

    problems = []
    with ThreadPoolExecutor(thread_count) as pool:
        for completed_count, problem in enumerate(
            pool.map(find_problem, range(len(dataset)), buffersize=4 * thread_count), 1
        ):
            problems += [problem] if problem else []
            progress(completed_count, len(dataset))
    return problems
