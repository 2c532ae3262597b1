"""Detection and reading of YOLO and Darknet datasets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats import dota, image_directory
from oblong.datasets.formats.base import STANDARD_SPLITS, DatasetFormat, DatasetSplits, DiscoveryContext, SplitReader
from oblong.datasets.formats.unread_annotations import exclude_unread_images, report_unread_annotations
from oblong.datasets.formats.yolo import label_lookup
from oblong.datasets.formats.yolo.annotations import add_yolo_labels
from oblong.datasets.formats.yolo.class_lists import apply_directory_class_lists
from oblong.datasets.formats.yolo.config import (
    CONFIG_SUFFIXES,
    YAML_SUFFIXES,
    YoloConfig,
    find_nearby_config,
    read_config,
)
from oblong.datasets.formats.yolo.label_lookup import LABEL_DIRECTORIES, LabelLocator
from oblong.datasets.formats.yolo.path_resolution import read_image_list, resolve_entry
from oblong.datasets.scanner import DatasetScanner
from oblong.errors import EmptySplitError, FileError

_SAMPLE_SIZE = 50
_OPTIONAL_ROBOFLOW_ENTRIES = [os.path.join(os.pardir, name, "images") for name in ("valid", "test")]


class YoloConfigFormat(DatasetFormat):
    """A dataset whose splits are declared in a data.yaml or an obj.data."""

    def list_splits(self, context: DiscoveryContext, path: str) -> DatasetSplits | None:
        file = _find_config_file(context.filesystem, path) if os.path.isdir(path) else path
        if not file or not file.lower().endswith(CONFIG_SUFFIXES):
            return None
        config = read_config(context.filesystem, file)
        entries_by_split = config.entries
        if not entries_by_split.keys() & STANDARD_SPLITS:
            directory = os.path.join(os.path.dirname(file), config.root)
            directory = os.path.normpath(directory) if os.path.isdir(directory) else os.path.dirname(file)
            if os.path.isdir(path) and not YoloFormat().find_annotations(context.filesystem, directory):
                return None  # The labels may be in another format.
            if not config.names or not (entries_by_split := _find_entries(context.filesystem, directory)):
                raise FileError(file, "declares no images; add an entry such as `train: images/train`")
        readers: dict[str, SplitReader] = {
            split: YoloReader(file, entries, split, config, context.get_image_root(split), context.base_directories)
            for split, entries in entries_by_split.items()
        }
        return DatasetSplits(file, readers.get("train"), readers)


class YoloFormat(DatasetFormat):
    """An image, a list of images or a directory of images, with or without a text file of labels for each."""

    def list_splits(self, context: DiscoveryContext, path: str) -> DatasetSplits | None:
        list_files = _find_image_lists(context.filesystem, path)
        if not list_files or not self.find_annotations(context.filesystem, path):
            return None
        readers: dict[str, SplitReader] = {
            split: YoloReader(file, [file], split, None, context.get_image_root(split))
            for split, file in list_files.items()
        }
        return DatasetSplits.from_readers(path, readers)

    def find_annotations(self, filesystem: TrackedFilesystem, directory: str) -> list[str]:
        paths = image_directory.sample_images(directory, _SAMPLE_SIZE, recursive=False)
        for name in filesystem.list_directory(directory).directories:
            if split_names.is_image_directory(name) or split_names.get_directory_split(name):
                paths += image_directory.sample_images(os.path.join(directory, name), _SAMPLE_SIZE)
        return [directory] if label_lookup.has_label_files(filesystem, paths) else []

    def detect(
        self, filesystem: TrackedFilesystem, path: str, split: str | None, image_root: str | None
    ) -> SplitReader | None:
        if not (os.path.isdir(path) or path.lower().endswith(".txt") or split_names.is_image_file(path)):
            return None
        entries = split_names.find_image_directories(filesystem, path)
        if len(entries) != 1 or any(map(split_names.is_image_file, filesystem.list_directory(path).files)):
            entries = [path]
        return YoloReader(path, entries, split, None, image_root)


def _find_image_lists(filesystem: TrackedFilesystem, directory: str) -> dict[str, str]:
    """Return the list of images of each split, if `directory` has one for training and one for another split."""

    def is_image_list(file: str) -> bool:
        lines = filesystem.sniff_file(file).decode(errors="replace").splitlines()
        return any(split_names.is_image_file(split_names.parse_path(line)) for line in lines)

    list_files = split_names.find_split_lists(filesystem, directory)
    list_files = {split: file for split, file in list_files.items() if is_image_list(file)}
    return list_files if "train" in list_files and len(list_files) > 1 else {}


def _find_entries(filesystem: TrackedFilesystem, directory: str) -> dict[str, list[str]]:
    """Return the images of each split in `directory`, for a config that declares only class names."""

    def has_images(path: str) -> bool:
        return bool(image_directory.sample_images(path, 1))

    if list_files := _find_image_lists(filesystem, directory):
        return {split: [file] for split, file in list_files.items()}
    image_directories = split_names.find_image_directories(filesystem, directory)
    for parent in directory, *image_directories:
        if paths := split_names.find_split_directories(filesystem, parent, has_images):
            return {
                split: split_names.find_image_directories(filesystem, path) or [path] for split, path in paths.items()
            }
    return {"train": image_directories or [directory]} if has_images(directory) else {}


def _find_config_file(filesystem: TrackedFilesystem, directory: str) -> str | None:
    """Return the config file with a standard name, or else the only one that declares a training split."""
    names = split_names.filter_by_suffix(filesystem.list_directory(directory).files, CONFIG_SUFFIXES)
    if standard_names := [name for name in names if split_names.get_stem(name).lower() in ("data", "dataset", "obj")]:
        return os.path.join(directory, standard_names[0])
    files = []
    for file in (os.path.join(directory, name) for name in names):
        try:
            files += [file] if "train" in read_config(filesystem, file).entries else []
        except FileError as error:
            if error.line is not None and file.endswith(YAML_SUFFIXES):  # A syntax error may hide the dataset.
                raise
    return split_names.get_single_path(directory, files) if files else None


@dataclass(frozen=True)
class YoloReader(SplitReader):
    """Reads `entries`: directories, lists of images and single images, as `config` declares them or else absolute."""

    source: str
    entries: Sequence[str]
    split: str | None = None
    config: YoloConfig | None = None
    image_root: str | None = None
    base_directories: tuple[str, ...] = ()
    dataset_root: str | None = None

    def read(self, scanner: DatasetScanner) -> DatasetBuilder:
        paths: list[str] = []
        listed_paths: dict[str, str] = {}  # The labels of a moved image are near the path at which it is listed.
        images_by_directory: dict[str, list[str]] = {}
        locations = [self._resolve_entry(scanner, entry) for entry in self.entries]
        for location in locations:
            if location and os.path.isdir(location) and not self.image_root:
                paths += images_by_directory.setdefault(location, image_directory.list_images(scanner, location))
            elif location and split_names.is_image_file(location):
                paths.append(location)
            elif location and not os.path.isdir(location):
                images, moved_paths = read_image_list(scanner, location, self.source, self.split, self.image_root)
                paths += images
                listed_paths |= moved_paths
            elif self.image_root:
                paths += (images := image_directory.list_images(scanner, self.image_root))
                listed_paths |= {path: location + path.removeprefix(self.image_root) for path in images if location}
        if not (paths := sorted(paths)):
            raise EmptySplitError(
                self.source,
                f"has no images in {', '.join(self.entries)}; "
                "the formats are JPEG, PNG, WebP, BMP, TIFF, AVIF and HEIC",
            )

        locator = LabelLocator(scanner, LABEL_DIRECTORIES, ".txt", allow_sidecar=True)
        files = locator.find_files([listed_paths.get(path, path) for path in paths] if listed_paths else paths)
        if listed_paths and None in files:
            files = [file or fallback for file, fallback in zip(files, locator.find_files(paths), strict=True)]
        if not self.config and label_lookup.are_captions(scanner, paths, files):
            files = [None] * len(paths)
        if not any(files):
            files = label_lookup.find_labels_by_content(scanner, paths, self._root, self.split)
        if all(map(os.path.isdir, filter(None, locations))):
            label_lookup.report_orphan_labels(scanner, list(dict(zip(paths, files, strict=True)).values()))
        if any(files) and None in files:
            labeled_paths = {path for path, file in zip(paths, files, strict=True) if file}
            if not self.config:  # Nothing declares that every subdirectory belongs to the dataset.
                images_by_directory = _group_by_subdirectory(images_by_directory)
            for directory, images in images_by_directory.items():
                if labeled_paths.isdisjoint(images):
                    cause = "no image in this directory has a label file"
                    scanner.report_problem("unlabelled images", directory, cause, "They are used as background.")
        return self._read_labels(scanner, paths, files)

    def read_declared_names(self, scanner: DatasetScanner) -> list[str] | None:
        if self.config:
            return self.config.names
        class_directories = scanner.list_directory(self.entries[0]).directories
        return find_nearby_config(scanner, list(self.entries)).names or class_directories

    @property
    def _root(self) -> str | None:
        """The directory that was opened, or None for a list or a single image."""
        if self.config:
            return os.path.dirname(self.config.file)
        return self.dataset_root or (self.source if os.path.isdir(self.source) else None)

    def _resolve_entry(self, scanner: DatasetScanner, entry: str) -> str | None:
        if not self.config:
            return entry
        if (path := resolve_entry(scanner, self.config, entry, self.base_directories)) or self.image_root:
            return path
        if self._is_omitted_roboflow_split(scanner, self.config, entry):
            raise EmptySplitError(self.source, f"has no images in {entry}")
        expected_path = os.path.normpath(os.path.join(os.path.dirname(self.config.file), self.config.root, entry))
        cause = f"the {self.split} images are not at {expected_path}"
        raise FileError(self.source, f"{cause}; correct that entry, or `path`, which may be relative to this file")

    def _is_omitted_roboflow_split(self, scanner: DatasetScanner, config: YoloConfig, entry: str) -> bool:
        """Roboflow declares all three splits, but writes no directory for an empty one."""
        directories = scanner.list_directory(os.path.dirname(config.file)).directories
        return (
            not config.root
            and entry in _OPTIONAL_ROBOFLOW_ENTRIES
            and all(split_names.parse_split_name(name)[0] != self.split for name in directories)
        )

    def _read_labels(self, scanner: DatasetScanner, paths: list[str], files: list[str | None]) -> DatasetBuilder:
        label_files = list(filter(None, files))
        config = self.config or YoloConfig()
        if label_files and not self.config:
            config = find_nearby_config(scanner, [os.path.dirname(label_files[0]), os.path.dirname(paths[0])])
        mask_directory = str(config.settings.get("masks_dir", "masks"))
        masks = LabelLocator(scanner, [mask_directory], ".png", allow_sidecar=False).find_files(paths)
        if self.config and not label_files and not any(masks) and self.split != "test":
            report_unread_annotations(scanner, paths, self.split, self._root)
            raise FileError(
                self.source,
                f"no label file was found for any image. The labels of {paths[0]} belong in a .txt file with its stem, "
                "in the directory that has `labels` in place of `images`, or beside the image",
            )
        # A single image that was opened without a config may have an empty label file.
        requires_labels = bool(self.config or (label_files and len(paths) > 1)) and self.split != "test"
        builder = DatasetBuilder(scanner, self.source, paths, requires_labels=requires_labels)
        exclude_unread_images(builder, files)
        builder.names, builder.channels = config.names, config.channels
        builder.name_source = "generated" if config.has_generated_names else "declared"
        builder.flip_index, builder.settings = config.flip_index, config.settings
        builder.semantic_paths = [mask or "" for mask in masks] if any(masks) else []
        if label_files and dota.is_dota(scanner, label_files):
            dota.add_dota_labels(builder, files)
        elif label_files:
            add_yolo_labels(builder, files, config.keypoint_shape)
            if not self.config:
                apply_directory_class_lists(builder, files)
        elif not self.config and not any(masks):
            image_directory.add_image_classes(builder, self.entries)
            # Class directories are labels, so other annotations beside them are only a problem.
            split = self.split if self.dataset_root else None  # Otherwise it is only a word in the directory's name.
            report_unread_annotations(scanner, paths, split, self._root, strict=builder.image_classes is None)
        return builder


def _group_by_subdirectory(images_by_root: dict[str, list[str]]) -> dict[str, list[str]]:
    """Group the images of each root directory by its direct subdirectories."""
    groups: dict[str, list[str]] = {}
    for root, paths in images_by_root.items():
        for path in paths:
            name, separator, _ = path.removeprefix(os.path.join(root, "")).partition(os.sep)
            groups.setdefault(os.path.join(root, name) if separator else root, []).append(path)
    return groups
