"""Reusable memory for batches."""

import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array

type Allocator = Callable[[int], NDArray[np.uint8]]
"""Returns a writable, contiguous, one-dimensional array with the given number of bytes."""


class BufferPool:
    """Reuses a buffer once nothing refers to it, because page faults on new memory cost a third of the render time."""

    def __init__(self, buffer_bytes: int, max_free_count: int, allocator: Allocator | None) -> None:
        self._buffer_bytes, self._allocator = buffer_bytes, allocator or (lambda size: np.empty(size, np.uint8))
        self._free_buffers: deque[NDArray[np.uint8]] = deque(maxlen=max_free_count)

    def acquire(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        """Return an uninitialized array of at most `buffer_bytes`."""
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = self._allocator(self._buffer_bytes)
        # The memoryview makes `array` the base of every view and tensor, so it is finalized after the last of them.
        array = np.frombuffer(buffer.data, dtype, math.prod(shape))
        weakref.finalize(array, self._free_buffers.append, buffer).atexit = False
        return array.reshape(shape)
