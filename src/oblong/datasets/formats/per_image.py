"""The shared reader for formats that have one annotation file for each image."""

import os
import re
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.base import SplitReader
from oblong.datasets.formats.class_names import NAME_FILES
from oblong.datasets.formats.named_objects import NamedObject, add_named_objects
from oblong.datasets.formats.unread_annotations import exclude_unread_images, has_sidecar_labels
from oblong.datasets.image_lookup import ImageLocator, make_missing_images_error
from oblong.datasets.problems import IMAGE_EXCLUDED, Problem
from oblong.datasets.scanner import DatasetScanner, map_chunks
from oblong.errors import EmptySplitError, FileError, quote_value
from oblong.io import image_headers, limits

_ANNOTATION_DIRECTORIES = ("annotations", "annotation", "xml", "xmls", "labels")
_PATH_PAIR = re.compile(rf"(?i)(.+?(?:{'|'.join(map(re.escape, image_headers.SUFFIXES))}))\s+(\S.*)")


@dataclass
class ImageAnnotation:
    """The content of one annotation file.

    Attributes:
        image_name: The image path that the file declares.
        size: The declared height and width in pixels, or NaN.
        object_errors: One error for each object that could not be parsed.
        file_error: The error that makes the whole file unreadable.
    """

    file: str | None = None
    image_name: str = ""
    size: tuple[float, float] = (np.nan, np.nan)
    objects: list[NamedObject] = field(default_factory=list)
    object_errors: list[FileError] = field(default_factory=list)
    file_error: FileError | None = None


@dataclass(frozen=True)
class PerImageReader(SplitReader):
    """Reads the images that `list_file` names, or else those of all annotation files under `directory`."""

    suffix: ClassVar[str]

    source: str
    directory: str
    list_file: str | None
    split: str | None
    image_root: str | None

    @abstractmethod
    def parse_file(self, file_bytes: bytes, file: str) -> ImageAnnotation:
        """Parse one annotation file. Raise `FileError` if it is unreadable."""

    @abstractmethod
    def add_classes(self, builder: DatasetBuilder, annotations: list[ImageAnnotation]) -> None:
        """Set the declared class names, if there are any, before the objects of `annotations` are added."""

    def read(self, scanner: DatasetScanner) -> DatasetBuilder:
        stems, files = self._list_files(scanner)
        annotations = [
            *chunk for chunk in map_chunks(lambda chunk: [self.read_file(scanner, file) for file in chunk], files)
        ]
        paths = self._locate_images(scanner, stems, annotations)
        rows = [(path, ImageAnnotation()) for path in self._find_background_images(scanner, paths)]
        for stem, annotation, path in zip(stems, annotations, paths, strict=True):
            if path is None:
                cause = f"there is no image named {quote_value(stem)}"
                scanner.report_problem("missing image", annotation.file or self.list_file, cause, IMAGE_EXCLUDED)
            elif annotation.file_error:
                scanner.problems.append(
                    Problem.from_error(annotation.file_error, "unreadable label file", IMAGE_EXCLUDED)
                )
            else:
                rows.append((path, annotation))
                if annotation.file is None and self.split != "test" and any(files):
                    cause = f"there is no {self.suffix} file for {quote_value(stem)}"
                    scanner.report_problem("unlabelled images", self.list_file, cause, "It is used as background.")
        if not self.list_file:
            self._report_unread_directories(scanner, paths)
        rows.sort(key=lambda row: row[0])
        builder = DatasetBuilder(scanner, self.source, [path for path, _ in rows], requires_labels=self.split != "test")
        annotations = [annotation for _, annotation in rows]
        exclude_unread_images(builder, [annotation.file for annotation in annotations])
        self.add_classes(builder, annotations)
        add_annotations(builder, annotations)
        return builder

    def read_file(self, scanner: DatasetScanner, file: str | None) -> ImageAnnotation:
        try:
            return (
                self.parse_file(scanner.read_bytes(file, limits.MAX_LABEL_BYTES), file) if file else ImageAnnotation()
            )
        except FileError as error:
            return ImageAnnotation(file, file_error=error)

    def find_names_file(self, filesystem: TrackedFilesystem, preferred_names: tuple[str, ...] = ()) -> str | None:
        """Return the class list in the annotation directory or in its parent, or None."""
        directories = self.directory, os.path.dirname(self.directory)
        paths = (
            filesystem.find_path(directory, name)
            for directory in directories
            for name in (*preferred_names, *NAME_FILES)
        )
        return next(filter(None, paths), None)

    def _select_column(self, line: str) -> str:
        """Return the path that identifies the annotation. PaddleDetection's lines have an image and an XML path."""
        if not (match := _PATH_PAIR.fullmatch(line.strip())):
            return line
        return match[2] if match[2].lower().endswith(self.suffix) else match[1]

    def _list_files(self, scanner: DatasetScanner) -> tuple[list[str], list[str | None]]:
        """Return each image's relative path without its suffix, and its annotation file."""
        if not self.list_file:
            files = [
                os.path.join(directory, name)
                for directory, names in scanner.walk(self.directory)
                for name in split_names.filter_by_suffix(names, self.suffix)
            ]
            return [file[len(os.path.join(self.directory, "")) : -len(self.suffix)] for file in files], list(files)
        locator, stems = ImageLocator(scanner), []
        for line in scanner.read_path_list(self.list_file):
            if (name := split_names.parse_path(self._select_column(line))) and name[0] != "#":
                if split_names.is_image_file(name) or name.lower().endswith(self.suffix):
                    name = split_names.get_stem(name)
                # A line may have the full image path, or the 1 or -1 of a per-class list.
                candidates = [name, *split_names.list_path_suffixes(name), name.removesuffix("1").rstrip("- \t")]
                stems.append(
                    next((stem for stem in candidates if locator.find_file(self.directory, stem + self.suffix)), name)
                )
        if not stems:
            raise EmptySplitError(self.list_file, "lists no images")
        return stems, [locator.find_file(self.directory, stem + self.suffix) for stem in stems]

    def _locate_images(
        self, scanner: DatasetScanner, stems: list[str], annotations: list[ImageAnnotation]
    ) -> list[str | None]:
        """Find each image by its annotation file's name, or else by the declared name, which a rename makes stale."""
        locator = ImageLocator(scanner, by_stem=True)
        paths = locator.locate_images(stems, self.directory, self.split, self.image_root)
        declared_stems = [
            split_names.get_stem(os.path.basename(split_names.parse_path(entry.image_name))) for entry in annotations
        ]
        if first_path := next(filter(None, paths), None):
            fallback_paths = [
                None if path else locator.find_file(os.path.dirname(first_path), stem)
                for path, stem in zip(paths, declared_stems, strict=True)
            ]
        else:
            fallback_paths = locator.locate_images(declared_stems, self.directory, self.split, self.image_root)
        used_paths = set(paths)
        for index, path in enumerate(fallback_paths):
            if path and path not in used_paths:
                paths[index] = path
                used_paths.add(path)
        if not any(paths):
            raise make_missing_images_error(self.list_file or self.directory, stems[0], self.image_root)
        return paths

    def _report_unread_directories(self, scanner: DatasetScanner, paths: list[str | None]) -> None:
        """Report each subdirectory that has none of `paths`, but has images with labels in another format."""
        read_directories = {path.rpartition(os.sep)[0] for path in paths if path}
        for directory, names in scanner.walk(self.directory):
            if directory not in read_directories and has_sidecar_labels(scanner, directory, names):
                cause = f"has images with labels in another format than {self.suffix}; convert them"
                scanner.report_problem("mixed label formats", directory, cause, "The images were excluded.")

    def _is_own_directory(self, image_directory: str) -> bool:
        """Return whether `image_directory` has only images of this split."""
        image_split = split_names.infer_split(image_directory)
        is_sibling = os.path.dirname(image_directory) == os.path.dirname(self.directory)
        return image_split == self.split or (is_sibling and image_split == split_names.infer_split(self.directory))

    def _find_background_images(self, scanner: DatasetScanner, paths: list[str | None]) -> list[str]:
        """Return the images without a file in this split's own directories. labelImg writes none for an empty image."""
        labeled_stems = {split_names.get_stem(path) for path in paths if path}
        backgrounds = sorted(
            path
            for directory in {os.path.dirname(path) for path in paths if path}
            if not self.list_file and self._is_own_directory(directory)
            for name in filter(split_names.is_image_file, scanner.list_directory(directory).files)
            if split_names.get_stem(path := os.path.join(directory, name)) not in labeled_stems
        )
        if len(backgrounds) <= len(labeled_stems):
            return backgrounds
        cause = (
            f"{len(backgrounds):,} images, such as {backgrounds[0]}, have no {self.suffix} file, "
            f"and only {len(labeled_stems):,} have one"
        )
        scanner.report_problem("unlabelled images", self.directory, cause, "They were excluded.")
        return []


