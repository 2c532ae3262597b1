"""Parsing of file and directory names: the split that they denote, and whether they denote images."""

import os
import re
from collections.abc import Callable

from oblong.datasets.filesystem import TrackedFilesystem, normalize_filename
from oblong.errors import FileError
from oblong.io import image_headers

_SPLIT_SYNONYMS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
    "trainval": ("trainval",),
}
_SPLIT_BY_WORD = {word: split for split, words in _SPLIT_SYNONYMS.items() for word in words}
_SPLIT_WORD = re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{'|'.join(_SPLIT_BY_WORD)})(?![a-z])", re.ASCII)
_SPLIT_DIRECTORY = re.compile(r"(?:images?|imgs?)?[\W_]*\0[\W_]*(?:\d*|set|data|images?|imgs?)")
_IMAGE_DIRECTORIES = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "pictures", "photos", "frames"}


def normalize_split(split: str) -> str:
    """Return `val` for `valid` or `Validation`, and likewise for other synonyms. Other names are unchanged."""
    return _SPLIT_BY_WORD.get(split.lower(), split)


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the last split in a name such as `instances_val2017.json`, and the name with NUL in its place."""
    if not (matches := list(_SPLIT_WORD.finditer(name))):
        return None, name
    word = matches[-1]
    return _SPLIT_BY_WORD[word[0].lower()], normalize_filename(f"{name[: word.start()]}\0{name[word.end() :]}")


def get_directory_split(name: str) -> str | None:
    """Return the split of a directory such as `valid` or `train2017`, but None for a class such as `bullet_train`."""
    split, remainder = parse_split_name(name)
    return split if _SPLIT_DIRECTORY.fullmatch(remainder) else None


def infer_split(path: str) -> str | None:
    """Return the split in the last component of `path`, or else in one of its two parent directories."""
    *directories, name = path.split(os.sep)[-3:]
    return parse_split_name(name)[0] or next(filter(None, map(get_directory_split, reversed(directories))), None)


def find_sibling_splits(filesystem: TrackedFilesystem, path: str) -> dict[str, str]:
    """Return, by split, the paths that differ from `path` only in the split name, including `path` itself."""
    parts = path.split(os.sep)
    for level in range(len(parts) - 1, max(len(parts) - 4, 0), -1):
        own_split, pattern = parse_split_name(parts[level])
        if own_split is None or (level < len(parts) - 1 and not get_directory_split(parts[level])):
            continue
        parent, matches = os.sep.join(parts[:level]) + os.sep, {own_split: path}
        for name in sorted(filesystem.list_directory(parent).entries):
            split, other_pattern = parse_split_name(name)
            if split and split not in matches and other_pattern == pattern:
                remainder = [_replace_split_word(part, own_split, name) for part in parts[level + 1 :]]
                if match := filesystem.find_path(parent, os.path.join(name, *remainder)):
                    matches[split] = match
        if len(matches) > 1:
            return matches
    return {own_split: path} if (own_split := infer_split(path)) else {}


def _replace_split_word(name: str, split: str, reference_name: str) -> str:
    """Return `name` with the word for `split` replaced by the split word of `reference_name`."""
    word = list(_SPLIT_WORD.finditer(reference_name))[-1][0]
    return _SPLIT_WORD.sub(lambda match: word if normalize_split(match[0]) == split else match[0], name)


def find_split_directories(
    filesystem: TrackedFilesystem, directory: str, is_split: Callable[[str], bool] = lambda path: True
) -> dict[str, str]:
    """Return the subdirectory of `directory` for each split, among those whose paths `is_split` accepts."""
    names = filesystem.list_directory(directory).directories
    splits = {name: split for name in names if (split := get_directory_split(name))}
    # Among class directories, `train` is a vehicle.
    if len(set(splits.values())) == 1 and sum(not is_layout_directory(name) for name in names) > 1:
        return {}
    paths: dict[str, list[str]] = {}
    for name, split in splits.items():
        if is_split(path := os.path.join(directory, name)):
            paths.setdefault(split, []).append(path)
    return {split: get_single_path(directory, candidates) for split, candidates in paths.items()}


def find_split_lists(filesystem: TrackedFilesystem, root: str) -> dict[str, str]:
    """Return the list file of each split in `root`, such as `train.txt` or `val_list.txt`, if one is for training."""
    list_files = {}
    for name in filter_by_suffix(filesystem.list_directory(root).files, ".txt"):
        split, pattern = parse_split_name(name)
        if split and pattern in ("\0.txt", "\0_list.txt"):
            list_files[split] = os.path.join(root, name)
    return list_files if "train" in list_files or "trainval" in list_files else {}


def list_annotation_files(filesystem: TrackedFilesystem, directory: str, suffix: str | tuple[str, ...]) -> list[str]:
    """Return the files with `suffix` in `directory` or its `annotations`, for formats with one file for a split."""
    return [
        os.path.join(parent, name)
        for parent in filter(None, (directory, filesystem.find_path(directory, "annotations")))
        for name in filter_by_suffix(filesystem.list_directory(parent).files, suffix)[:50]  # More are per-image files.
    ]


def find_image_directories(filesystem: TrackedFilesystem, directory: str) -> list[str]:
    """Return the subdirectories of `directory` that have a name such as `images`."""
    return [
        os.path.join(directory, name)
        for name in filesystem.list_directory(directory).directories
        if is_image_directory(name)
    ]


def get_single_path(directory: str, paths: list[str]) -> str:
    """Return the only one of `paths`, or raise an error that lists the datasets in `directory`."""
    if len(paths) > 1:
        names = ", ".join(os.path.relpath(path, directory) for path in paths[:6])
        raise FileError(directory, f"holds several datasets ({names}); give the path of one of them")
    return paths[0]


def filter_by_suffix(names: list[str], suffix: str | tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(suffix)]


def is_image_file(name: str) -> bool:
    return name.lower().endswith(image_headers.SUFFIXES)


def is_image_directory(name: str) -> bool:
    return name.lower() in _IMAGE_DIRECTORIES


def is_layout_directory(name: str) -> bool:
    """Return whether `name` denotes a standard part of a dataset, such as `images`, and not a separate dataset."""
    return is_image_directory(name) or bool(get_directory_split(name)) or name.lower() in ("labels", "annotations")


def get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def parse_path(text: str) -> str:
    """Return a path that was written on any operating system, unquoted and with this system's separators."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text.replace("\\", "/").replace("/", os.sep)


def list_path_suffixes(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for `a/b/c`: the candidates for a path after the dataset has moved."""
    parts = [part for part in path.split(os.sep) if part not in ("", ".", "..")][-16:]
    return [os.sep.join(parts[start:]) for start in range(len(parts))]
