"""DOTA oriented boxes: each line has four corners in pixels, a class name and a difficulty."""

from collections.abc import Sequence

from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.named_objects import NamedObject, add_named_objects
from oblong.datasets.formats.yolo.label_parser import split_fields, split_lines
from oblong.errors import FileError, quote_value
from oblong.io import limits


def is_dota(filesystem: TrackedFilesystem, files: Sequence[str]) -> bool:
    """Return whether most sampled rows have a name after eight numbers. Roboflow writes these to `labels` too."""
    lines = [*filesystem.sniff_file(file).decode(errors="replace").splitlines()[:5] for file in files[:20]]
    rows = [row for row in map(split_fields, lines) if len(row) > 4]
    named_rows = [row for row in rows if len(row) > 8 and row[8][:1].isalpha() and row[8].lower() != "nan"]
    return len(named_rows) * 2 > len(rows) or "labeltxt" in files[0].lower()


def add_dota_labels(builder: DatasetBuilder, files: Sequence[str | None]) -> None:
    """Fill `builder` from the label file of each image."""
    objects = [
        _read_objects(builder, index, file) if file and builder.headers[index, 0] else []
        for index, file in enumerate(files)
    ]
    add_named_objects(builder, files, objects)


def _read_objects(builder: DatasetBuilder, image_index: int, file: str) -> list[NamedObject]:
    try:
        lines = split_lines(builder.scanner.read_bytes(file, limits.MAX_LABEL_BYTES), file)
    except FileError as error:
        builder.exclude_image(image_index, "unreadable label file", error)
        return []
    objects = []
    for line, text in enumerate(lines, 1):
        if (fields := split_fields(text)) and not fields[0].startswith(("imagesource", "gsd", "acquisition")):
            try:
                name = _parse_name(fields[8:], builder.names or [])
                objects.append(NamedObject(line, name, polygons=[list(map(float, fields[:8]))]))
            except ValueError:
                cause = f"{quote_value(text)} is not eight numbers and a known class name"
                builder.drop_unparsed_object(image_index, "unreadable row", FileError(file, cause, line))
    return objects


def _parse_name(tokens: list[str], declared_names: list[str]) -> str:
    """Return the class name in `tokens`. Raise `ValueError` if it is empty or not among `declared_names`."""
    name = " ".join(tokens[:-1] if len(tokens) > 1 and tokens[-1].isdecimal() else tokens)
    if name and (not declared_names or name in declared_names):
        return name
    # Exporters replace spaces with hyphens.
    return declared_names[[declared.replace(" ", "-") for declared in declared_names].index(name)]