def find_annotation_directory(
    filesystem: TrackedFilesystem, directory: str, suffix: str, signature: re.Pattern[bytes]
) -> list[str]:
    """Return `directory` or its standard subdirectory, if it has files with `suffix` that match `signature`."""

    def has_annotations(path: str) -> bool:
        names = split_names.filter_by_suffix(filesystem.list_directory(path).files, suffix)[:5]
        return any(signature.search(filesystem.sniff_file(os.path.join(path, name))) for name in names)

    names = filesystem.list_directory(directory).directories
    for candidate in (os.path.join(directory, name) for name in names if name.lower() in _ANNOTATION_DIRECTORIES):
        subdirectories = [
            os.path.join(candidate, name) for name in filesystem.list_directory(candidate).directories[:3]
        ]
        if any(map(has_annotations, [candidate, *subdirectories])):
            return [candidate]
    # Several subdirectories, such as one for each class, may each have images with their annotation files.
    groups = (os.path.join(directory, name) for name in names[:3] if not split_names.is_layout_directory(name))
    group_count = sum(
        has_annotations(path) and any(map(split_names.is_image_file, filesystem.list_directory(path).files))
        for path in groups
    )
    return [directory] if group_count > 1 or has_annotations(directory) else []


def add_annotations(builder: DatasetBuilder, annotations: list[ImageAnnotation]) -> None:
    """Fill `builder` from the annotation of each of its images."""
    for index, annotation in enumerate(annotations):
        for error in annotation.object_errors:
            builder.drop_unparsed_object(index, "unreadable object", error)
    add_named_objects(builder, [entry.file for entry in annotations], [entry.objects for entry in annotations])
    builder.declared_sizes = np.array([entry.size for entry in annotations]).reshape(-1, 2)
    builder.get_annotation_file = lambda index: str(annotations[index].file)
