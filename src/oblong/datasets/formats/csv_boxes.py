"""CSV tables with one box in each row, as TensorFlow's object detection scripts and Roboflow write them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.csv_header import MAX_HEADER_LINE, detect_delimiter, normalize_column_name, split_cells
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.base import DatasetFormat, DatasetSplits, DiscoveryContext, SplitReader
from oblong.datasets.formats.named_objects import NamedObject
from oblong.datasets.formats.per_image import ImageAnnotation, add_annotations
from oblong.datasets.image_lookup import ImageLocator, make_missing_images_error
from oblong.datasets.problems import IMAGE_EXCLUDED
from oblong.datasets.scanner import DatasetScanner
from oblong.datasets.size_mismatch import parse_number
from oblong.errors import EmptySplitError, FileError, quote_value
from oblong.io import limits

_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_COLUMN_NAMES = {
    "filename": ("filename", "file", "imagename", "imagepath", "image", "path", "frame", "imageid"),
    "class": ("class", "classname", "label", "category", "name", "classid"),
    **{corner: (corner, f"{corner[0]}{1 if corner.endswith('min') else 2}") for corner in _CORNERS},
    "width": ("imagewidth", "imgwidth", "width"),
    "height": ("imageheight", "imgheight", "height"),
    "split": ("split", "subset", "set"),
}
_RETINANET_COLUMNS = ["filename", *_CORNERS, "class"]
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_AMBIGUOUS_POINT = re.compile(r"[1-9]\.\d{3}")  # Locales that delimit with semicolons group thousands with points.


class _Layout(NamedTuple):
    """The number of lines before the first row, the delimiter, and the cells of the header."""

    header_lines: int
    delimiter: str
    header: list[str]


class CsvFormat(DatasetFormat):
    def list_splits(self, context: DiscoveryContext, path: str) -> DatasetSplits | None:
        """Return the splits in a `split` column, if it names the training split and another one."""
        layout = _sniff_layout(context.filesystem, path) if path.lower().endswith(_SUFFIXES) else None
        if not layout or "split" not in _find_columns(layout.header):
            return None
        rows = _iter_rows(context.filesystem.read_text(path, limits.MAX_LIST_BYTES), path)
        lines = {split_names.normalize_split(cells["split"]): line for line, cells, _, _ in rows}
        if "train" not in lines or len(lines) == 1:
            return None
        if "" in lines:
            raise FileError(path, "the row has no split; write train, val or test in every row", lines[""])
        return DatasetSplits.from_readers(
            path, {split: CsvReader(path, split, context.get_image_root(split), selects_rows=True) for split in lines}
        )

    def find_annotations(self, filesystem: TrackedFilesystem, directory: str) -> list[str]:
        return [
            file
            for file in split_names.list_annotation_files(filesystem, directory, _SUFFIXES)
            if _sniff_layout(filesystem, file)
        ]

    def detect(
        self, filesystem: TrackedFilesystem, path: str, split: str | None, image_root: str | None
    ) -> SplitReader | None:
        return CsvReader(path, split, image_root) if path.lower().endswith(_SUFFIXES) and os.path.isfile(path) else None


@dataclass(frozen=True)
class CsvReader(SplitReader):
    """With `selects_rows`, only the rows that have `split` in their `split` column are read."""

    file: str
    split: str | None
    image_root: str | None
    selects_rows: bool = False

    def read(self, scanner: DatasetScanner) -> DatasetBuilder:
        annotations = self._read_rows(scanner.read_text(self.file, limits.MAX_LIST_BYTES))
        if not (names := list(annotations)):
            raise EmptySplitError(self.file, "lists no images")
        locator = ImageLocator(scanner, by_stem=not split_names.is_image_file(names[0]))
        paths = locator.locate_images(names, os.path.dirname(self.file), self.split, self.image_root)
        if not any(paths):
            raise make_missing_images_error(self.file, names[0], self.image_root)
        by_path: dict[str, ImageAnnotation] = {}
        for (name, annotation), path in zip(annotations.items(), paths, strict=True):
            if path is None:
                scanner.report_problem("missing image", self.file, f"there is no {quote_value(name)}", IMAGE_EXCLUDED)
            elif (first := by_path.setdefault(path, annotation)) is not annotation:  # Another spelling of the name.
                first.objects += annotation.objects
                first.object_errors += annotation.object_errors
        builder = DatasetBuilder(scanner, self.file, sorted(by_path), requires_labels=self.split != "test")
        add_annotations(builder, [by_path[path] for path in builder.paths])
        return builder

    def _read_rows(self, text: str) -> dict[str, ImageAnnotation]:
        """Return the annotation of each image name. A row with only a name declares a background image."""
        annotations = dict[str, ImageAnnotation]()
        for line, cells, row, layout in _iter_rows(text, self.file):
            if self.selects_rows and split_names.normalize_split(cells["split"]) != self.split:
                continue
            if not (name := split_names.parse_path(cells["filename"])):
                raise FileError(self.file, "the row has no file name; fill it in for every row", line)
            if name not in annotations:
                size = parse_number(cells.get("height")), parse_number(cells.get("width"))
                annotations[name] = ImageAnnotation(self.file, name, size)
            try:
                if "".join(row[len(layout.header) :]).strip():
                    raise ValueError(f"the row has {len(row)} cells, but the table has {len(layout.header)} columns")
                if any(cells[column] for column in (*_CORNERS, "class")):
                    annotations[name].objects.append(_parse_object(cells, line, layout.delimiter))
            except ValueError as error:
                annotations[name].object_errors.append(FileError(self.file, str(error), line))
        return annotations


def _iter_rows(text: str, file: str) -> Iterator[tuple[int, dict[str, str], list[str], _Layout]]:
    """Yield the line number, the cells by column, all cells and the layout of each data row of `text`."""
    if not (layout := _detect_layout(text)):
        expected = "filename,class,xmin,ymin,xmax,ymax"
        raise FileError(file, f"is not a table of boxes; it needs a header with the columns `{expected}`")
    columns, header_names = _find_columns(layout.header), list(map(normalize_column_name, layout.header))
    if repeated := [name for name in columns if header_names.count(header_names[columns[name]]) > 1]:
        raise FileError(file, f"has two columns for {repeated[0]}; remove one", layout.header_lines)
    lines = islice(io.StringIO(text, newline=None), layout.header_lines, None)
    rows = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=False)
    try:
        for row in rows:
            content = "".join(row).strip(" \t\x1a\xa0")
            is_comment = content.startswith("#") and len(row) < len(layout.header)
            if content and not is_comment and list(map(normalize_column_name, row)) != header_names:
                cells = {name: row[index].strip() if index < len(row) else "" for name, index in columns.items()}
                yield layout.header_lines + rows.line_num, cells, row, layout
    except csv.Error as error:
        raise FileError(file, f"is not valid CSV: {error}", layout.header_lines + rows.line_num) from None


def _sniff_layout(filesystem: TrackedFilesystem, file: str) -> _Layout | None:
    return _detect_layout(filesystem.sniff_file(file).decode("utf-8-sig", "replace"))


def _detect_layout(text: str) -> _Layout | None:
    """Find the header. RetinaNet's tables, which have none, start with `image,xmin,ymin,xmax,ymax,class`."""
    for index, line in enumerate(islice(io.StringIO(text[: 2**17], newline=None), MAX_HEADER_LINE)):
        if delimiter := detect_delimiter(
            line, _DELIMITERS, lambda cells: _find_columns(cells).keys() >= set(_RETINANET_COLUMNS)
        ):
            return _Layout(index + 1, delimiter, split_cells(line, delimiter))
        if delimiter := detect_delimiter(line, _DELIMITERS, _is_retinanet_row):
            return _Layout(index, delimiter, _RETINANET_COLUMNS)
        # Rows under an unknown header may hold a width and a height in place of the second corner.
        if not line.startswith("#") and detect_delimiter(line, _DELIMITERS, lambda cells: sum(map(bool, cells)) > 4):
            return None
    return None


