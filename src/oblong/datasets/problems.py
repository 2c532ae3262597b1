"""Records of the defects found in a dataset and of the action taken for each."""

from typing import NamedTuple

from oblong.errors import FileError, escape_control_characters

OBJECT_SKIPPED = "The object was skipped."
IMAGE_EXCLUDED = "The image was excluded."


class Problem(NamedTuple):
    """One defect in a dataset.

    Attributes:
        kind: A short category, such as `unreadable image`.
        file: The file that has the defect.
        line: The line in `file`, counted from 1, or None.
        cause: A description of the defect.
        action: What the reader did about it.
    """

    kind: str
    file: str
    line: int | None
    cause: str
    action: str

    @classmethod
    def from_error(cls, error: FileError, kind: str, action: str) -> Problem:
        return cls(kind, error.file, error.line, error.cause, action)

    def __str__(self) -> str:
        return f"{FileError(self.file, self.cause, self.line)} {escape_control_characters(self.action)}"
