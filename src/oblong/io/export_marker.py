"""The marker file that identifies an incomplete export, so that it is never opened as a smaller dataset."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from oblong.errors import FileError

MARKER_FILE_NAME = "EXPORT-INCOMPLETE"


@contextmanager
def mark_incomplete(directories: Collection[Path]) -> Iterator[None]:
    """Create a marker in each of `directories`, and remove the markers only if the block succeeds."""
    markers = [directory / MARKER_FILE_NAME for directory in sorted(directories)]  # parents before children
    for marker in markers:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    yield
    for marker in reversed(markers):
        marker.unlink(missing_ok=True)


def validate_export_complete(source: Path) -> None:
    """Raise `FileError` if the directory `source`, or the directory of the file `source`, has a marker."""
    marker = (source if source.is_dir() else source.parent) / MARKER_FILE_NAME
    if marker.exists():
        raise FileError(
            marker,
            "marks an export that has not finished; run `oblong letterbox` again with --overwrite, or delete the "
            "exported files and this marker",
        )
