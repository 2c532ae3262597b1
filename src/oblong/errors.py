"""Exception classes, and the escaping of user text in their messages."""


class OblongError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


class OptionError(OblongError, ValueError):
    """An argument or setting is invalid."""


class DatasetError(OblongError, ValueError):
    """A dataset or one of its files cannot be read."""


class MissingExtraError(OblongError, ImportError):
    """An optional dependency is not installed."""


class FileError(DatasetError):
    """One file is invalid. A reader that can continue without the file records it as a `Problem`."""

    def __init__(self, file: object, cause: str, line: int | None = None) -> None:
        super().__init__(file, cause, line)
        self.file, self.cause, self.line = str(file), cause.rstrip("."), line

    def __str__(self) -> str:
        location = self.file if self.line is None else f"{self.file}, line {self.line}"
        return escape_control_characters(f"{location}: {self.cause}.")


class EmptySplitError(FileError):
    """A split that exists but has no images."""


def escape_control_characters(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that a name cannot inject terminal escape codes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quote_value(value: object) -> str:
    """Return the `repr` of `value`, truncated to 80 characters, for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
