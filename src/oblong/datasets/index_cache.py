"""The dataset index: a saved table, with the state of every file and directory that it was read from."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
lazy import filelock

from oblong.array_types import Array
from oblong.datasets.dataset import Dataset
from oblong.datasets.filesystem import get_descriptor_stat_hash, get_stat_hash, get_stat_hashes
from oblong.datasets.paths import Paths
from oblong.datasets.problems import Problem
from oblong.datasets.scanner import DatasetScanner, ProgressCallback, map_chunks
from oblong.geometry.labels import Labels
from oblong.geometry.ragged import Ragged
from oblong.io.files import get_cache_directory, open_atomic

_MAX_AGE_SECONDS = 90 * 24 * 3600
_JSON_FIELDS = (
    "names",
    "problems",
    "channels",
    "flip_index",
    "keypoint_dims",
    "image_ids",
    "category_ids",
    "name_source",
)


def load_or_build_index(
    key: str, build_dataset: Callable[[DatasetScanner], Dataset], progress: ProgressCallback | None
) -> Dataset:
    """Return the dataset from its index, or call `build_dataset` if any file that it read has changed.

    `key` identifies the split and all options that affect the result.
    """
    index_path = get_cache_directory() / "index" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npz"
    initial_stat_hash = get_stat_hash(str(index_path))
    if (dataset := _load_index(index_path)) is not None:
        return dataset
    with contextlib.ExitStack() as stack:
        # One rank scans, and the others wait for its index. Without a writable cache directory, each one scans.
        lock = filelock.FileLock(index_path.with_suffix(".lock"))
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(lock)
        if get_stat_hash(str(index_path)) != initial_stat_hash and (dataset := _load_index(index_path)) is not None:
            return dataset
        scanner, scan_start_time = DatasetScanner(progress), time.time()
        dataset = build_dataset(scanner)
        if (
            lock.is_locked
            and not scanner.has_transient_error
            and not _is_ctime_ambiguous(scanner.latest_ctime, scan_start_time)
        ):
            # Another version of oblong may read the same files differently.
            for module in (*Path(__file__).parent.rglob("*.py"), *Path(__file__).parents[1].glob("io/*.py")):
                scanner.track_file(str(module))
            with contextlib.suppress(OSError):
                _save_index(index_path, dataset, scanner)
                _remove_expired_files(index_path.parent)
        return dataset


def _is_ctime_ambiguous(latest_ctime: float, scan_start_time: float) -> bool:
    """Return whether a file could change again within the timestamp resolution, and so appear unchanged."""
    resolution_seconds = 2 if latest_ctime.is_integer() else 0.02
    return scan_start_time - resolution_seconds < latest_ctime < time.time() + resolution_seconds


def _save_index(index_path: Path, dataset: Dataset, scanner: DatasetScanner) -> None:
    metadata = {name: getattr(dataset, name) for name in _JSON_FIELDS} | {"source": str(dataset.source)}
    # A mapping is stored as pairs, because JSON would convert its integer keys to strings.
    metadata["settings"] = [
        (key, True, list(value.items())) if isinstance(value, dict) else (key, False, value)
        for key, value in dataset.settings.items()
    ]
    arrays: dict[str, Any] = {
        "metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
        "files": _pack_strings(list(scanner.stat_hashes)),
        "stat_hashes": np.array(list(scanner.stat_hashes.values()), np.int64),
        "directories": _pack_strings(list(scanner.listings)),
        "entries": np.array([_hash_entries(listing.entries) for listing in scanner.listings.values()], np.int64),
    }
    for name in "paths", "sizes", "labels", "image_classes", "semantic_paths":
        arrays |= _flatten_column(name, getattr(dataset, name))
    with open_atomic(index_path) as stream:
        np.savez(stream, **arrays)


def _load_index(index_path: Path) -> Dataset | None:
    try:
        with index_path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            if not _is_current(archive):
                return None
            metadata = json.loads(archive["metadata"].tobytes())
            objects = Labels(*[_restore_column(archive, f"labels.values.{column.name}") for column in fields(Labels)])
            metadata |= {
                name: Paths(_unpack_strings(archive[name])) for name in ("paths", "semantic_paths") if name in archive
            }
            metadata |= {
                "problems": [Problem(*problem) for problem in metadata["problems"]],
                "flip_index": metadata["flip_index"] and tuple(metadata["flip_index"]),
                "settings": {
                    key: dict(value) if is_mapping else value for key, is_mapping, value in metadata["settings"]
                },
                "source": Path(metadata["source"]),
            }
            return Dataset(
                sizes=archive["sizes"],
                labels=Ragged(objects, archive["labels.offsets"]),
                image_classes=archive.get("image_classes"),
                **metadata,
            )
    except Exception:  # The index is missing or corrupt. The archive has a checksum for each array.
        return None


def _is_current(archive: Mapping[str, Array]) -> bool:
    listings = (os.listdir(path) if os.path.isdir(path) else [] for path in _unpack_strings(archive["directories"]))
    if list(map(_hash_entries, listings)) != archive["entries"].tolist():
        return False
    files, stored_hashes = _unpack_strings(archive["files"]), archive["stat_hashes"].tolist()
    current_hashes = [*chunk for chunk in map_chunks(get_stat_hashes, files)]
    return current_hashes == stored_hashes or all(
        current == stored or (stored != 0 and get_descriptor_stat_hash(file) == stored)
        for file, current, stored in zip(files, current_hashes, stored_hashes, strict=True)
    )


def _remove_expired_files(directory: Path) -> None:
    for index_path in directory.iterdir():
        if max(os.path.getatime(index_path), os.path.getmtime(index_path)) < time.time() - _MAX_AGE_SECONDS:
            index_path.unlink()


def _hash_entries(entries: list[str]) -> int:
    return int.from_bytes(hashlib.sha256(_pack_strings(entries).data).digest()[:7])


def _pack_strings(strings: Sequence[str]) -> Array:
    return np.frombuffer("\0".join([*strings, ""]).encode(errors="surrogatepass"), np.uint8)


def _unpack_strings(array: Array) -> list[str]:
    return str(array.data, errors="surrogatepass").split("\0")[:-1]


def _flatten_column(name: str, value: Array | Paths | Ragged | Labels | None) -> dict[str, Array]:
    if isinstance(value, Paths):
        return {name: _pack_strings(value.strings)}
    if isinstance(value, Ragged | Labels):
        return {**_flatten_column(f"{name}.{column.name}", getattr(value, column.name)) for column in fields(value)}
    return {} if value is None else {name: value}


def _restore_column(archive: Mapping[str, Array], name: str) -> Any:
    if f"{name}.offsets" in archive:
        return Ragged(_restore_column(archive, f"{name}.values"), archive[f"{name}.offsets"])
    return archive.get(name)
