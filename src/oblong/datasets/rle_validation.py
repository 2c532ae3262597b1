"""Validation of run-length masks. pycocotools trusts its input, and overruns its buffers on a corrupt mask."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
lazy import cv2
lazy from pycocotools import mask as coco_mask

from oblong.array_types import Array
from oblong.datasets.builder import DatasetBuilder
from oblong.io.limits import MAX_IMAGE_PIXELS
from oblong.io.orientation import apply_exif_orientation
from oblong.jit import compile_if_large
lazy from oblong.geometry import rle


def drop_invalid_rles(builder: DatasetBuilder) -> None:
    """Remove each mask that is corrupt or differs in size from its image. The object keeps its box."""
    if (masks := builder.objects.rles) is None:
        return
    image_sizes = builder.sizes[builder.image_indices]
    mask_sizes = _get_mask_sizes(masks.values, masks.offsets)
    is_invalid = (masks.lengths > 0) & (mask_sizes != image_sizes).any(axis=1)

    def format_cause(row: int) -> str:
        (height, width), (image_height, image_width) = mask_sizes[row], image_sizes[row]
        mismatch = f"has a mask of {width} x {height} on an image of {image_width} x {image_height}"
        return mismatch if height else "has a corrupt mask"

    builder.report_objects(is_invalid, "unusable mask", format_cause, "Its box was kept.")
    if is_invalid.any():
        builder.objects = replace(builder.objects, rles=masks.filter_values(~is_invalid.repeat(masks.lengths)))


def compute_rle_box(packed_mask: NDArray[np.uint8]) -> Array | None:
    """Return the x, y, width and height of a mask in pixels, or None if the mask is corrupt."""
    return coco_mask.toBbox(rle.unpack(packed_mask)) if _is_valid(packed_mask) else None


def transform_rle(packed_mask: NDArray[np.uint8], orientation: int, size: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Apply the EXIF `orientation` to a mask, and resize it to `size` (height, width)."""
    if not _is_valid(packed_mask):
        return packed_mask
    mask = np.ascontiguousarray(apply_exif_orientation(rle.decode(packed_mask), orientation))
    return rle.pack(rle.encode(cv2.resize(mask, size[::-1].tolist(), interpolation=cv2.INTER_NEAREST_EXACT)))


def compress_counts(counts: NDArray[np.float64]) -> bytes:
    """Return run lengths in COCO's compressed form, or an empty string if they are invalid."""
    if not len(counts) or not counts.min() >= 0 or counts.sum() > MAX_IMAGE_PIXELS:
        return b""
    # pycocotools allocates six bytes a run and none for the terminator. A run of 2**24 pixels needs six or seven, so
    # empty runs, which need fewer, are appended to keep it within its buffer.
    lengths = np.append(counts, np.zeros(8)) if counts.max() >= 2**24 else counts
    return coco_mask.frPyObjects({"counts": lengths, "size": [1, 1]}, 1, 1)["counts"]


def _is_valid(packed_mask: NDArray[np.uint8]) -> bool:
    return bool(_get_mask_sizes(packed_mask, np.array([0, len(packed_mask)]))[0, 0])


def _get_mask_sizes(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    sizes = np.zeros((len(offsets) - 1, 2), np.int64)
    compile_if_large(_measure_masks, len(text))(text, offsets, sizes)
    return sizes


def _measure_masks(text: Array, offsets: Array, sizes: Array) -> None:
    """Write the (height, width) of each mask whose runs cover it exactly to `sizes`.

    A run is encoded as five bits a character, lowest first, offset by "0". Bit 5 is the continuation flag, and bit 4 of
    the last character is the sign. From the fourth run on, the value is the difference from the second-last run.
    """
    for row in range(len(sizes)):
        offset, end = offsets[row], offsets[row + 1]
        height = width = 0
        for _ in range(2):
            height, width = width, 0
            while offset < end and 48 <= text[offset] <= 57 and width <= MAX_IMAGE_PIXELS:
                width = width * 10 + np.int64(text[offset]).item() - 48
                offset += 1
            if offset == end or text[offset] != 32 or width > MAX_IMAGE_PIXELS:
                offset, width = end, 0
                break
            offset += 1
        total = run_count = run = shift = second_last_run = last_run = 0
        while offset < end and 48 <= text[offset] < 112 and shift < 35:
            code = np.int64(text[offset]).item() - 48
            run |= (code & 31) << shift
            shift += 5
            if code < 32:
                run += (second_last_run if run_count > 2 else 0) - ((code >> 4) << shift)
                if run < 0 or run > MAX_IMAGE_PIXELS:
                    break
                total, run_count, second_last_run, last_run = total + run, run_count + 1, last_run, run
                run = shift = 0
            offset += 1
        if offset == end and shift == 0 and 0 < total == height * width <= MAX_IMAGE_PIXELS:
            sizes[row, 0], sizes[row, 1] = height, width
