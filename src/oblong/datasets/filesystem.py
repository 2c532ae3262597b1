"""File and directory access that records what it read, so that later changes can be detected."""

import mmap
import operator
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from oblong.errors import FileError
from oblong.io import limits
from oblong.io.files import decode_text, open_regular_file, read_at

# The change time detects a replacement that preserves the size and the modification time.
_get_stat_fields = operator.attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")
_SNIFF_BYTES = 2**16
_IGNORED_NAMES = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN"}


def normalize_filename(name: str) -> str:
    """Return `name` as Windows and macOS compare it: without letter case, and with composed accents."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def get_stat_hash(path: str) -> int:
    """Return a hash that changes with the file at `path`, or 0 if there is no such file."""
    try:
        return hash(_get_stat_fields(os.stat(path)))
    except OSError, ValueError:
        return 0


def get_stat_hashes(paths: Sequence[str]) -> list[int]:
    try:
        return list(map(hash, map(_get_stat_fields, map(os.stat, paths))))
    except OSError, ValueError:
        return list(map(get_stat_hash, paths))


def get_descriptor_stat_hash(path: str) -> int:
    """Return `get_stat_hash` as the scan records it, from an open descriptor.

    On Windows the two differ: `os.stat` gives the creation time as `st_ctime`, and `os.fstat` the change time.
    """
    try:
        descriptor, stat_result = open_regular_file(path, limits.MAX_JSON_BYTES)
    except OSError, FileError:
        return 0
    os.close(descriptor)
    return hash(_get_stat_fields(stat_result))


def is_visible(name: str) -> bool:
    """Return whether a directory entry may belong to a dataset, unlike hidden files and system directories."""
    return name[0] != "." and name not in _IGNORED_NAMES


@dataclass
class DirectoryListing:
    """The entries of a directory. `files` and `directories` are sorted and omit hidden entries."""

    entries: list[str]
    files: list[str]
    directories: list[str]

    @cached_property
    def _exact_names(self) -> set[str]:
        return set(self.entries)

    @cached_property
    def _normalized_names(self) -> dict[str, str]:
        return {normalize_filename(name): name for name in sorted(self.entries)}

    def find_entry(self, name: str) -> str | None:
        """Return the entry that matches `name`, in its spelling on disk."""
        return name if name in self._exact_names else self._normalized_names.get(normalize_filename(name))


class TrackedFilesystem:
    """Reads files and directories, and records the state of each one."""

    def __init__(self) -> None:
        self.listings: dict[str, DirectoryListing] = {}
        self.stat_hashes: dict[str, int] = {}
        self.latest_ctime = 0.0
        self.has_transient_error = False  # For example, an unreachable network filesystem.

    def list_directory(self, directory: str) -> DirectoryListing:
        """Return the cached listing of `directory`. A missing directory is empty."""
        if directory not in self.listings:
            entries, files, directories = [], list[str](), list[str]()
            try:
                with os.scandir(directory) as iterator:
                    for entry in iterator:
                        entries.append(name := entry.name)
                        if is_visible(name):
                            is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                            (directories if is_directory else files).append(name)
            except FileNotFoundError, NotADirectoryError, ValueError:
                pass
            except OSError:
                self.has_transient_error = True
            self.listings[directory] = DirectoryListing(entries, sorted(files), sorted(directories))
        return self.listings[directory]

    def walk(self, directory: str, _ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
        """Yield each directory under `directory` with its files. Links are followed unless they form a cycle."""
        if (real_path := os.path.realpath(directory)) in _ancestors:
            return
        if len(_ancestors) > limits.MAX_NESTING_DEPTH:
            raise FileError(directory, f"exceeds the limit of {limits.MAX_NESTING_DEPTH} nested directories")
        if not os.access(directory, os.R_OK):
            raise FileError(directory, "cannot be read; change its permissions or move it out of the dataset")
        yield directory, self.list_directory(directory).files
        for name in self.list_directory(directory).directories:
            yield from self.walk(os.path.join(directory, name), (*_ancestors, real_path))

    def find_path(self, base: str, relative_path: str) -> str | None:
        """Return the existing path at `relative_path` from `base`, ignoring letter case if necessary, or None."""
        path = os.path.normpath(os.path.join(base, relative_path))
        if os.path.exists(path):
            if not os.path.isdir(path):
                self.track_file(path)
            return path
        self.track_file(path)
        parent, name = os.path.split(path)
        directory = self.find_path(parent, "") if name and path.count(os.sep) <= limits.MAX_NESTING_DEPTH else None
        actual_name = directory and self.list_directory(directory).find_entry(name)
        return os.path.join(directory, actual_name) if directory and actual_name else None

    def track_file(self, path: str) -> None:
        self.stat_hashes[path] = get_stat_hash(path)

    def open_file(self, path: str, max_bytes: int) -> tuple[int, int]:
        """Return a descriptor, which the caller closes, and the file size in bytes."""
        try:
            descriptor, stat_result = open_regular_file(path, max_bytes)
        except FileError:
            self.track_file(path)
            raise
        self.stat_hashes[path] = hash(_get_stat_fields(stat_result))
        if stat_result.st_ctime > self.latest_ctime:
            self.latest_ctime = stat_result.st_ctime
        return descriptor, stat_result.st_size

    def read_bytes(self, path: str, max_bytes: int) -> bytes:
        try:
            descriptor, size = self.open_file(path, max_bytes)
            try:
                return read_at(descriptor, 0, size)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self.make_read_error(path, error) from None

    def map_bytes(self, path: str, max_bytes: int) -> memoryview:
        """Return the content of `path` without copying it. Copying a large file takes longer than parsing it."""
        try:
            descriptor, size = self.open_file(path, max_bytes)
            with open(descriptor, "rb") as stream:
                return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if size > 2**26 else stream.read())
        except OSError as error:
            raise self.make_read_error(path, error) from None

    def sniff_file(self, path: str, default: bytes = b"") -> bytes:
        """Return the start and the end of `path` for format detection, or `default` if it is unreadable.

        Null bytes are removed, so that a UTF-16 file is detected and its reader can name the encoding.
        """
        try:
            descriptor, size = self.open_file(path, limits.MAX_JSON_BYTES)
            with open(descriptor, "rb") as stream:
                head = stream.read(_SNIFF_BYTES)
                stream.seek(max(size - _SNIFF_BYTES, len(head)))
                return (head + stream.read(_SNIFF_BYTES)).replace(b"\0", b"")
        except OSError, FileError:
            return default

    def read_text(self, path: str, max_bytes: int) -> str:
        return decode_text(self.read_bytes(path, max_bytes), path)

    def read_path_list(self, path: str) -> list[str]:
        """Return the lines of a list of files. Bytes that are not UTF-8 are kept, as they are in file names."""
        if b"\0" in (file_bytes := self.read_bytes(path, limits.MAX_LIST_BYTES)):
            raise FileError(path, "is not UTF-8 text; save it as UTF-8")
        return file_bytes.decode("utf-8-sig", "surrogateescape").splitlines()

    def make_read_error(self, path: str, error: OSError) -> FileError:
        self.track_file(path)
        self.has_transient_error |= not isinstance(error, FileNotFoundError)
        return FileError(path, f"cannot be read ({error.strerror})")
