"""A table of Hugging Face's `datasets` library, read through Arrow so that no image is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy import datasets
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from oblong.datasets.box_formats import BOX_FORMATS, Boxes, BoxFormat, convert_to_corners, resolve_box_format
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.formats.memory import create_builder, start_numbered_objects, validate_image_classes
from oblong.datasets.formats.named_objects import resolve_class_ids
from oblong.errors import DatasetError, OptionError
from oblong.geometry.labels import Labels
from oblong.geometry.ragged import Indices, Polygons, Ragged, compute_offsets
from oblong.io.image_objects import ImageObject
from oblong.validation import validate_choice

_BOX_FIELDS = ("bbox", "bboxes", "box", "boxes")
_CLASS_FIELDS = ("category", "categories", "category_id", "label", "labels", "class", "classes", "class_id")
_CROWD_FIELDS = ("iscrowd", "is_crowd")
_POLYGON_FIELD = "segmentation"
_NON_CLASS_FIELDS = (*_BOX_FIELDS, *_CROWD_FIELDS, _POLYGON_FIELD, "id", "area")
_CLASS_DTYPES = ("int", "uint", "string", "large_string")


@dataclass(frozen=True, slots=True)
class TableOptions:
    """The keywords of `Dataset.from_huggingface`."""

    box_format: BoxFormat | None
    normalized: bool
    names: Sequence[str] | None
    image_column: str | None
    objects_column: str | None
    class_field: str | None
    channels: int | None


def read_table(table: Any, options: TableOptions) -> DatasetBuilder:
    """Validate the arguments of `Dataset.from_huggingface`, and return the table's images and labels in a builder."""
    if isinstance(table, Mapping):
        raise OptionError(f"table has the splits {list(table)}. Pass one of them, such as table['train'].")
    if not hasattr(table, "features") or not isinstance(table, datasets.Dataset):
        raise OptionError(f"table must be a datasets.Dataset, loaded without streaming, not {type(table).__name__}.")
    validate_choice("box_format", options.box_format, (*BOX_FORMATS, None))
    features, table = table.features, table.with_format("arrow")
    image_columns = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
    image_column = _select_name("image_column", options.image_column, features, image_columns or ["image"], "image")
    if isinstance(feature := features[image_column], dict) and not feature.keys() >= {"bytes", "path"}:
        raise OptionError(f"image_column={image_column!r} has the fields {list(feature)}. Pass a column of images.")
    objects_column = _find_objects_column(features, options.objects_column)
    get_image = partial(_get_image, table.select_columns(image_column))
    has_only_paths = all(isinstance(get_image(row), str) for row in range(len(table)))
    images = list(map(get_image, range(len(table)))) if has_only_paths else get_image
    builder = create_builder(images, options.names, options.channels, len(table))
    if objects_column:
        if {"height", "width"} <= {name for name, field in features.items() if _is_number(field)}:
            builder.declared_sizes = np.column_stack([_to_floats(table[name]) for name in ("height", "width")])
            builder.get_annotation_file = builder.paths.__getitem__
        _add_objects(builder, table[objects_column].combine_chunks(), features[objects_column], options)
    elif options.class_field or _list_class_fields(features):
        _add_image_classes(builder, table, options)
    return builder


def _get_image(rows: Any, index: int) -> ImageObject:
    """Return the local path of image `index`, or a view of its bytes. `rows` has only the image column."""
    cell = rows[index].column(0).chunk(0)
    if isinstance(cell, pa.StructArray) and not cell.null_count:
        image_bytes = cell.field("bytes")
        cell = cell.field("path") if image_bytes.null_count else image_bytes
    if type(cell) is not pa.BinaryArray or cell.null_count:
        return cell[0].as_py()
    # An Arrow scalar would copy the bytes, so the header scan would read the whole table from disk.
    _, offsets, values = cell.buffers()
    start, stop = np.frombuffer(offsets, np.int32, 2, 4 * cell.offset).tolist()
    return memoryview(values or b"")[start:stop]


def _select_name(
    option: str, requested: str | None, fields: Mapping[str, Any], candidates: Sequence[str], preferred: str = ""
) -> str:
    """Return `requested`, or else `preferred` or the only one of `candidates` that is in `fields`."""
    if requested is not None:
        validate_choice(option, requested, fields)
        return requested
    matches = [name for name in candidates if name in fields]
    if preferred not in matches and len(matches) != 1:
        raise OptionError(f"{option} cannot be determined from the table. Pass one of {matches or list(fields)}.")
    return preferred if preferred in matches else matches[0]


