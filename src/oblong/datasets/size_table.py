"""A CSV table of image sizes, as spreadsheets and scripts save it."""

import csv
import io
import logging
import re
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from oblong.datasets.csv_header import MAX_HEADER_LINE, detect_delimiter, normalize_column_name, split_cells
from oblong.errors import FileError, quote_value
from oblong.geometry.sizing import Sizes
from oblong.io import limits
from oblong.io.files import decode_text, read_bytes

_SIDE_NAME = re.compile(r"(?:image|img|original|orig|pixel)?(height|width|h|w)(?:in)?(?:px|pixels?)?")
_AGGREGATE_COLUMNS = frozenset(["count", "images", "frequency", "xmin", "x1", "bbox"])
_SUMMARY_LABELS = frozenset(["total", "totals", "grand total", "sum", "mean", "average"])
_INTEGER = re.compile(r"\+?(\d{1,9})(?:[.,]0*)?")
_EXPONENT = re.compile(r"\d(?:\.\d+)?e\+?0?\d")  # The notation of numpy.savetxt.
_GROUPED_INTEGER = re.compile(r"([1-9]\d{0,2})[.,'\u2019\s](\d{3})(?:[.,]0+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]000")
_TWO_NUMBERS = re.compile(r"\s*\d+[,;|\s]+\d+\s*")


def is_size_table(path: Path) -> bool:
    """Return whether `path` is a size table. A .txt file may be a list of images, so its first lines decide."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(2**14).splitlines()[:MAX_HEADER_LINE]
    return any(_detect_delimiter(line) or _TWO_NUMBERS.fullmatch(line) for line in lines)


def read_size_table(path: Path) -> Sizes:
    """Return the (N, 2) height and width in pixels from the table at `path`. Columns are found by name."""
    lines = io.StringIO(decode_text(read_bytes(path, limits.MAX_LIST_BYTES), path), newline=None)
    header_line, delimiter, names = _read_header(lines, path)
    height_column, width_column = (_find_column(names, side, path, header_line) for side in "hw")
    if ignored_columns := [name for name in names if normalize_column_name(name) in _AGGREGATE_COLUMNS]:
        cause = f"the column {ignored_columns[0]!r} is not read. Each row counts as one image"
        logging.getLogger("oblong").warning(FileError(path, cause))

    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    sides: list[int] = []
    try:
        for row in rows:
            if not _is_ignored_row(row, names):
                if len(row) <= max(height_column, width_column) or "".join(row[len(names) :]).strip():
                    raise ValueError(f"the row has {len(row)} cells, but the header has {len(names)}")
                if row[0].strip(" :").lower() in _SUMMARY_LABELS:
                    raise ValueError(f"the row {quote_value(row[0])} is a summary, not an image")
                sides += _parse_side(row[height_column]), _parse_side(row[width_column])
    except (ValueError, csv.Error) as error:
        raise FileError(path, f"{error}; correct or remove that row", header_line + rows.line_num) from None
    if not sides:
        raise FileError(path, "has no rows below its column names; add one for each image")
    return np.array(sides, np.int64).reshape(-1, 2)


def _read_header(lines: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """Consume `lines` through the header. Return its line number, its delimiter and the column names."""
    for number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
        if delimiter := _detect_delimiter(line):
            return number, delimiter, split_cells(line, delimiter)
        if _TWO_NUMBERS.fullmatch(line):
            break
    raise FileError(
        path,
        "has no header that names the width and height columns; add a header line such as `width,height`",
    )


def _detect_delimiter(line: str) -> str | None:
    """Return the delimiter that splits `line` into cells that name a height and a width, or None."""
    # A title such as "Width and height" is not a space-delimited header.
    delimiters = ",;\t|" if re.search(r"(?i),|\b(and|of|x|by)\b", line) else ",;\t| "
    return detect_delimiter(line, delimiters, lambda cells: {"h", "w"} <= set(map(_get_side_name, cells)))


def _get_side_name(name: str) -> str | None:
    return match[1][0] if (match := _SIDE_NAME.fullmatch(normalize_column_name(name))) else None


def _find_column(names: list[str], side: str, path: Path, line: int) -> int:
    indices = [index for index, name in enumerate(names) if _get_side_name(name) == side]
    if len(indices) > 1:
        column_names = " and ".join(quote_value(names[index]) for index in indices[:2])
        raise FileError(path, f"the columns {column_names} both name the same side; rename one of them", line)
    return indices[0]


def _is_ignored_row(row: list[str], names: list[str]) -> bool:
    """Return whether `row` is empty, a comment, or a repeat of the header `names`, as in concatenated tables."""
    text = "".join(row).strip(" \t\x1a\xa0")
    is_comment = text.startswith("#") and not (len(row) == len(names) and row[-1].strip().isdecimal())
    return not text or is_comment or list(map(normalize_column_name, row)) == list(map(normalize_column_name, names))


@lru_cache(2**14)
def _parse_side(cell: str) -> int:
    text = cell.strip().lower().removesuffix("px").strip()
    if _EXPONENT.fullmatch(text) and float(text).is_integer():
        text = str(int(float(text)))
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ValueError(f"{quote_value(cell)} may mean {text[:-4]} or {text[:-4]}000, so write it with digits only")
    match = _GROUPED_INTEGER.fullmatch(text) or _INTEGER.fullmatch(text)
    if not match or not 1 <= (side := int("".join(match.groups()))) <= limits.MAX_IMAGE_SIDE:
        raise ValueError(f"{quote_value(cell)} is not an integer pixel count from 1 to {limits.MAX_IMAGE_SIDE:,}")
    return side
