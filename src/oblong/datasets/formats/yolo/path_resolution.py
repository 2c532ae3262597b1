"""Resolution of the paths in a data.yaml or a list of images, which may have been written on another computer."""

import os
from collections.abc import Sequence

from oblong.datasets import split_names
from oblong.datasets.formats.yolo.config import YoloConfig
from oblong.datasets.image_lookup import ImageLocator, make_missing_images_error
from oblong.datasets.problems import IMAGE_EXCLUDED
from oblong.datasets.scanner import DatasetScanner
from oblong.errors import quote_value


def resolve_entry(
    scanner: DatasetScanner, config: YoloConfig, entry: str, base_directories: Sequence[str]
) -> str | None:
    """Return the existing path that `entry` of `config` refers to, or None. A guessed path is reported."""
    config_directory, root = os.path.dirname(config.file), os.path.expanduser(config.root)
    declared_path = os.path.join(root, os.path.expanduser(entry))
    # Roboflow writes ../train/images for a directory that is beside data.yaml.
    inner_path = declared_path.removeprefix(os.pardir + os.sep)
    for path in [declared_path] if root or inner_path.startswith(os.pardir) else [inner_path, declared_path]:
        if match := scanner.find_path(config_directory, path):
            return match
    for base in base_directories if root else ():
        if match := scanner.find_path(base, declared_path):
            return match
    parent = os.path.dirname(config_directory)
    suffixes = split_names.list_path_suffixes(declared_path)
    # `path` is often relative to a datasets directory, or to a project that has the YAML in a subdirectory.
    guesses = [
        (base, suffix)
        for base in ([config_directory, parent] if root else [config_directory])
        for suffix in suffixes[:-1]
    ]
    guesses += [(os.path.join(base, "datasets"), declared_path) for base in (config_directory, parent) if root]
    if not split_names.infer_split(os.path.dirname(declared_path) + os.sep):
        guesses += [(config_directory, suffix) for suffix in suffixes[-1:]]
    guesses += [(parent, declared_path), (os.getcwd(), declared_path)]
    guesses += [(path, "") for path in _find_split_synonyms(scanner, config_directory, suffixes)[:1]]
    # The path of another entry is never a guess for this one, or validation could run on the training images.
    all_entries = [*entries for entries in config.entries.values()]
    used_paths = {
        scanner.find_path(config_directory, os.path.join(root, other)) for other in all_entries if other != entry
    }
    for base, path in guesses:
        if (match := scanner.find_path(base, path)) and match not in used_paths:
            # Darknet's paths are relative to its installation directory, so they start with `data`.
            expected_suffix = os.path.normpath(declared_path.removeprefix(f"data{os.sep}"))
            if declared_path.startswith(os.sep) or declared_path[1:2] == ":" or not match.endswith(expected_suffix):
                scanner.report_problem(
                    "stale path", config.file, f"{declared_path} does not exist", f"{match} was used."
                )
            return match
    return None


def _find_split_synonyms(scanner: DatasetScanner, base: str, relative_paths: list[str]) -> list[str]:
    """Return the paths that exist with another word for their split, such as `val/images` for `valid/images`."""
    matches = []
    for relative_path in relative_paths:
        match = base
        for component in relative_path.split(os.sep):
            parsed = split_names.parse_split_name(component)
            names = [
                name for name in scanner.list_directory(match).entries if split_names.parse_split_name(name) == parsed
            ]
            match = os.path.join(match, min(names)) if names else ""
        matches += [match] if match and split_names.infer_split(os.sep + relative_path) else []
    return matches


def read_image_list(
    scanner: DatasetScanner, list_file: str, source: str, split: str | None, image_root: str | None
) -> tuple[list[str], dict[str, str]]:
    """Return the existing images in `list_file`, and the listed path of each one that was found elsewhere.

    A relative path may start at the directory of `list_file`, at its parent, or at the directory of `source`.
    """
    lines = enumerate(scanner.read_path_list(list_file), 1)
    entries = [(line, name) for line, text in lines if (name := split_names.parse_path(text)) and name[0] != "#"]
    list_directory, locator = os.path.dirname(list_file), ImageLocator(scanner)
    bases = [list_directory, os.path.dirname(source), os.path.dirname(list_directory)]
    directories: dict[str, str | None] = {}
    paths, listed_paths = list[str | None](), list[str | None]()
    for _, name in entries:
        prefix = name[: name.rfind(os.sep) + 1]
        if prefix not in directories:
            suffixes = [prefix, *split_names.list_path_suffixes(prefix)]
            matches = (scanner.find_path(base, suffix) for suffix in suffixes for base in bases)
            directories[prefix] = next(filter(None, matches), None)
        directory, file_name = directories[prefix], name[len(prefix) :]
        listed_paths.append(directory and f"{directory}{os.sep}{file_name}")
        paths.append(locator.find_file(directory, file_name) if directory and not image_root else None)
    moved_paths = {}
    if not any(paths):
        paths = locator.locate_images([name for _, name in entries], list_directory, split, image_root)
        moved_paths = {path: listed for path, listed in zip(paths, listed_paths, strict=True) if path and listed}
    if entries and not any(paths):
        raise make_missing_images_error(list_file, entries[0][1], image_root)
    for (line, name), path in zip(entries, paths, strict=True):
        if not path:
            scanner.report_problem("missing image", list_file, f"there is no {quote_value(name)}", IMAGE_EXCLUDED, line)
    return list(filter(None, paths)), moved_paths
