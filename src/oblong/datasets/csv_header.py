"""Detection of the header line and the delimiter of a CSV table."""

import csv
import re
from collections.abc import Callable
from functools import lru_cache

MAX_HEADER_LINE = 50
"""Spreadsheets put titles and empty rows above the header."""


def detect_delimiter(line: str, delimiters: str, is_header: Callable[[list[str]], bool]) -> str | None:
    """Return the first of `delimiters` that splits `line` into cells that `is_header` accepts, or None."""
    if len(line) >= 2**14:
        return None
    return next((delimiter for delimiter in delimiters if is_header(split_cells(line, delimiter))), None)


def split_cells(line: str, delimiter: str) -> list[str]:
    """Return the cells of a header `line`, which NumPy prefixes with `#`."""
    return next(csv.reader([line.lstrip("#")], delimiter=delimiter, skipinitialspace=True), [])


@lru_cache(2**14)
def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with letters and digits only."""
    return re.sub(r"[\W_]", "", name.lower())