def _find_objects_column(features: Mapping[str, Any], requested: str | None) -> str | None:
    """Return the column with the boxes, or None if the table has no object annotations."""
    fields = {name: nested for name, feature in features.items() if isinstance(nested := _get_item(feature), dict)}
    candidates = [name for name, nested in fields.items() if nested.keys() & _BOX_FIELDS]
    if candidates or requested:
        name = _select_name("objects_column", requested, features, candidates, "objects")
        if name in candidates:
            return name
        unread_columns = [name]
    else:
        unread_columns = [name for name in features if name in ("objects", "annotations", *_BOX_FIELDS)]
    if unread_columns:
        raise OptionError(
            f"The column {unread_columns[0]!r} has no field named {' or '.join(_BOX_FIELDS)}. Use table.map to store "
            "objects={'bbox': [...], 'category': [...]}, or remove the column to use the images without labels."
        )
    return None


def _get_item(feature: Any) -> Any:
    """Return the feature inside any levels of lists."""
    while hasattr(feature, "feature"):
        feature = feature.feature
    return feature


def _is_number(feature: Any) -> bool:
    return isinstance(feature, datasets.Value) and feature.dtype.startswith(("int", "uint", "float"))


def _may_hold_classes(name: str, feature: Any) -> bool:
    return name not in _NON_CLASS_FIELDS and getattr(_get_item(feature), "dtype", "").startswith(_CLASS_DTYPES)


def _list_class_fields(fields: Mapping[str, Any]) -> list[str]:
    """Return the fields with a usual name for classes. `ClassLabel` fields are preferred, and may have any name."""
    named = [name for name in _CLASS_FIELDS if name in fields]
    labeled = [name for name, feature in fields.items() if isinstance(_get_item(feature), datasets.ClassLabel)]
    return [name for name in named if name in labeled] or named or labeled


def _add_objects(builder: DatasetBuilder, objects: Any, feature: Any, options: TableOptions) -> None:
    """Add `objects`, an Arrow array with a list of structs or a struct of lists for each image."""
    fields = _get_item(feature)
    box_field = next(name for name in _BOX_FIELDS if name in fields)
    box_values, counts = _flatten_field(objects, box_field)
    start_numbered_objects(builder, compute_offsets(counts))

    def get_values(name: str) -> Any:
        values, value_counts = _flatten_field(objects, name)
        for row in np.flatnonzero(value_counts != counts)[:1]:
            cause = f"{counts[row]} entries in {box_field!r} but {value_counts[row]} in {name!r}"
            raise DatasetError(f"Row {row} of the table has {cause}. Each object needs one of both.")
        return values

    classes = np.zeros(len(box_values), np.int64)
    # A table has one class only if no field could hold the classes.
    if (
        options.class_field
        or _list_class_fields(fields)
        or any(_may_hold_classes(name, fields[name]) for name in fields)
    ):
        class_field = _select_name("class_field", options.class_field, fields, _list_class_fields(fields))
        classes = _read_classes(builder, get_values(class_field), _get_item(fields[class_field]), class_field)
    crowd = np.zeros(len(box_values), bool)
    for name in fields.keys() & _CROWD_FIELDS:
        crowd |= _to_floats(get_values(name)) > 0
    scales = np.where(options.normalized, builder.sizes[builder.image_indices, ::-1], 1.0)
    polygons = None
    if _POLYGON_FIELD in fields and len(_flatten_field(objects, _POLYGON_FIELD)[0]):
        polygons = _read_polygons(builder, get_values(_POLYGON_FIELD), scales)
    boxes = _read_boxes(builder, box_values, scales, options)
    builder.set_labels(Labels(boxes.astype(np.float32), classes, crowd, polygons=polygons))


def _flatten_field(objects: Any, name: str) -> tuple[Any, Indices]:
    """Return the field `name` of all objects, and the (N,) object count of each image."""
    if pa.types.is_struct(objects.type):
        return _flatten_list(pc.struct_field(objects, name), name)
    structs, counts = _flatten_list(objects, name)
    return pc.struct_field(structs, name), counts


def _flatten_list(lists: Any, name: str) -> tuple[Any, Indices]:
    """Return the concatenation of an Arrow array of lists, and the length of each. A null list is empty."""
    lists = getattr(lists, "storage", lists)  # such as `datasets.Array2D`
    if pa.types.is_null(lists.type):
        return lists[:0], np.zeros(len(lists), np.int64)
    if not hasattr(lists.type, "value_field"):
        raise DatasetError(f"The field {name!r} has {lists.type} where a list is expected. Convert it with table.map.")
    return pc.list_flatten(lists), pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _to_floats(values: Any) -> Boxes:
    """Return an Arrow array of numbers as float64, with NaN for null."""
    try:
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        raise DatasetError(f"The table has {values.type} values where numbers are expected.") from None


