"""Conversion between 8-bit and 16-bit pixels, with an optional range of 16-bit values."""

from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike
lazy import cv2

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.validation import validate_int

type ValueRange = tuple[int, int]
"""The 16-bit values (low, high) that map to 0 and to the maximum of the output dtype."""

MAX_VALUE = 65535


def validate_value_range(value_range: object) -> ValueRange | None:
    """Return `value_range` as a tuple of two built-in integers, or None if it is None."""
    if value_range is None:
        return None
    bounds = value_range.tolist() if isinstance(value_range, np.ndarray) else value_range
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise OptionError(f"value_range must be a pair (low, high) such as (0, 4095), not {value_range!r}.")
    low, high = (int(bound) if isinstance(bound, float) and bound.is_integer() else bound for bound in bounds)
    low = validate_int("The low end of value_range", low, 0, MAX_VALUE - 1)
    return low, validate_int("The high end of value_range", high, low + 1, MAX_VALUE)


def convert_depth(pixels: Array, dtype: DTypeLike, value_range: ValueRange | None = None) -> Array:
    """Return uint8 or uint16 `pixels` as `dtype`. `value_range` applies to uint16 pixels only, and clips them."""
    if pixels.dtype == np.uint8:
        return pixels if pixels.dtype == dtype else pixels * np.uint16(257)
    if value_range is not None:
        table = _build_lookup_table(value_range, np.dtype(dtype))
        return cv2.LUT(pixels.reshape(len(pixels), -1), table).reshape(pixels.shape)
    if pixels.dtype == dtype:
        return pixels
    return cv2.convertScaleAbs(pixels.reshape(len(pixels), -1), alpha=1 / 257).reshape(pixels.shape)


@lru_cache(maxsize=8)
def _build_lookup_table(value_range: ValueRange, dtype: np.dtype[np.unsignedinteger]) -> Array:
    low, high = value_range
    return np.rint((np.arange(MAX_VALUE + 1).clip(low, high) - low) * np.iinfo(dtype).max / (high - low)).astype(dtype)
