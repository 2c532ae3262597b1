"""One export: the images, their labels and the metadata files."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from oblong.datasets import Dataset
from oblong.datasets.scanner import ProgressCallback
from oblong.datasets.split_names import is_image_file
from oblong.errors import OptionError
from oblong.exporting import coco, images, placements, yolo
from oblong.exporting.output_paths import make_unique_names, validate_output_paths
from oblong.geometry.labels import Labels
from oblong.geometry.placement import Placement
from oblong.io.export_marker import mark_incomplete
from oblong.io.files import write_atomic
from oblong.system import get_default_worker_count

type _ItemResult = tuple[Placement, list[coco.Entry]]


@dataclass(frozen=True)
class _ExportItem:
    """One source image and its output files, as paths relative to the output directory."""

    split: str
    index: int
    image: PurePosixPath
    label: PurePosixPath | None
    mask: PurePosixPath | None


@dataclass(frozen=True)
class Exporter:
    """Writes `splits`, which have the same class names, to `output_directory`.

    Attributes:
        label_format: The format of the labels. A source without labels gives only images, in their original
            directories.
        task: The YOLO row format. None selects the most detailed label type that the source has.
        suffix: The suffix of the image format. None keeps each file's format, and gives PNG for other images.
    """

    splits: Mapping[str, Dataset]
    output_directory: Path
    label_format: Literal["yolo", "coco"]
    task: str | None
    suffix: str | None
    letterbox_config: images.LetterboxConfig

    def write(self, overwrite: bool, progress: ProgressCallback) -> int:
        """Write all files and return the image count. The metadata files are written last."""
        items, metadata_paths = self._items, [self.output_directory / name for name in self._metadata_encoders]
        targets = [
            self.output_directory / path for item in items for path in (item.image, item.label, item.mask) if path
        ]
        validate_output_paths(self.output_directory, [*targets, *metadata_paths], self._iter_source_paths(), overwrite)
        self._validate_previous_export(metadata_paths)
        image_directories = {item.image.parent for item in items}
        directories = image_directories | {*directory.parents for directory in image_directories}
        results, worker_count = [], get_default_worker_count()
        with mark_incomplete([self.output_directory / directory for directory in directories]):
            for metadata_path in metadata_paths:
                metadata_path.unlink(missing_ok=True)
            with ThreadPoolExecutor(worker_count) as pool:
                for result in pool.map(self._write_item, items, buffersize=2 * worker_count):
                    results.append(result)
                    progress(len(results), len(items))
            for name, encode in self._metadata_encoders.items():
                write_atomic(self.output_directory / name, encode(results))
        return len(items)

    def iter_notes(self) -> Iterator[str]:
        """Yield a message for each difference between the export and its source, other than the letterbox."""
        if renamed := [item for item in self._items if item.image.stem != self._get_source_path(item).stem]:
            example = f"{self._get_source_path(renamed[0])} is {renamed[0].image}"
            yield f"Images with a repeated or non-UTF-8 name were renamed ({len(renamed):,}): for example, {example}."
        if not self._has_labels:
            return
        if self.label_format == "yolo":
            for label_type in dict.fromkeys(
                label_type
                for dataset in self.splits.values()
                for label_type in yolo.iter_unsupported_labels(dataset, self._task)
            ):
                yield f"{label_type} were omitted from the YOLO {self._task} rows. --labels coco keeps them."
            if missing := {"train", "val"} - self.splits.keys():
                first = next(iter(self.splits))
                yield f"There is no {' or '.join(sorted(missing))} split, so data.yaml repeats {first}."
            if self._task != "detect" and (count := sum(map(yolo.count_outside_points, self.splits.values()))):
                yield f"Points outside their image ({count:,}) may have moved to the canvas's edge."
        elif any(dataset.semantic_paths for dataset in self.splits.values()):
            yield "A COCO file cannot refer to semantic masks. They are in masks/, with the stems of their images."
        written = {self.output_directory / item.image for item in self._items}
        present = {
            *filter(lambda path: is_image_file(path.name), directory.iterdir())
            for directory in {p.parent for p in written}
        }
        if unrelated := present - written:
            yield f"The export's directories also contain other images ({len(unrelated):,}), such as {min(unrelated)}."

    def _validate_previous_export(self, metadata_paths: list[Path]) -> None:
        """Refuse to leave files of a previous export, which would lose their placements or mislabel the new images."""
        if not (self.output_directory / placements.PLACEMENTS_FILE_NAME).exists():
            return
        previous_paths = {self.output_directory / name for name in placements.read_placements(self.output_directory)}
        previous_paths |= {
            *self.output_directory.glob("data.yaml"),
            *self.output_directory.glob("annotations/instances_*.json"),
        }
        if leftovers := previous_paths - {
            *metadata_paths,
            *(self.output_directory / item.image for item in self._items),
        }:
            raise OptionError(
                f"{self.output_directory} contains another export, whose {min(leftovers)} would remain. "
                "Delete the directory, or choose another --out."
            )

    @cached_property
    def _has_labels(self) -> bool:
        return any(len(dataset.labels.values) or dataset.semantic_paths for dataset in self.splits.values())

    @cached_property
    def _task(self) -> str:
        objects = Labels.concatenate([dataset.labels.values[:1] for dataset in self.splits.values()])
        task = self.task or yolo.infer_task(objects)
        if task == "pose" and objects.keypoints is None:
            raise OptionError("--task pose needs keypoints, and the source has none. Omit --task.")
        return task

    @cached_property
    def _split_directories(self) -> dict[str, str]:
        """The directory name of each split. Splits with the same images share one."""
        splits = self.splits.items()
        return {
            name: next(
                first
                for first, other in splits
                if (other.paths, other.memory_images) == (dataset.paths, dataset.memory_images)
            )
            for name, dataset in splits
        }

    @cached_property
    def _items(self) -> list[_ExportItem]:
        items = []
        for split in dict.fromkeys(self._split_directories.values()):
            dataset = self.splits[split]
            suffix = self.suffix or (None if dataset.memory_images is None else ".png")
            if not self._has_labels:
                root = Path(os.path.commonpath({path.parent for path in dataset.paths}))
                root = root.parent if dataset.image_classes is not None and not np.ptp(dataset.image_classes) else root
                directory = PurePosixPath(split if len(self.splits) > 1 else "")
                names = enumerate(make_unique_names(dataset.paths, root, suffix))
                items += [_ExportItem(split, index, directory / name, None, None) for index, name in names]
                continue
            for index, name in enumerate(make_unique_names(dataset.paths, None, suffix)):
                label = (
                    PurePosixPath("labels", split, name.with_suffix(".txt")) if self.label_format == "yolo" else None
                )
                has_mask = dataset.semantic_paths and dataset.semantic_paths[index]
                mask = PurePosixPath("masks", split, name.with_suffix(".png")) if has_mask else None
                image = PurePosixPath("images", split, name)
                items.append(_ExportItem(split, index, image, label if len(dataset.labels.values) else None, mask))
        return items

    @cached_property
    def _metadata_encoders(self) -> dict[str, Callable[[list[_ItemResult]], bytes]]:
        """For each metadata file, the function that encodes it from the results of all images."""
        encoders: dict[str, Callable[[list[_ItemResult]], bytes]] = {
            placements.PLACEMENTS_FILE_NAME: self._encode_placements
        }
        if self._has_labels and self.label_format == "coco":
            encoders |= {
                f"annotations/instances_{split}.json": partial(self._encode_coco, split)
                for split in dict.fromkeys(self._split_directories.values())
            }
        elif self._has_labels:
            directories = {name: f"images/{directory}" for name, directory in self._split_directories.items()}
            encoders["data.yaml"] = lambda _: yolo.encode_data_yaml(
                next(iter(self.splits.values())), directories, self._task
            )
        return encoders

    def _get_source_path(self, item: _ExportItem) -> Path:
        return self.splits[item.split].paths[item.index]

    def _iter_source_paths(self) -> Iterator[Path]:
        for dataset in self.splits.values():
            yield from dataset.paths
            yield from filter(None, dataset.semantic_paths or ())
            if dataset.source and self._has_labels:
                yield dataset.source / "any" if dataset.source.is_dir() else dataset.source

    def _write_item(self, item: _ExportItem) -> _ItemResult:
        dataset = self.splits[item.split]
        content, placement = images.encode_letterboxed_image(
            dataset.load_image_content(item.index),
            self._get_source_path(item),
            item.image.suffix,
            self.letterbox_config,
        )
        labels = dataset.labels[item.index]
        # The labels are written first, because an image without them would be read as background.
        if item.label:
            write_atomic(
                self.output_directory / item.label,
                yolo.encode_label_file(labels, placement, self._task, dataset.keypoint_dims),
            )
        if item.mask and dataset.semantic_paths and (mask := dataset.semantic_paths[item.index]):
            write_atomic(self.output_directory / item.mask, images.encode_semantic_mask(mask, placement))
        write_atomic(self.output_directory / item.image, content)
        return placement, coco.build_annotations(labels, placement) if self.label_format == "coco" else []

    def _encode_placements(self, results: list[_ItemResult]) -> bytes:
        pairs = zip(self._items, results, strict=True)
        return placements.encode_placements_file(
            (str(item.image), self._get_source_path(item), result[0]) for item, result in pairs
        )

    def _encode_coco(self, split: str, results: list[_ItemResult]) -> bytes:
        rows = [
            (item.image.name, *result) for item, result in zip(self._items, results, strict=True) if item.split == split
        ]
        return coco.encode_coco_file(self.splits[split], *zip(*rows, strict=True))