def _is_retinanet_row(cells: list[str]) -> bool:
    has_corners = all(re.fullmatch(r"[-+\d.,eE]*", cell.strip()) for cell in cells[1:5])
    return len(cells) >= 6 and not any(cells[6:]) and split_names.is_image_file(cells[0].strip()) and has_corners


def _find_columns(header: list[str]) -> dict[str, int]:
    """Return the index of each column of `_COLUMN_NAMES` that `header` has."""
    names = [normalize_column_name(cell).removesuffix("px") for cell in header]
    return {
        column: names.index(matches[0])
        for column, synonyms in _COLUMN_NAMES.items()
        if (matches := [name for name in synonyms if name in names])
    }


def _parse_object(cells: dict[str, str], line: int, delimiter: str) -> NamedObject:
    if not cells["class"]:
        raise ValueError("the row has no class")
    return NamedObject(
        line, cells["class"], [_parse_coordinate(column, cells[column], delimiter) for column in _CORNERS]
    )


def _parse_coordinate(column: str, cell: str, delimiter: str) -> float:
    """Parse a number with a decimal point or comma, and with spaces or apostrophes between thousands."""
    if _AMBIGUOUS_COMMA.fullmatch(cell) or (delimiter == ";" and _AMBIGUOUS_POINT.fullmatch(cell)):
        raise ValueError(f"{column} is {quote_value(cell)}, which is ambiguous; write it without a thousands separator")
    try:
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", unicodedata.normalize("NFKC", cell))
        return float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        raise ValueError(f"{column} is {quote_value(cell)}, which is not a number") from None
