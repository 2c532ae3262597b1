"""The placements.json file: the transform from each source image to its exported image."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from oblong.errors import FileError
from oblong.geometry.placement import Placement
from oblong.io import limits
from oblong.io.files import read_bytes

PLACEMENTS_FILE_NAME = "placements.json"
_VERSION = 1

type _Number = Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)]  # the bounds also exclude NaN
type _Side = Annotated[int, msgspec.Meta(gt=0)]


class _Entry(msgspec.Struct):
    matrix: list[tuple[_Number, _Number, _Number]]
    source: tuple[_Side, _Side]
    target: tuple[_Side, _Side]


def encode_placements_file(images: Iterable[tuple[str, Path, Placement]]) -> bytes:
    """Return the file's bytes. Each of `images` is (path in the export, source file, placement)."""
    entries = {
        name: {
            "original": str(source),
            "matrix": placement.matrix,
            "source": placement.source,
            "target": placement.target,
        }
        for name, source, placement in images
    }
    return json.dumps({"version": _VERSION, "images": entries}).encode()


def read_placements(path: str | os.PathLike[str]) -> dict[str, Placement]:
    """Return the `Placement` of each image that `oblong letterbox` wrote.

    `path` is the output directory, or its placements.json. The keys are paths relative to that directory, with
    forward slashes.
    """
    file = Path(path, PLACEMENTS_FILE_NAME) if Path(path).is_dir() else Path(path)
    text = read_bytes(file, limits.MAX_JSON_BYTES)
    try:
        document = json.loads(text)
        if document["version"] <= _VERSION:
            images = msgspec.convert(document["images"], dict[str, _Entry]).items()
            return {name: Placement.from_matrix(entry.matrix, entry.source, entry.target) for name, entry in images}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(file, f"is not a valid placements file ({error!r}); export the images again") from None
    raise FileError(file, "is from a later release of oblong; upgrade oblong to read it")
