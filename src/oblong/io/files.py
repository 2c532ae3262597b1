"""Bounded reads, atomic writes and the cache directory."""

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

lazy import platformdirs

from oblong.errors import FileError

# O_NONBLOCK keeps a named pipe from blocking, and O_BINARY disables newline translation on Windows.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def write_atomic(path: Path, content: bytes) -> None:
    """Write `content` to `path` through a temporary file, so that a reader never sees a partial file."""
    with open_atomic(path) as stream:
        stream.write(content)


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is hidden, so readers skip a file left by a killed process. The next attempt overwrites it.
    temporary_path = path.with_name(f".{path.name[:50]}{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    """Return the content of the regular file `path`, or raise `FileError` if it exceeds `max_bytes`."""
    try:
        descriptor, stat_result = open_regular_file(path, max_bytes)
        try:
            return read_at(descriptor, 0, stat_result.st_size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror})") from None


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


pread = getattr(os, "pread", _seek_and_read)  # Windows has no os.pread.


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    """Return `size` bytes from `offset`, or fewer at the end of the file."""
    data = pread(descriptor, size, offset)
    # One call returns at most 2 GiB, and less on some network filesystems.
    while len(data) < size and (chunk := pread(descriptor, size - len(data), offset + len(data))):
        data += chunk
    return data


def decode_text(data: bytes, path: object) -> str:
    """Decode the content of `path` as UTF-8 with an optional byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(path, "is not UTF-8 text; save it as UTF-8") from None


def open_regular_file(path: str | os.PathLike[str], max_bytes: int) -> tuple[int, os.stat_result]:
    """Open a regular file of at most `max_bytes`. Return its descriptor, which the caller closes, and its status."""
    try:
        descriptor = os.open(path, _READ_FLAGS)
    except ValueError:
        raise FileError(path, "is not a valid file name") from None
    stat_result = os.fstat(descriptor)
    if stat_result.st_size <= max_bytes and stat.S_ISREG(stat_result.st_mode):
        return descriptor, stat_result
    os.close(descriptor)
    if stat_result.st_size > max_bytes:
        raise FileError(path, f"has {stat_result.st_size:,} bytes, but the limit for this file type is {max_bytes:,}")
    raise FileError(path, "is not a regular file")


def get_cache_directory() -> Path:
    """Return `OBLONG_CACHE_DIR`, or else the user's cache directory. The directory may not exist."""
    return Path(os.environ.get("OBLONG_CACHE_DIR") or platformdirs.user_cache_dir("oblong")).expanduser().absolute()
