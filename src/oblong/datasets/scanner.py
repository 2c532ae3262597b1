"""Parallel scan of image headers, with problem and progress reporting."""

import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.problems import IMAGE_EXCLUDED, Problem
from oblong.errors import FileError
from oblong.io import image_headers, limits
from oblong.io.files import pread, read_at
from oblong.io.image_decoding import decode_image, make_decode_error
from oblong.io.orientation import ImageHeader

type ProgressCallback = Callable[[int, int], None]

_INVALID_HEADER = (0, 0, 0, 0, 0)
_CHUNK_SIZE = 256
_THREAD_COUNT = 16


def map_chunks[Item, Result](function: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function(chunk)` for consecutive chunks of `items`, in order.

    Threads contend for the GIL when the files are in the page cache. They start only after two consecutive chunks
    were I/O-bound, as on a cold disk or a network filesystem.
    """
    chunks = (items[start : start + _CHUNK_SIZE] for start in range(0, len(items), _CHUNK_SIZE))
    io_bound_count = 0
    for chunk in chunks:
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        result = function(chunk)
        is_io_bound = time.perf_counter() - wall_start > 3 * (time.thread_time() - cpu_start) + 0.01
        io_bound_count = io_bound_count + 1 if is_io_bound else 0
        yield result
        if io_bound_count == 2:
            with ThreadPoolExecutor(_THREAD_COUNT) as pool:
                yield from pool.map(function, chunks, buffersize=2 * _THREAD_COUNT)


class DatasetScanner(TrackedFilesystem):
    """A `TrackedFilesystem` that also collects problems and reports progress."""

    def __init__(self, progress: ProgressCallback | None = None) -> None:
        super().__init__()
        self.problems: list[Problem] = []
        self.progress = progress

    def report_problem(self, kind: str, file: object, cause: str, action: str, line: int | None = None) -> None:
        self.problems.append(Problem(kind, str(file), line, cause, action))

    def read_headers(self, paths: Sequence[str], action: str = IMAGE_EXCLUDED) -> NDArray[np.int64]:
        """Return the (N, 5) `ImageHeader` rows of `paths`. An unreadable image gives zeros and a problem."""
        values: list[int] = []
        for headers, errors in map_chunks(self._read_header_chunk, paths):
            values += chain.from_iterable(headers)
            self.problems += [Problem.from_error(error, "unreadable image", action) for error in errors]
            if self.progress:
                self.progress(len(values) // len(_INVALID_HEADER), len(paths))
        return np.array(values, np.int64).reshape(-1, len(_INVALID_HEADER))

    def _read_header_chunk(self, paths: Sequence[str]) -> tuple[list[ImageHeader], list[FileError]]:
        headers: list[ImageHeader] = []
        errors = []
        for path in paths:
            header = _INVALID_HEADER
            try:
                descriptor, file_size = self.open_file(path, limits.MAX_IMAGE_BYTES)
                try:
                    header = _read_header(descriptor, file_size)
                finally:
                    os.close(descriptor)
            except FileError as error:
                errors.append(error)
            except Exception as error:  # Decoders raise `OSError` too, but without an errno.
                errors.append(
                    self.make_read_error(path, error)
                    if isinstance(error, OSError) and error.errno
                    else make_decode_error(path, error)
                )
            headers.append(header)
        return headers, errors


def _read_header(descriptor: int, file_size: int) -> ImageHeader:
    """Read the header with minimal I/O. A file without its end marker is decoded, to detect truncation."""
    prefix = os.read(descriptor, 4096)
    while True:
        try:
            if prefix.startswith(image_headers.JPEG):
                header, scan_offset = image_headers.parse_jpeg_header(prefix)
                if pread(descriptor, 2, file_size - 2) == image_headers.JPEG_END:
                    return header
                # Phones append vendor data after the end marker.
                is_complete = image_headers.JPEG_END in read_at(descriptor, scan_offset, file_size - scan_offset)
            elif prefix.startswith(image_headers.PNG):
                tail = read_at(
                    descriptor,
                    max(file_size - image_headers.PNG_TAIL_BYTES, 0),
                    min(file_size, image_headers.PNG_TAIL_BYTES),
                )
                header, is_complete = image_headers.parse_png_header(prefix, tail), b"IEND" in tail
            else:
                os.lseek(descriptor, 0, os.SEEK_SET)
                with open(descriptor, "rb", closefd=False) as stream:
                    header = image_headers.read_other_header(stream)
                is_complete = not prefix.startswith(b"BM") or int.from_bytes(prefix[2:6], "little") <= file_size
            break
        except IndexError, struct.error:
            if len(longer_prefix := read_at(descriptor, 0, min(file_size, len(prefix) * 24))) <= len(prefix):
                raise
            prefix = longer_prefix
    if not is_complete:
        decode_image(read_at(descriptor, 0, file_size))
    return header
