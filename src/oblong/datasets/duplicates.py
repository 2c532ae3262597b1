"""Detection of images that are copies of each other. `open_dataset` never runs it, because it reads image data."""

import filecmp
import hashlib
import os
import re
from collections.abc import Sequence

from oblong.datasets.dataset import Dataset
from oblong.datasets.paths import Paths
from oblong.datasets.problems import Problem
from oblong.datasets.scanner import map_chunks
from oblong.errors import FileError
from oblong.io import image_headers

_ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]{16,}", re.IGNORECASE)
_SAMPLE_BYTES = 4096
_MAX_UNSAMPLED_BYTES = 2**15


def get_roboflow_source(path: str) -> str | None:
    """Return `photo` for `photo_jpg.rf.<hash>.jpg`, the name that Roboflow gives each augmented copy of an image."""
    match = _ROBOFLOW_NAME.match(os.path.basename(path))
    return match[1] if match else None


def compute_content_hashes(paths: Sequence[str]) -> list[str]:
    """Return a hash for each file that is equal for byte-identical files, whatever their names."""
    return [*chunk for chunk in map_chunks(lambda chunk: list(map(_hash_file, chunk)), paths)]


def _hash_file(path: str) -> str:
    """Hash the file. Three samples identify a large JPEG or PNG, since any change shifts its compressed data."""
    try:
        with open(path, "rb", buffering=0) as stream:
            size, samples = os.fstat(stream.fileno()).st_size, [stream.read(_SAMPLE_BYTES)]
            if size <= _MAX_UNSAMPLED_BYTES or not samples[0].startswith((image_headers.JPEG, image_headers.PNG)):
                stream.seek(0)
                return hashlib.file_digest(stream, "sha256").hexdigest()
            for offset in size // 2, size - _SAMPLE_BYTES:
                stream.seek(offset)
                samples.append(stream.read(_SAMPLE_BYTES))
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror})") from None
    return hashlib.sha256(b"".join([b"%d " % size, *samples])).hexdigest()


def find_shared_images(train: Dataset, val: Dataset) -> list[Problem]:
    """Return a problem for each image of `val` that is also in `train`.

    An image is shared if it is the same file, a link to it, a byte-identical copy or another Roboflow copy of it.
    """
    train_paths, val_paths = (dict.fromkeys(Paths.from_paths(dataset.paths).strings) for dataset in (train, val))
    causes = {path: "is a training image too" for path in val_paths if path in train_paths}
    for path, original in _find_copies(list(train_paths), [path for path in val_paths if path not in causes]).items():
        causes[path] = f"is a copy of, or a link to, the training image {original}"
    train_sources = {source: path for path in train_paths if (source := get_roboflow_source(path))}
    for path in val_paths:
        if original := train_sources.get(get_roboflow_source(path) or "", ""):
            causes.setdefault(path, f"has the same Roboflow source image name as the training image {original}")
    action = "Scores will be too high; remove it from one split."
    return [Problem("image in both splits", path, None, cause, action) for path, cause in sorted(causes.items())]


def _find_copies(originals: list[str], paths: list[str]) -> dict[str, str]:
    """Map each of `paths` to a byte-identical file in `originals`. Only files of equal size are read."""
    if not paths:
        return {}
    all_paths = originals + paths
    chunks = map_chunks(lambda chunk: list(map(os.path.getsize, chunk)), all_paths)
    sizes = dict(zip(all_paths, [*chunk for chunk in chunks], strict=True))
    shared_sizes = {sizes[path] for path in originals} & {sizes[path] for path in paths}
    originals, paths = ([path for path in group if sizes[path] in shared_sizes] for group in (originals, paths))
    by_hash = dict(zip(compute_content_hashes(originals), originals, strict=True))
    return {
        path: original
        for path, content_hash in zip(paths, compute_content_hashes(paths), strict=True)
        if (original := by_hash.get(content_hash))
        and (os.path.samefile(path, original) or filecmp.cmp(path, original, shallow=False))
    }