def _read_boxes(builder: DatasetBuilder, box_values: Any, scales: Boxes, options: TableOptions) -> Boxes:
    """Return (N, 4) corners in pixels. `scales` is the (N, 2) factor for x and y."""
    coordinates, lengths = _flatten_list(box_values, "bbox")
    builder.drop_objects(lengths != 4, "invalid box", lambda row: f"has {lengths[row]} box values instead of 4")
    boxes = np.full((len(lengths), 4), np.nan)
    boxes[lengths == 4] = _to_floats(coordinates)[(lengths == 4).repeat(lengths)].reshape(-1, 4)
    is_usable = np.isfinite(boxes).all(axis=1) & builder.usable_images[builder.image_indices]
    if is_usable.any() and (np.median(boxes[is_usable].max(axis=1)) <= 1) != options.normalized:
        actual_unit = "pixels" if options.normalized else "normalized"
        raise OptionError(
            f"The table's boxes are {actual_unit}, such as {boxes[is_usable][0].round(4).tolist()}. "
            f"Pass normalized={not options.normalized}."
        )
    boxes *= np.tile(scales, 2)
    if options.normalized:
        builder.declared_sizes = None
    sizes = np.fmax(builder.sizes, 0.0 if builder.declared_sizes is None else builder.declared_sizes)
    box_format = resolve_box_format(boxes[is_usable], sizes[builder.image_indices[is_usable]], options.box_format)
    return convert_to_corners(boxes, box_format)


def _read_polygons(builder: DatasetBuilder, segmentations: Any, scales: Boxes) -> Polygons | None:
    """Return COCO polygons, which are flat lists of x and y, or None if no object has one."""
    parts, part_counts = _flatten_list(segmentations, _POLYGON_FIELD)
    if not len(parts):
        return None
    coordinates, lengths = _flatten_list(parts, _POLYGON_FIELD)
    object_rows = np.arange(len(part_counts)).repeat(part_counts)
    is_valid = (lengths % 2 == 0) & (lengths >= 6)
    has_invalid_part = np.bincount(object_rows[~is_valid & (lengths > 0)], minlength=len(part_counts)) > 0
    cause = "has a polygon with fewer than 3 points or an odd number of values"
    builder.report_objects(has_invalid_part, "invalid polygon", cause, "That polygon was skipped.")
    object_rows, point_counts = object_rows[is_valid], lengths[is_valid] // 2
    points = _to_floats(coordinates)[is_valid.repeat(lengths)].reshape(-1, 2) * scales[object_rows.repeat(point_counts)]
    part_offsets = compute_offsets(np.bincount(object_rows, minlength=len(part_counts)))
    return Ragged(Ragged(points.astype(np.float32), compute_offsets(point_counts)), part_offsets)


def _read_classes(builder: DatasetBuilder, values: Any, feature: Any, name: str) -> Indices:
    """Return the class id of each of `values`, with -1 for a missing one, and set `builder.names`."""
    if isinstance(feature, datasets.Value) and "string" in feature.dtype:
        texts = values.to_pylist()
        rows = [row for row, text in enumerate(texts) if text]
        classes = np.full(len(texts), -1)
        classes[rows] = resolve_class_ids(builder, [texts[row] for row in rows], lambda i: builder.get_origin(rows[i]))
        return classes
    numbers = np.nan_to_num(_to_floats(values), nan=-1)
    if (numbers % 1).any():
        raise DatasetError(f"The field {name!r} has values that are not integers. Select the classes with class_field.")
    if isinstance(feature, datasets.ClassLabel) and builder.names is None:
        builder.names = list(map(str, feature.names))
    return numbers.astype(np.int64)


def _add_image_classes(builder: DatasetBuilder, table: Any, options: TableOptions) -> None:
    name = _select_name("class_field", options.class_field, table.features, _list_class_fields(table.features))
    start_numbered_objects(builder, np.arange(len(table) + 1))
    classes = _read_classes(builder, table[name], table.features[name], name)
    start_numbered_objects(builder, np.zeros(len(table) + 1, np.int64))
    if (classes >= 0).any():  # the labels of a test split are all -1
        builder.image_classes = validate_image_classes(classes, builder, f"The column {name!r}")
