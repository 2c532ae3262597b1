"""Parsing of label files to rows of numbers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.builder import DatasetBuilder
from oblong.errors import FileError, quote_value
from oblong.geometry.ragged import Indices, Ragged, compute_offsets
from oblong.io import limits
from oblong.io.files import decode_text

_NUMERIC_BYTES = b"0123456789.-+eE \t\n"
_SEPARATORS = re.compile(r"[\s;|]+")
_LINE_END = re.compile(r"\r\n?|\n")
YOLO_ROW = re.compile(rb"(?m)^\W*\d+(?:\.0*)?(?:[ \t,;]+(?:[01]?\.\d+(?:e-?\d+)?|[01]\b)){4}")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?nan", re.ASCII | re.IGNORECASE)


class LabelRows(NamedTuple):
    """The rows of several label files: the numbers, the image index and the line number of each."""

    numbers: Ragged[NDArray[np.float64]]
    image_indices: Indices
    lines: Indices


def read_rows(builder: DatasetBuilder, files: Sequence[tuple[int, str]], class_ids: dict[str, int]) -> LabelRows:
    """Parse `files`, which are pairs of an image index and a path. A row may start with a name from `class_ids`.

    Only a file with non-numeric characters is normalized line by line.
    """

    def normalize_text(image_index: int, path: str, file_bytes: bytes) -> bytes:
        lines = []
        for line, text in enumerate(split_lines(file_bytes, path), 1):
            fields = split_fields(text)
            if fields and not _NUMBER.fullmatch(fields[0]) and fields[0] in class_ids:
                fields[0] = str(class_ids[fields[0]])
            if invalid_fields := [field for field in fields if not _NUMBER.fullmatch(field)]:
                error = FileError(path, f"{quote_value(invalid_fields[0])} is not a number", line)
                builder.drop_unparsed_object(image_index, "unreadable row", error)
            lines.append("" if invalid_fields else " ".join(fields))
        return "\n".join(lines).encode()

    texts = []
    for image_index, path in files:
        try:
            text = builder.scanner.read_bytes(path, limits.MAX_LABEL_BYTES)
            if text.translate(None, _NUMERIC_BYTES) and (text := text.replace(b"\r\n", b"\n")).translate(
                None, _NUMERIC_BYTES
            ):
                text = normalize_text(image_index, path, text)
        except FileError as error:
            builder.exclude_image(image_index, "unreadable label file", error)
            text = b""
        texts.append(text)
    image_indices = np.array([image_index for image_index, _ in files], np.int64)
    try:
        return _parse_texts(texts, image_indices)
    except ValueError:  # Numeric characters that are not a number, such as 0.5.5.
        return _parse_texts(
            [normalize_text(*file, text) for file, text in zip(files, texts, strict=True)], image_indices
        )


def split_lines(file_bytes: bytes, path: str) -> list[str]:
    if b"\0" in file_bytes:
        raise FileError(path, "is not UTF-8 text; save it as UTF-8")
    return _LINE_END.split(decode_text(file_bytes, path))


def split_fields(line: str) -> list[str]:
    """Split `line` at spaces, tabs, semicolons or commas. With another separator, a comma is a decimal mark."""
    line = line.partition("#")[0].replace("\N{MINUS SIGN}", "-").replace('"', "").replace("\ufeff", "").strip("\x1a")
    fields = [field for field in _SEPARATORS.split(line) if field]
    if len(fields) >= 5 and not any(field[0] == "," or field[-1] == "," for field in fields):
        return [field.replace(",", ".") for field in fields]
    line = " ".join(fields).rstrip(", ")
    return re.split(" ?, ?| ", line) if line else []


def has_numeric_rows(sample: bytes) -> bool:
    """Return whether a line near the start of `sample` is mostly numbers, as in a label file and unlike a caption."""
    rows = map(split_fields, sample[:4096].decode(errors="replace").splitlines()[:20])
    return any(sum(bool(_NUMBER.fullmatch(field)) for field in row) >= max(3, len(row) / 2) for row in rows)


def _parse_texts(texts: list[bytes], image_indices: Indices) -> LabelRows:
    """Parse whitespace-separated numbers, with one row for each non-empty line."""
    rows = [line.split() for line in b"\n".join(texts).split(b"\n")]
    lengths = np.array(list(map(len, rows)))
    lines = np.flatnonzero(lengths)
    first_lines = compute_offsets([text.count(b"\n") + 1 for text in texts])
    text_indices = first_lines.searchsorted(lines, "right") - 1
    numbers = np.array([*row for row in rows], np.float64)
    return LabelRows(
        Ragged(numbers, compute_offsets(lengths[lines])),
        image_indices[text_indices],
        lines - first_lines[text_indices] + 1,
    )
