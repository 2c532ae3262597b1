"""Lookup of the image files that an annotation file lists."""

import os
from collections.abc import Iterator, Sequence

from oblong.datasets import split_names
from oblong.datasets.filesystem import TrackedFilesystem, normalize_filename
from oblong.errors import FileError, quote_value

_SAMPLE_SIZE = 40
_MAX_DIRECTORIES = 100


class ImageLocator:
    """Resolves listed names to paths. With `by_stem`, the names have no suffix."""

    def __init__(self, filesystem: TrackedFilesystem, *, by_stem: bool = False) -> None:
        self.filesystem, self.by_stem = filesystem, by_stem
        self._directories: dict[tuple[str, str], str | None] = {}
        self._files_by_stem: dict[str, dict[str, str]] = {}

    def locate_images(
        self, names: Sequence[str], annotation_directory: str, split: str | None, image_root: str | None
    ) -> list[str | None]:
        """Return the path of each of `names`, or None where the image is missing.

        All paths come from one directory, so a missing image is never replaced by its namesake in another split.

        Args:
            names: Relative paths from an annotation file.
            annotation_directory: The directory of that file, where the search starts.
            split: The split that the images belong to, if it is known.
            image_root: The directory to search instead, from `images=`.
        """
        sample = names[:: -(-len(names) // _SAMPLE_SIZE)] if names else []
        best: tuple[int, str, int] = (0, "", 0)
        for directories in self._iter_search_directories(annotation_directory, image_root):
            best = max(
                best,
                self._find_best_directory(directories, sample, split, annotation_directory),
                key=lambda candidate: candidate[0],
            )
            if best[0] * 2 > len(sample):
                break
        match_count, directory, stripped_count = best
        if not match_count:
            return [None] * len(names)
        return [
            self.find_file(directory, _strip_components(name, stripped_count) if stripped_count else name)
            for name in names
        ]

    def find_file(self, base: str, name: str) -> str | None:
        """Return the path of the file `name` relative to `base`, or None."""
        relative, separator, name = name.rpartition(os.sep)
        if (key := (base, relative + separator)) not in self._directories:
            self._directories[key] = self.filesystem.find_path(*key)
        if not (directory := self._directories[key]):
            return None
        if self.by_stem:
            match = (stems := self._index_stems(directory)).get(name) or stems.get(normalize_filename(name))
        else:
            match = self.filesystem.list_directory(directory).find_entry(name)
        return f"{directory}{os.sep}{match}" if match else None

    def _index_stems(self, directory: str) -> dict[str, str]:
        if directory not in self._files_by_stem:
            # If a PNG shares its stem with another image, the PNG is usually the mask.
            files = sorted(
                filter(split_names.is_image_file, self.filesystem.list_directory(directory).files),
                key=lambda n: n[-3:] != "png",
            )
            exact = {split_names.get_stem(name): name for name in files}
            self._files_by_stem[directory] = (
                {name: name for name in files} | {normalize_filename(s): n for s, n in exact.items()} | exact
            )
        return self._files_by_stem[directory]

    def _iter_search_directories(self, annotation_directory: str, image_root: str | None) -> Iterator[list[str]]:
        """Yield lists of increasingly distant directories. The last omits those that may be another dataset."""
        yield list(self._iter_subdirectories(image_root or annotation_directory))
        if not image_root:
            yield list(self._iter_subdirectories(parent := os.path.dirname(annotation_directory)))
            grandparent = os.path.dirname(parent)
            names = filter(split_names.is_layout_directory, self.filesystem.list_directory(grandparent).directories)
            yield [grandparent, *[*self._iter_subdirectories(os.path.join(grandparent, name)) for name in names]]

    def _iter_subdirectories(self, directory: str, depth: int = 3) -> Iterator[str]:
        yield directory
        names = [name for name in self.filesystem.list_directory(directory).directories if name != "labels"]
        names.sort(key=lambda name: not split_names.is_layout_directory(name))
        for name in names[:_MAX_DIRECTORIES]:
            if split_names.is_layout_directory(name) and depth > 1:
                yield from self._iter_subdirectories(os.path.join(directory, name), depth - 1)
            else:
                yield os.path.join(directory, name)

    def _find_best_directory(
        self, directories: list[str], sample: Sequence[str], split: str | None, annotation_directory: str
    ) -> tuple[int, str, int]:
        """Return the best match count, its directory, and the number of leading components stripped from the names."""
        candidates = []
        for stripped_count in range(min(max((name.count(os.sep) for name in sample), default=0), 32) + 1):
            names = [_strip_components(name, stripped_count) for name in sample]
            for directory in directories:
                if paths := [path for name in names if (path := self.find_file(directory, name))]:
                    own_split = split_names.infer_split(image_directory := os.path.dirname(paths[0]))
                    split_score = (own_split == split) - (
                        own_split is not None and split is not None and own_split != split
                    )
                    has_standard_name = any(map(split_names.is_image_directory, image_directory.split(os.sep)[-2:]))
                    # The right split wins even with a few missing files, since splits often reuse names.
                    score = (
                        len(paths) * 2 > len(sample) and split_score + 2,
                        len(paths),
                        -stripped_count,
                        image_directory == annotation_directory,
                        has_standard_name,
                    )
                    candidates.append((score, os.path.realpath(image_directory), directory, stripped_count))
        if not candidates:
            return 0, "", 0
        score, image_directory, directory, stripped_count = max(candidates, key=lambda entry: entry[0])
        if tied_directory := next(
            (entry[1] for entry in candidates if entry[0] == score and entry[1] != image_directory), None
        ):
            raise FileError(
                annotation_directory,
                f"its images match both {image_directory} and {tied_directory}; set images= or --images",
            )
        return score[1], directory, stripped_count


def _strip_components(name: str, count: int) -> str:
    return name.split(os.sep, count)[-1]


def make_missing_images_error(file: str, example: str, image_root: str | None) -> FileError:
    location = f"in {image_root}" if image_root else "near it"
    return FileError(
        file,
        f"its images, such as {quote_value(example)}, are not {location}; set images= or --images to their directory",
    )
