"""Lookup of the label file or mask that belongs to each image."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from oblong.datasets import split_names
from oblong.datasets.filesystem import TrackedFilesystem, normalize_filename
from oblong.datasets.formats.class_names import NAME_FILES
from oblong.datasets.formats.yolo.label_parser import YOLO_ROW, has_numeric_rows
from oblong.datasets.scanner import DatasetScanner
from oblong.errors import FileError

LABEL_DIRECTORIES = ("labels", "labelTxt", "label", "annotations")
_SAMPLE_SIZE = 20


class LabelLocator:
    """Finds the file with an image's stem and `suffix`.

    The file is in a directory that has one of `directory_names` in place of `images`. With `allow_sidecar`, it may
    also be beside the image. In `sibling_root`, the directory of the images may have any name.
    """

    def __init__(
        self,
        filesystem: TrackedFilesystem,
        directory_names: Sequence[str],
        suffix: str,
        *,
        allow_sidecar: bool,
        sibling_root: str | None = None,
    ) -> None:
        self.filesystem, self.directory_names, self.suffix = filesystem, directory_names, suffix
        self.allow_sidecar, self.sibling_root = allow_sidecar, sibling_root
        self._files_by_stem: dict[str, dict[str, str]] = {}
        self._label_directories: dict[str, list[str]] = {}

    def find_files(self, image_paths: Sequence[str]) -> list[str | None]:
        """Return the file of each of `image_paths`, or None where there is none."""
        results: list[str | None] = []
        for directory, group in groupby((path.rpartition(os.sep) for path in image_paths), key=lambda parts: parts[0]):
            names = [parts[2] for parts in group]
            files: list[str | None] = [None] * len(names)
            if directory not in self._label_directories:
                candidates = dict.fromkeys(self.iter_candidates(directory or os.sep))
                self._label_directories[directory] = list(filter(self._index_stems, candidates))
            for label_directory in self._label_directories[directory]:
                if None in files:
                    stems, prefix = self._index_stems(label_directory), os.path.join(label_directory, "")
                    files = [
                        file or ((match := _match_stem(stems, name)) and prefix + match)
                        for file, name in zip(files, names, strict=True)
                    ]
            results += files
        return results

    def iter_candidates(self, directory: str) -> Iterator[str]:
        """Yield the possible label directories for the images in `directory`, in order of precedence."""
        parts = directory.split(os.sep)
        levels = [level for level in reversed(range(len(parts))) if split_names.is_image_directory(parts[level])]
        positions = [(level, parts[level + 1 :]) for level in levels]
        # Ultralytics replaces only the last `images`. An earlier one may be an unrelated directory.
        yield from self._iter_replacements(parts, positions[:1])
        if self.allow_sidecar:
            yield directory
        yield from self._iter_replacements(parts, [(len(parts), []), *positions[1:2]])
        if split_names.get_directory_split(parts[-1]):
            yield from self._iter_replacements(parts, [(len(parts) - 1, parts[-1:])])
        if os.path.dirname(directory) == self.sibling_root:
            yield from self._iter_replacements(parts, [(len(parts) - 1, [])])

    def _iter_replacements(self, parts: list[str], positions: list[tuple[int, list[str]]]) -> Iterator[str]:
        for level, remainder in positions:
            for name in self.directory_names:
                if path := self.filesystem.find_path(
                    os.sep.join(parts[:level]) + os.sep, os.path.join(name, *remainder)
                ):
                    yield path

    def _index_stems(self, directory: str) -> dict[str, str]:
        if directory not in self._files_by_stem:
            names = split_names.filter_by_suffix(self.filesystem.list_directory(directory).files, self.suffix)
            exact = {name[: -len(self.suffix)]: name for name in names}
            self._files_by_stem[directory] = {normalize_filename(stem): name for stem, name in exact.items()} | exact
        return self._files_by_stem[directory]


def has_label_files(filesystem: TrackedFilesystem, image_paths: Sequence[str]) -> bool:
    """Return whether one of a few `image_paths` has a label file. No directory is listed, so large ones stay fast."""
    locator = LabelLocator(filesystem, LABEL_DIRECTORIES, ".txt", allow_sidecar=True)
    label_directories = {path: list(locator.iter_candidates(path)) for path in set(map(os.path.dirname, image_paths))}
    return any(
        has_numeric_rows(filesystem.sniff_file(os.path.join(label_directory, f"{split_names.get_stem(name)}.txt")))
        for directory, name in map(os.path.split, image_paths)
        for label_directory in label_directories[directory]
    )


def are_captions(filesystem: TrackedFilesystem, image_paths: Sequence[str], files: Sequence[str | None]) -> bool:
    """Return whether `files` are beside their images and hold prose instead of numbers."""
    pairs = [(path, file) for path, file in zip(image_paths, files, strict=True) if file]
    pairs = pairs[:: len(pairs) // _SAMPLE_SIZE + 1]
    if any(os.path.dirname(path) != os.path.dirname(file) for path, file in pairs):
        return False
    samples = [filesystem.sniff_file(file).strip() for _, file in pairs]
    return any(samples) and not any(map(has_numeric_rows, samples))


def find_labels_by_content(
    filesystem: TrackedFilesystem, image_paths: Sequence[str], root: str | None, split: str | None
) -> list[str | None]:
    """Return each image's file in a directory with a nonstandard name and YOLO rows. `root` is the opened directory."""
    parts = os.path.dirname(image_paths[0]).split(os.sep)
    levels = [level for level, part in enumerate(parts) if split_names.is_image_directory(part)]
    parents = [os.sep.join(parts[:level]) + os.sep for level in [len(parts), *levels[-1:]]] + ([root] if root else [])
    matches = {}
    for name in {*filesystem.list_directory(parent).directories[:100] for parent in parents}:
        if split and split_names.parse_split_name(name)[0] not in (None, split):
            continue
        locator = LabelLocator(filesystem, [name], ".txt", allow_sidecar=False, sibling_root=root)
        sample = filter(None, locator.find_files(image_paths[:: len(image_paths) // _SAMPLE_SIZE + 1]))
        directory = next((os.path.dirname(file) for file in sample if YOLO_ROW.search(filesystem.sniff_file(file))), "")
        # A directory with images has the labels of those images, which may have the same stems as these.
        if directory and not any(map(split_names.is_image_file, filesystem.list_directory(directory).files)):
            matches[directory] = locator
    if not matches:
        return [None] * len(image_paths)
    if len(matches) > 1:
        first, second, *_ = sorted(matches)
        raise FileError(first, f"and {second} both have YOLO labels for the images; rename the right one to `labels`")
    return matches.popitem()[1].find_files(image_paths)


def report_orphan_labels(scanner: DatasetScanner, files: Sequence[str | None]) -> None:
    """Report label files that several images share, or that have no image. `files` must cover whole directories."""
    image_counts = Counter(filter(None, files))
    for file, image_count in image_counts.items():
        if image_count > 1:
            cause = f"{image_count} images have this file's stem, with different suffixes"
            scanner.report_problem("shared label file", file, cause, "All of them were given its labels.")
    for directory in {file.rpartition(os.sep)[0] for file in image_counts}:
        for name in scanner.list_directory(directory).files:
            if (file := f"{directory}{os.sep}{name}") not in image_counts and _is_label_file_name(name):
                scanner.report_problem("label file without image", file, "no image has its stem", "It was not read.")


def _match_stem(files_by_stem: dict[str, str], image_name: str) -> str | None:
    stem = image_name.rpartition(".")[0] or image_name
    return (
        files_by_stem.get(stem)
        or files_by_stem.get(normalize_filename(stem))
        or files_by_stem.get(normalize_filename(image_name))
    )


def _is_label_file_name(name: str) -> bool:
    """Return whether `name` is a text file other than a class list, a split list, a README or a license."""
    name = name.lower()
    is_metadata = name in NAME_FILES or name.startswith(("readme", "license"))
    return name.endswith(".txt") and not is_metadata and split_names.parse_split_name(name)[1] != "\0.txt"
