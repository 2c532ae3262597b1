"""From Ultralytics' `data=` to a local dataset, and from a dataset to the dictionary of a data.yaml."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import yaml
from ultralytics.data.utils import check_det_dataset, convert_ndjson_to_yolo_if_needed
from ultralytics.utils import ROOT, SETTINGS, YAML
from ultralytics.utils.checks import check_file
from ultralytics.utils.downloads import safe_download

from oblong.datasets import Dataset
from oblong.errors import DatasetError, OptionError

_BUNDLED_DIRECTORY = ROOT / "cfg" / "datasets"
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2")


def resolve_data_source(args: SimpleNamespace) -> str:
    """Return the absolute path of the dataset `args.data`, after any download, conversion or extraction.

    Only a dataset file that is bundled with Ultralytics reaches `check_det_dataset`, which runs its `download:` entry.
    """
    if not args.data:
        raise OptionError("data= is missing. Pass the path of a dataset, or a name such as coco8.yaml.")
    try:
        source = str(convert_ndjson_to_yolo_if_needed(args.data, args.fraction, split=args.split))
        path = Path(check_file(source) if "://" in source else source).expanduser()
        if not path.exists():
            bundled_paths = _BUNDLED_DIRECTORY.glob("*.yaml")
            path = next((bundled for bundled in bundled_paths if source in (bundled.name, bundled.stem)), path)
        if path.resolve().parent == _BUNDLED_DIRECTORY:
            check_det_dataset(str(path), split=args.split)
        elif path.is_file() and path.name.lower().endswith(_ARCHIVE_SUFFIXES):
            path = safe_download(path, dir=SETTINGS["datasets_dir"], unzip=True, delete=False)
    except Exception as error:  # downloads, download scripts and archive libraries raise many exception types
        raise DatasetError(f"Ultralytics cannot prepare data={args.data}: {error}") from error
    return str(path.absolute())


def get_base_directories() -> list[Path]:
    """Return the directories against which Ultralytics resolves a relative `path:` entry, in its order."""
    return [Path.cwd(), Path(SETTINGS["datasets_dir"])]


def read_yaml_entries(dataset: Dataset) -> dict[str, object]:
    """Return the entries of the data.yaml that `dataset` was opened from, as Ultralytics reads them, if it can."""
    if dataset.source is None or dataset.source.suffix.lower() not in (".yaml", ".yml"):
        return {}
    try:
        return YAML.load(dataset.source)
    except ValueError, yaml.YAMLError:  # oblong's reader accepts more
        return {}


def build_data_config(datasets: Mapping[str, Dataset]) -> dict[str, object]:
    """Return the dictionary that Ultralytics makes of a data.yaml.

    Args:
        datasets: The dataset for each split name. The first one supplies the classes and channels.
    """
    first = next(iter(datasets.values()))
    config = dict(first.settings) | {"names": dict(enumerate(first.names)), "nc": len(first.names)}
    if (keypoints := first.labels.values.keypoints) is not None:
        config |= {"kpt_shape": [keypoints.shape[1], first.keypoint_dims], "flip_idx": list(first.flip_index or ())}
    for split, dataset in datasets.items():
        config["path"], config[split] = _find_split_path(dataset, split)
    return config | {"channels": first.channels}


@contextmanager
def use_temporary_data_yaml(args: SimpleNamespace, config: Mapping[str, object]) -> Iterator[None]:
    """Point `args.data` at a file with `config`, for a validator that passes it to `check_det_dataset`.

    The user's own file may have another format, or a `download:` entry.
    """
    entries = dict.fromkeys(("train", "val"), config[args.split]) | dict(config) | {"path": str(config["path"])}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.yaml")
        path.write_text(yaml.safe_dump(entries))
        with patch.object(args, "data", str(path)):
            yield


def _find_split_path(dataset: Dataset, split: str) -> tuple[Path, str]:
    """Return the dataset's root and the path of `split`, from which Ultralytics recognizes COCO, LVIS and DOTA."""
    assert dataset.source is not None
    entries = read_yaml_entries(dataset)
    if isinstance(entry := entries.get(split), str):
        for base in (dataset.source.parent, *get_base_directories()):
            if os.path.exists(path := base / str(entries.get("path") or "") / entry):  # noqa: PTH110
                return base / str(entries.get("path") or ""), str(path)
    return dataset.source if dataset.source.is_dir() else dataset.source.parent, str(dataset.source)
