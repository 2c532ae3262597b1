"""Detection of a dataset's format and splits from the path that the user gave."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from oblong.datasets import split_names
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.base import DatasetFormat, DatasetSplits, DiscoveryContext, SplitReader
from oblong.datasets.formats.image_directory import sample_images
from oblong.datasets.formats.registry import FORMATS
from oblong.datasets.formats.yolo.reader import YoloFormat, YoloReader
from oblong.datasets.paths import PathLike
from oblong.errors import FileError, OptionError
from oblong.io import limits
from oblong.io.export_marker import validate_export_complete

_SUPPORTED_INPUTS = "a data.yaml, an obj.data, a COCO JSON, a CSV of boxes, a list of images, an image or a directory"
_MAX_SUBDIRECTORIES = 50
_MAX_EXAMPLE_IMAGES = 20


def discover_splits(
    path: PathLike, images: PathLike | None = None, base_directories: Sequence[PathLike] = ()
) -> DatasetSplits:
    """Return the readers of the dataset at `path`, without reading it. The arguments are `open_dataset`'s."""
    source = os.path.abspath(os.path.expanduser(path))
    image_root = None if images is None else os.path.abspath(os.path.expanduser(images))
    if not os.fspath(path) or not os.path.exists(source):
        raise FileError(source if os.fspath(path) else "''", f"does not exist; give the path of {_SUPPORTED_INPUTS}")
    if image_root and not os.path.isdir(image_root):
        raise FileError(image_root, "is not a directory; set images= or --images to the directory of the images")
    if isinstance(base_directories, str | os.PathLike):
        raise OptionError(f"base_directories must be a list of directories, not {base_directories!r}.")
    bases = tuple(os.path.abspath(os.path.expanduser(directory)) for directory in base_directories)
    return FormatDetector(DiscoveryContext(TrackedFilesystem(), image_root, bases)).discover(source)


