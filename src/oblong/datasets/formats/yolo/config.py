"""The config files of a dataset: data.yaml and Darknet's obj.data."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from oblong.datasets import split_names
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.class_names import NAME_FILES, read_class_names
from oblong.datasets.symmetry import validate_flip_index
from oblong.errors import FileError, quote_value
from oblong.io import limits
lazy from oblong.datasets.formats.yolo.yaml_loader import load_yaml

YAML_SUFFIXES = (".yaml", ".yml")
CONFIG_SUFFIXES = (*YAML_SUFFIXES, ".data")
_TRAINER_KEYS = ("kpt_names", "kpt_oks_sigmas", "label_mapping", "masks_dir", "colors")
_DARKNET_COMMENT = re.compile(r"(?<!\S)[#;][^\r\n]*|(?<=\d)#[ \t][^\r\n]*")
_RESERVED_KEYS = ("names", "nc", "download", "channels", "kpt_shape", "flip_idx", *_TRAINER_KEYS)


@dataclass(frozen=True)
class YoloConfig:
    """A parsed config. `entries` has the paths of each key that may be a split, and `root` is the `path` entry."""

    file: str = ""
    root: str = ""
    entries: dict[str, list[str]] = field(default_factory=dict)
    names: list[str] | None = None
    keypoint_shape: tuple[int, int] | None = None
    flip_index: tuple[int, ...] | None = None
    channels: int | None = None
    settings: dict[str, object] = field(default_factory=dict)
    has_generated_names: bool = False


def read_config(filesystem: TrackedFilesystem, file: str) -> YoloConfig:
    """Parse `file` as a data.yaml or an obj.data, according to its suffix."""
    return (_read_yaml if file.lower().endswith(YAML_SUFFIXES) else _read_darknet)(filesystem, file)


def _read_yaml(filesystem: TrackedFilesystem, file: str) -> YoloConfig:
    document = load_yaml(filesystem.read_bytes(file, limits.MAX_CONFIG_BYTES), file)
    if not isinstance(document, dict):
        raise FileError(file, "must hold entries such as `train: images/train` and `names: [cat, dog]`")
    values = {str(key).strip().lower(): value for key, value in document.items() if value not in (None, "", [])}
    entries = {}
    for key, value in values.items():
        paths = value if isinstance(value, list) else [value]
        if key not in _RESERVED_KEYS and all(isinstance(path, str) for path in paths):
            entries[split_names.normalize_split(key)] = [split_names.parse_path(path) for path in map(str, paths)]
        elif split_names.parse_split_name(key)[1] == "\0" or key == "path":
            raise FileError(file, f"{key} must be a path or a list of paths, not {quote_value(value)}")
    root = entries.pop("path", [""])[0]

    keypoint_shape = flip_index = channels = None
    if shape := values.get("kpt_shape"):
        if not isinstance(shape, list) or len(shape) != 2:
            raise FileError(file, f"kpt_shape must be two integers such as [17, 3], not {quote_value(shape)}")
        count = _parse_int(file, "the first number of kpt_shape", shape[0], 1, limits.MAX_KEYPOINTS)
        keypoint_shape = count, _parse_int(file, "the second number of kpt_shape", shape[1], 2, 3)
    if flip_order := _convert_numbers(values.get("flip_idx")):
        flip_index = validate_flip_index(flip_order, keypoint_shape[0] if keypoint_shape else None, f"{file}: flip_idx")
    if "channels" in values:
        channels = _parse_int(file, "channels", values["channels"], 1, limits.MAX_CHANNELS)
    settings: dict[str, object] = {key: values[key] for key in _TRAINER_KEYS if key in values}
    settings |= {key: _convert_numbers(settings[key]) for key in ("kpt_oks_sigmas", "label_mapping") if key in settings}
    if isinstance(names_by_class := settings.get("kpt_names"), dict):
        settings["kpt_names"] = {_convert_numbers(class_id): names for class_id, names in names_by_class.items()}
    names = _parse_names(filesystem, file, values.get("names"), values.get("nc"))
    return YoloConfig(file, root, entries, names, keypoint_shape, flip_index, channels, settings, "names" not in values)


def _read_darknet(filesystem: TrackedFilesystem, file: str) -> YoloConfig:
    text = _DARKNET_COMMENT.sub("", filesystem.read_text(file, limits.MAX_CONFIG_BYTES))
    lines = (line.partition("=") for line in text.splitlines())
    values = {key.strip().lower(): value.strip() for key, _, value in lines if value.strip()}
    entries = {
        split_names.normalize_split(key): [split_names.parse_path(value)]
        for key, value in values.items()
        if split_names.parse_split_name(key)[1] == "\0" and key != "eval"  # Darknet's `eval` is a metric.
    }
    names = _parse_names(filesystem, file, values.get("names"), values.get("classes"))
    return YoloConfig(file, "", entries, names, has_generated_names="names" not in values)


def find_nearby_config(filesystem: TrackedFilesystem, directories: list[str]) -> YoloConfig:
    """Return the config in or above one of `directories`, for labels that were opened without one."""
    for directory in directories:
        while True:
            listing = filesystem.list_directory(directory)
            if name := listing.find_entry("data.yaml") or listing.find_entry("dataset.yaml"):
                return _read_yaml(filesystem, os.path.join(directory, name))
            if name := next(filter(None, map(listing.find_entry, NAME_FILES)), None):
                return YoloConfig(names=read_class_names(filesystem, os.path.join(directory, name)) or None)
            if not split_names.is_layout_directory(name := os.path.basename(directory)) and not name.startswith("obj_"):
                break
            directory = os.path.dirname(directory)
    return YoloConfig()


def _parse_names(filesystem: TrackedFilesystem, file: str, names: Any, count: object) -> list[str] | None:
    count = None if count is None else _parse_int(file, "the number of classes", count, 1, limits.MAX_CLASSES)
    if isinstance(names, list) and all(isinstance(entry, dict) for entry in names):
        names = {key: name for entry in names for key, name in entry.items()}
    if isinstance(names, str):
        directory, path = os.path.dirname(file), split_names.parse_path(names)
        matches = (filesystem.find_path(directory, suffix) for suffix in [path, *split_names.list_path_suffixes(path)])
        if not (names_file := next(filter(None, matches), None)):
            raise FileError(
                file, f"names must be a list such as [cat, dog], or a file; there is no {quote_value(names)}"
            )
        if not (names := read_class_names(filesystem, names_file)):
            raise FileError(names_file, "is empty; write the name of each class on a separate line")
    elif isinstance(names, dict):
        names_by_id = {
            _parse_int(file, "a key of names", key, 0, limits.MAX_CLASSES - 1): name for key, name in names.items()
        }
        names = [names_by_id.get(class_id, str(class_id)) for class_id in range(max(names_by_id, default=-1) + 1)]
    if not names:
        return None if count is None else list(map(str, range(count)))
    if not all(isinstance(name, str) for name in names) or len(names) > limits.MAX_CLASSES:
        raise FileError(file, f"names must be a list of up to {limits.MAX_CLASSES:,} names, not {quote_value(names)}")
    if count is not None and count != len(names):
        raise FileError(file, f"declares {count} classes, but has {len(names)} names; correct one of them")
    return names


def _parse_int(file: str, name: str, value: object, min_value: int, max_value: int) -> int:
    number = _convert_numbers(value)
    if not isinstance(number, int | float) or not min_value <= number <= max_value or number % 1:
        raise FileError(file, f"{name} must be an integer from {min_value} to {max_value:,}, not {quote_value(value)}")
    return int(number)


def _convert_numbers(value: Any) -> Any:
    """Return `value` with each numeric string converted to a number."""
    if isinstance(value, list):
        return [_convert_numbers(entry) for entry in value]
    if isinstance(value, dict):
        return {_convert_numbers(key): _convert_numbers(entry) for key, entry in value.items()}
    for number_type in int, float:
        try:
            return number_type(value)
        except TypeError, ValueError:
            continue
    return value
