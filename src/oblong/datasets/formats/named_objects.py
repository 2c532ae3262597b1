"""Objects whose classes are written as names, as in Pascal VOC, DOTA, LabelMe and CSV."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oblong.datasets.builder import DatasetBuilder, OriginGetter
from oblong.datasets.formats.class_names import merge_spellings
from oblong.errors import quote_value
from oblong.geometry.labels import Labels, Polygons, compute_polygon_boxes
from oblong.geometry.ragged import Indices, Ragged, compute_offsets


class NamedObject(NamedTuple):
    """One object, in pixels. Each of `polygons` is `x1, y1, x2, y2, ...`, and their bounds replace `box`."""

    line: int | None
    name: str
    box: Sequence[float] = (0, 0, 0, 0)
    polygons: Sequence[Sequence[float]] = ()
    is_crowd: bool = False


def add_named_objects(
    builder: DatasetBuilder, files: Sequence[str | None], objects_by_image: Sequence[Sequence[NamedObject]]
) -> None:
    """Add each image's objects, read from its entry in `files`. Names not in `builder.names` are appended, sorted."""
    objects = [*image_objects for image_objects in objects_by_image]
    image_indices = np.arange(len(files)).repeat(list(map(len, objects_by_image)))
    builder.start_objects(image_indices, lambda row: (str(files[image_indices[row]]), objects[row].line, "the object"))
    classes = resolve_class_ids(builder, [entry.name for entry in objects], builder.get_origin)
    polygons: Polygons | None = None
    with np.errstate(over="ignore"):  # A value that overflows float32 becomes infinite, and is reported later.
        boxes = np.array([entry.box for entry in objects], np.float32).reshape(-1, 4)
        if parts := [*entry.polygons for entry in objects]:
            points = np.array([*part for part in parts], np.float32).reshape(-1, 2)
            part_offsets = compute_offsets([len(entry.polygons) for entry in objects])
            polygons = Ragged(Ragged(points, compute_offsets([len(part) // 2 for part in parts])), part_offsets)
            boxes = np.where(polygons.lengths[:, None] > 0, compute_polygon_boxes(polygons), boxes)
    builder.set_labels(Labels(boxes, classes, np.array([entry.is_crowd for entry in objects], bool), polygons=polygons))


def resolve_class_ids(builder: DatasetBuilder, object_names: list[str], get_origin: OriginGetter) -> Indices:
    """Return the class id of each of `object_names`, and add the new names to `builder.names`."""
    if builder.names is None:
        builder.name_source = "free text"
    declared_names = list(dict.fromkeys(builder.names or []))
    class_names = merge_spellings(object_names, declared_names)
    builder.names = declared_names + sorted(set(class_names.values()) - set(declared_names))
    first_rows = {name: row for row, name in reversed(list(enumerate(object_names)))}
    for name, class_name in class_names.items():
        file, line, _ = get_origin(first_rows[name])
        if name.endswith(".") and name[:-1] in class_names and name not in declared_names:
            cause = f"the class {quote_value(name)} differs only by a period from {quote_value(name[:-1])}"
            builder.scanner.report_problem("similar classes", file, cause, "They are separate classes.", line)
        if name != class_name:
            cause = f"the class {quote_value(name)} is another spelling of {quote_value(class_name)}"
            builder.scanner.report_problem("merged classes", file, cause, "They are one class.", line)
    class_ids = {name: class_id for class_id, name in enumerate(builder.names)}
    return np.array([class_ids[class_names[name]] for name in object_names], np.int64)