class FormatDetector:
    """Asks each registered format, and applies the directory conventions that all formats share."""

    def __init__(self, context: DiscoveryContext) -> None:
        self.context, self.filesystem = context, context.filesystem
        self._annotations: dict[str, tuple[DatasetFormat | None, list[str]]] = {}

    def discover(self, path: str) -> DatasetSplits:
        validate_export_complete(Path(path))
        for dataset_format in FORMATS:
            if splits := dataset_format.list_splits(self.context, path):
                return splits
        if os.path.isdir(path) and (splits := self._infer_splits(path)):
            return splits
        main = self._create_reader(path, split_names.infer_split(path), self.context.image_root)
        siblings = {} if split_names.is_image_file(path) else split_names.find_sibling_splits(self.filesystem, path)
        readers = {
            split: main if sibling == path else self._create_reader(sibling, split, self.context.get_image_root(split))
            for split, sibling in siblings.items()
        }
        return DatasetSplits(path, main, readers, is_single_split=True)

    def _find_annotations(self, directory: str) -> tuple[DatasetFormat | None, list[str]]:
        """Return the first format that finds annotations for `directory`, and their paths."""
        if directory not in self._annotations:
            results = (
                (entry, paths) for entry in FORMATS if (paths := entry.find_annotations(self.filesystem, directory))
            )
            self._annotations[directory] = next(results, (None, []))
        return self._annotations[directory]

    def _has_annotations(self, directory: str) -> bool:
        return self._find_annotations(directory)[0] is not None

    def _is_split(self, directory: str) -> bool:
        return bool(sample_images(directory, 1)) or self._has_annotations(directory)

    def _find_split_directories(self, directory: str) -> dict[str, str]:
        """Return the split directories in `directory`, in its annotation directory or in its image directory."""
        annotation_directories = filter(os.path.isdir, self._find_annotations(directory)[1])
        for parent in [
            *annotation_directories,
            directory,
            *split_names.find_image_directories(self.filesystem, directory),
        ]:
            if paths := split_names.find_split_directories(self.filesystem, parent, self._is_split):
                return paths
        return {}

    def _is_labeled_candidate(self, directory: str) -> bool:
        """Return whether a subdirectory is labeled. One with `train` and `train2`, like Ultralytics' runs, is not."""
        try:
            return not _has_only_images(directory) and (self._is_labeled(directory) or self._declares_splits(directory))
        except FileError:
            return False

    def _declares_splits(self, directory: str) -> bool:
        """Return whether `directory` has images and a file that declares their splits, such as an obj.data."""
        return any(entry.list_splits(self.context, directory) for entry in FORMATS) and bool(
            sample_images(directory, 1)
        )

    def _is_labeled(self, directory: str) -> bool:
        return self._has_annotations(directory) or any(
            map(self._has_annotations, self._find_split_directories(directory).values())
        )

    def _list_labeled_subdirectories(self, directory: str) -> list[str]:
        names = self.filesystem.list_directory(directory).directories[:_MAX_SUBDIRECTORIES]
        return list(filter(self._is_labeled_candidate, (os.path.join(directory, name) for name in names)))

    def _find_labeled_splits(self, directory: str) -> dict[str, str]:
        """Return the labeled subdirectories by split, if their names mention different ones, as `train_xml` does."""
        paths = self._list_labeled_subdirectories(directory)
        by_split = {split: path for path in paths if (split := split_names.parse_split_name(os.path.basename(path))[0])}
        return by_split if len(by_split) == len(paths) > 1 else {}

    def _find_labeled_subdirectory(self, directory: str) -> str | None:
        """Return the subdirectory that has the annotations of `directory`, whatever its name, or None."""
        candidates = self._list_labeled_subdirectories(directory)
        # The YOLO reader finds labels at any depth, so several YOLO subdirectories are read together.
        is_yolo = all(isinstance(self._find_annotations(path)[0], YoloFormat) for path in candidates)
        if is_yolo and (len(candidates) != 1 or sample_images(candidates[0], 1, recursive=False)):
            return None
        subdirectory = split_names.get_single_path(directory, candidates)
        # A subdirectory with images of its own is a separate dataset if `directory` has more than a few examples.
        image_directories = set(split_names.find_image_directories(self.filesystem, directory)) - {subdirectory}
        own_images = [
            *sample_images(path, _MAX_EXAMPLE_IMAGES + 1, recursive=path != directory)
            for path in (directory, *image_directories)
        ]
        return None if len(own_images) > _MAX_EXAMPLE_IMAGES and sample_images(subdirectory, 1) else subdirectory

    def _infer_splits(self, directory: str) -> DatasetSplits | None:
        """Return the splits that appear in the names of the annotation files or subdirectories of `directory`."""
        _, annotations = self._find_annotations(directory)
        if annotations and not os.path.isdir(annotations[0]):
            return self._group_files_by_split(directory, annotations)
        paths = self._find_split_directories(directory)
        has_images = bool(sample_images(directory, 1, recursive=False))
        if has_images and not paths.keys() >= {"train", "val"} and (annotations or not self._is_labeled(directory)):
            paths = {}
        has_nested_labels = any(
            map(self._find_labeled_subdirectory, filterfalse(self._has_annotations, paths.values()))
        )
        if not self._is_labeled(directory) and not has_nested_labels:
            if labeled_paths := self._find_labeled_splits(directory):
                paths = labeled_paths
            elif subdirectory := self._find_labeled_subdirectory(directory):
                return self.discover(subdirectory)
        if paths:
            return self._create_splits(directory, paths, self._has_unnamed_split(directory, paths))
        # An archive often unpacks into a single subdirectory, such as VOCdevkit/VOC2012.
        names = self.filesystem.list_directory(directory).directories
        if len(names) == 1 and not split_names.is_layout_directory(names[0]) and not annotations and not has_images:
            subdirectory = os.path.join(directory, names[0])
            if not os.path.islink(subdirectory) and subdirectory.count(os.sep) < limits.MAX_NESTING_DEPTH:
                return self.discover(subdirectory)
        return None

    def _group_files_by_split(self, directory: str, files: list[str]) -> DatasetSplits:
        groups: dict[str | None, list[str]] = {}
        for file in files:
            groups.setdefault(split_names.parse_split_name(os.path.basename(file))[0], []).append(file)
        paths = {
            split: split_names.get_single_path(directory, group)
            for split, group in groups.items()
            if split and (len(group) == 1 or split in ("train", "val"))
        }
        # CVAT calls a subset without a name `default`.
        default_files = [file for file in groups.get(None, []) if split_names.get_stem(file).endswith("_default")]
        if paths and len(default_files) == 1:
            paths.setdefault("train", default_files[0])
        if len(files) > 1 and paths:
            return self._create_splits(directory, paths, None in groups)
        return self.discover(split_names.get_single_path(directory, files))

    def _has_unnamed_split(self, directory: str, paths: dict[str, str]) -> bool:
        """Return whether `paths` has one split, and `directory` also has a labeled subdirectory of another name."""
        return len(paths) == 1 and any(
            not split_names.is_layout_directory(os.path.basename(path)) and sample_images(path, 1)
            for path in self._list_labeled_subdirectories(directory)
        )

    def _create_splits(self, source: str, paths: dict[str, str], has_unnamed_split: bool) -> DatasetSplits:
        readers = {
            split: self._create_reader(path, split, self.context.get_image_root(split)) for split, path in paths.items()
        }
        for split, reader in readers.items():
            if isinstance(reader, YoloReader):  # It searches for labels that the other formats did not find.
                readers[split] = replace(reader, dataset_root=source)
        if has_unnamed_split and not readers.keys() & {"train", "trainval"}:
            return DatasetSplits(source, None, readers)  # The training data may be the split without a name.
        return DatasetSplits.from_readers(source, readers)

    def _create_reader(self, path: str, split: str | None, image_root: str | None) -> SplitReader:
        """Return a reader for everything in `path`, as one split."""
        formats = FORMATS
        if os.path.isdir(path):
            if not self._has_annotations(path):
                path = self._find_labeled_subdirectory(path) or path
            annotation_format, annotations = self._find_annotations(path)
            formats = (annotation_format,) if annotation_format else FORMATS
            if annotations and not os.path.isdir(annotations[0]):
                path = split_names.get_single_path(path, annotations)
        for dataset_format in formats:
            if reader := dataset_format.detect(self.filesystem, path, split, image_root):
                return reader
        raise FileError(path, f"is not a supported file type; give {_SUPPORTED_INPUTS}")


def _has_only_images(directory: str) -> bool:
    """Return whether `directory` has nothing but images, which is faster to check than to search it."""
    try:
        return all(map(split_names.is_image_file, os.listdir(directory)))
    except OSError:
        return True  # Reading the dataset reports an unreadable directory.
