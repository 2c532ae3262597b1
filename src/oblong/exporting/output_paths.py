"""Unique file names for an export, and the checks that protect existing files."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from oblong.datasets import Dataset
from oblong.datasets.filesystem import normalize_filename
from oblong.datasets.split_names import is_image_file
from oblong.errors import OptionError

_SURROGATES = re.compile("[\ud800-\udfff]+")  # how Python represents the undecodable part of a file name


def make_unique_names(paths: Sequence[Path], root: Path | None, suffix: str | None) -> list[PurePosixPath]:
    """Return each of `paths` relative to `root` (its name if `root` is None), with the new `suffix` if given.

    A repeated stem gets a number, because label files are matched to images by stem. A byte that is not UTF-8
    is percent-encoded, because JSON and YAML cannot represent it.
    """
    relative_paths = (path.relative_to(root).as_posix() if root else path.name for path in paths)
    names = [
        PurePosixPath(_SURROGATES.sub(lambda match: quote(os.fsencode(match[0])), path)) for path in relative_paths
    ]
    source_stems, used_stems = {normalize_filename(str(name.with_suffix(""))) for name in names}, set[str]()
    counters: dict[str, count[int]] = {}
    for index, name in enumerate(names):
        if (key := normalize_filename(str(name.with_suffix("")))) in used_stems:
            number = next(n for n in counters.setdefault(key, count(2)) if f"{key}-{n}" not in source_stems)
            names[index] = name.with_stem(f"{name.stem}-{number}")
        used_stems.add(key)
    return [name.with_suffix(suffix) for name in names] if suffix else names


def validate_outside_source(output_directory: Path, source: Path, datasets: Iterable[Dataset]) -> None:
    """Raise `OptionError` if the images in `output_directory` would become part of `source` when it is next opened."""
    if source.is_file() and (is_image_file(source.name) or source.suffix.lower() == ".json"):
        return  # these name their images, and no directory is searched
    source = source.resolve()
    searched_directories = {source}
    for dataset in datasets:
        directories = {directory.resolve() for directory in {path.parent for path in dataset.paths}}
        searched_directories |= directories
        if source.is_file():  # a split's directory may be any ancestor of its images below the config file
            ancestors = {*directory.parents for directory in directories}
            searched_directories |= {ancestor for ancestor in ancestors if source.parent in ancestor.parents}
    resolved_output = output_directory.resolve()
    for directory in searched_directories.intersection([resolved_output, *resolved_output.parents]):
        raise OptionError(
            f"--out {output_directory} is inside the source directory {directory}, so the exported images would "
            "become part of the source. Choose a directory outside it."
        )


def validate_output_paths(
    output_directory: Path, targets: Collection[Path], sources: Iterable[Path], overwrite: bool
) -> None:
    """Raise `OptionError` if a target is in a source directory, or exists and `overwrite` is False."""
    source_directories = {
        *(path.parent, path.resolve().parent if path.is_symlink() else path.parent) for path in sources
    }
    resolved_directories = {directory.resolve() for directory in source_directories}
    for directory in {target.parent for target in targets}:
        if directory.resolve() in resolved_directories:
            raise OptionError(
                f"{directory} contains the source's own files, which are never modified. Choose another --out."
            )
    existing = [target for target in targets if os.path.lexists(target)]
    # Label files and data.yaml are in or below an ancestor directory of their images.
    if existing and any(directory.is_relative_to(output_directory.resolve()) for directory in resolved_directories):
        raise OptionError(
            f"{output_directory} contains the source, and {existing[0]} may be part of it. Choose another --out."
        )
    if existing and not overwrite:
        others_text = f", as do {len(existing) - 1:,} more of the files to write" if len(existing) > 1 else ""
        raise OptionError(f"{existing[0]} exists{others_text}. Choose another --out, or add --overwrite.")
