"""COCO's run-length encoded (RLE) masks: their packed format, and their conversion to polygons."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from oblong.array_types import Array
from oblong.geometry.ragged import Indices, Polygons, Ragged

type _Parts = Ragged[NDArray[np.float32]]

_MAX_CACHE_BYTES = 512 << 20
_CACHE_ENTRY_OVERHEAD_BYTES = 500
_MAX_BRIDGE_COMPARISONS = 1 << 20
_MIN_BRIDGE_CANDIDATES = 64


class _PolygonCache:
    """The traced polygons of packed masks, shared by all threads. It is cleared when it exceeds `_MAX_CACHE_BYTES`."""

    def __init__(self) -> None:
        self._entries: dict[bytes, _Parts] = {}
        self._byte_count = 0

    def get_or_trace(self, row: NDArray[np.uint8]) -> _Parts:
        if (parts := self._entries.get(key := row.tobytes())) is None:
            parts = Ragged.from_rows(_trace_contours(unpack(row)), np.zeros((0, 2), np.float32))
            if self._byte_count > _MAX_CACHE_BYTES:
                self._entries, self._byte_count = {}, 0
            self._entries[key] = parts
            self._byte_count += len(key) + parts.values.nbytes + parts.offsets.nbytes + _CACHE_ENTRY_OVERHEAD_BYTES
        return parts


_POLYGON_CACHE = _PolygonCache()


def encode(mask: Array) -> dict[str, Any]:
    """Encode an (H, W) mask as COCO's compressed RLE."""
    return dict(coco_mask.encode(np.asfortranarray(mask != 0, np.uint8)))


def pack(compressed: dict[str, Any]) -> NDArray[np.uint8]:
    """Serialize a compressed RLE, whose `counts` are bytes, as one row of `Labels.rles`."""
    return np.frombuffer(b"%d %d %b" % (*compressed["size"], compressed["counts"]), np.uint8)


def unpack(row: NDArray[np.uint8]) -> Any:
    """Return the compressed RLE of a row from `pack`."""
    height, width, counts = row.tobytes().split(b" ", 2)
    return {"size": [int(height), int(width)], "counts": counts}


def decode(row: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a row from `pack` as an (H, W) mask of 0 and 1."""
    return coco_mask.decode(unpack(row))


def convert_to_polygons(rles: Ragged[NDArray[np.uint8]], polygons: Polygons | None) -> Polygons:
    """Return the traced polygons of each object that has a mask, and its entry in `polygons` otherwise."""
    empty_points = np.zeros((0, 2), np.float32)
    if polygons is None:
        polygons = Ragged(Ragged.from_rows([], empty_points), np.zeros_like(rles.offsets))
    masked = np.flatnonzero(rles.lengths)
    if not len(masked):
        return polygons
    traced = [_POLYGON_CACHE.get_or_trace(rles[row]) for row in masked]
    order = np.arange(len(rles))
    order[masked] = len(rles) + np.arange(len(masked))
    return Ragged.concatenate([polygons, Ragged.from_rows(traced, traced[0][:0])])[order]


def _parse_run_lengths(counts: bytes) -> Indices:
    """Return the run lengths of a valid compressed `counts` string.

    A character holds five bits of a number, lowest first, and a continuation bit. The number's top bit is its sign.
    From the fourth run on, the number is the difference from the run two positions earlier.
    """
    codes = np.frombuffer(counts, np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    starts = np.append(0, ends[:-1] + 1)
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(ends + 1 - starts))
    lengths = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[ends] >> 4) << (shifts[ends] + 5))
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths


def _decode_bounding_box(compressed: Any) -> tuple[Array, int, int]:
    """Decode only the bounding box of a non-empty mask, and return its pixels, left and top."""
    left, top, width, height = coco_mask.toBbox(compressed).astype(int).tolist()
    columns, rows = np.divmod(_parse_run_lengths(compressed["counts"]).cumsum(), compressed["size"][0])
    run_ends = ((columns - left) * height + (rows - top).clip(0, height)).clip(0, width * height)
    run_values = (np.arange(len(run_ends)) % 2).astype(np.uint8)
    return cv2.transpose(run_values.repeat(np.diff(run_ends, prepend=0)).reshape(width, height)), left, top


def _trace_contours(compressed: Any) -> list[NDArray[np.float32]]:
    if not coco_mask.area(compressed):
        return []
    crop, left, top = _decode_bounding_box(compressed)
    # Contours pass through the centers of border pixels. At twice the size, those round to the outer pixel corners.
    doubled = cv2.resize(crop, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [((contour[:, 0] + 1) // 2 + (left, top)).astype(np.float32) for contour in contours]
    parents = hierarchy[0, :, 3].tolist()
    holes: dict[int, list[NDArray[np.float32]]] = {ring: [] for ring, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            holes[parent].append(ring)
    return [bridge_contours(rings[outer], inner) for outer, inner in holes.items()]


def bridge_contours(outer: NDArray[np.float32], holes: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Join `outer` and `holes` (or other parts) into one polygon, by zero-width bridges from nearby vertices."""
    # Any vertex gives the same filled region, so a large polygon searches a subsample to stay linear in time.
    candidate_count = max(_MAX_BRIDGE_COMPARISONS // max(len(holes), 1), _MIN_BRIDGE_CANDIDATES)
    step = max(len(outer) // candidate_count, 1)
    bridges = sorted(
        (step * int(np.abs(outer[::step] - hole[0]).sum(1).argmin()), index) for index, hole in enumerate(holes)
    )
    pieces, start = [], 0
    for vertex, hole_index in bridges:
        pieces += [outer[start : vertex + 1], holes[hole_index], holes[hole_index][:1]]
        start = vertex
    return np.concatenate([*pieces, outer[start:]])
