"""Decoded samples in one memory-mapped file, shared by ranks and by later runs."""

import logging
import mmap
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from oblong.array_types import Array
from oblong.geometry.ragged import compute_offsets
from oblong.loading.image_source import ImageSource
from oblong.planning.resume_state import compute_digest

type _FileStatus = tuple[int, int, int]

_LOG = logging.getLogger("oblong")
_HEADER = struct.Struct("<qqqI4x")  # the image file's size, mtime and ctime, and the CRC-32 of the pixels
_MIN_FREE_BYTES = 2 << 30
_FULL_DISK_CAUSE = f"less than {_MIN_FREE_BYTES >> 30} GiB would remain free"
_FULL_DISK_FIX = "Uncached images are decoded in every epoch. Free disk space, or set OBLONG_CACHE_DIR to another disk."
_FORMAT_VERSION = 2


class DiskCache:
    """Each sample has a fixed offset in a sparse file. Writers need no lock, because all write the same bytes.

    An entry is valid only if its header matches both the image file and the pixels, so a stale, corrupt or partly
    written entry is a cache miss. Images that are not files have no status, so their content is part of the file name.
    """

    def __init__(self, source: ImageSource, directory: Path) -> None:
        self._source, self._offsets = source, compute_offsets(_HEADER.size + -(-source.byte_counts // 8) * 8)
        settings = (
            _FORMAT_VERSION,
            cv2.__version__,
            source.channels,
            source.dtype,
            source.is_reduced,
            source.is_semantic,
            source.value_range,
            None if source.memory_images is None else source.memory_images.compute_content_digest(),
        )
        paths = b"\0".join(os.fsencode(path or "") for path in source.paths)
        digest = compute_digest(repr(settings).encode(), paths, source.cached_sizes)
        self.path = directory / f"{digest}.pixels"
        self._is_verified, self._is_writable = np.zeros(len(source.paths), bool), True
        self._mapping: mmap.mmap | None = None
        try:
            self._mapping = self._map_file()
        except OSError as error:
            self._disable_writes(error)

    def get_image(self, index: int) -> Array | None:
        """Return a read-only (H, W, C) view of sample `index`, or None on a cache miss."""
        if (path := self._get_source_path(index)) is None:
            return None
        shape, offset = (*self._source.cached_sizes[index].tolist(), self._source.channels), int(self._offsets[index])
        image = np.ndarray(shape, self._source.dtype, self._mapping, offset + _HEADER.size)
        if not self._is_verified[index]:
            try:
                # Do not read the header through the mapping: on a full disk, accessing a hole can raise SIGBUS.
                with self.path.open("rb") as file:
                    file.seek(offset)
                    header = file.read(_HEADER.size)
                self._is_verified[index] = any(header) and header == _pack_header(self._get_status(path), image)
            except OSError:
                return None
        return image if self._is_verified[index] else None

    def decode_and_store(self, index: int) -> Array:
        """Return the decoded sample `index`, and store it unless the disk is full."""
        if not self._is_writable or (path := self._get_source_path(index)) is None:
            return self._source.read_sample(index)
        try:
            # The status precedes the decoding, so that an entry never matches a file that replaced its source.
            file_status = self._get_status(path, _stat_unambiguously)
        except OSError:
            return self._source.read_sample(index)  # raises the error that names the file
        image = self._source.read_sample(index)
        try:
            if self._get_usable_bytes() < image.nbytes:
                raise OSError(_FULL_DISK_CAUSE)
            with self.path.open("r+b") as file:
                for offset, content in ((_HEADER.size, image.data), (0, _pack_header(file_status, image))):
                    file.seek(int(self._offsets[index]) + offset)
                    file.write(content)
        except OSError as error:
            self._disable_writes(error)
        return image

    def _map_file(self) -> mmap.mmap:
        """Extend the file as far as the free space allows, because not every file system has sparse files."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)  # the images may be private
        with FileLock(self.path.with_suffix(".lock")), self.path.open("r+b") as file:
            old_size, full_size = self.path.stat().st_size, int(self._offsets[-1])
            size = min(old_size + self._get_usable_bytes(), full_size)
            if not size:
                raise OSError(_FULL_DISK_CAUSE)
            if size > old_size:
                file.truncate(size)
            if size < full_size:
                message = "The disk cache %s is limited to %.1f of %.1f GB by the free space. %s"
                _LOG.warning(message, self.path, size / 1e9, full_size / 1e9, _FULL_DISK_FIX)
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)

    def _get_usable_bytes(self) -> int:
        return max(shutil.disk_usage(self.path).free - _MIN_FREE_BYTES, 0)

    def _get_source_path(self, index: int) -> Path | None:
        """Return the file of sample `index`, or None if it has none or its entry is beyond the end of the cache."""
        if self._mapping is None or self._offsets[index + 1] > len(self._mapping):
            return None
        return self._source.paths[index]

    def _get_status(self, path: Path, stat: Callable[[Path], os.stat_result] = os.stat) -> _FileStatus:
        if self._source.memory_images is not None:
            return -1, 0, 0  # a header of zeros means that the entry is empty
        status = stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _disable_writes(self, error: OSError) -> None:
        if self._is_writable:
            self._is_writable = False
            _LOG.warning("The disk cache %s cannot be written (%s). %s", self.path, error, _FULL_DISK_FIX)


def _stat_unambiguously(path: Path) -> os.stat_result:
    """Return a status that any later change of the file alters. A file that has just changed needs a short wait."""
    file_status = path.stat()
    resolution_seconds = 2 if file_status.st_mtime.is_integer() and file_status.st_ctime.is_integer() else 0.02
    if abs(age_seconds := time.time() - max(file_status.st_mtime, file_status.st_ctime)) < resolution_seconds:
        time.sleep(resolution_seconds - age_seconds)
    return file_status


def _pack_header(file_status: _FileStatus, image: Array) -> bytes:
    return _HEADER.pack(*file_status, zlib.crc32(image.data))
