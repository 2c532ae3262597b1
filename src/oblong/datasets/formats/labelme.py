"""LabelMe: one JSON file of shapes for each image."""

import base64
import math
import re

import numpy as np
lazy import msgspec

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.base import DatasetFormat, DatasetSplits, DiscoveryContext, SplitReader
from oblong.datasets.formats.class_names import read_class_names
from oblong.datasets.formats.named_objects import NamedObject
from oblong.datasets.formats.per_image import ImageAnnotation, PerImageReader, find_annotation_directory
from oblong.datasets.size_mismatch import parse_number
from oblong.errors import FileError, quote_value
from oblong.geometry.labels import Labels
from oblong.io.files import decode_text
from oblong.io.image_decoding import decode_image

_SIGNATURE = re.compile(rb'(?s)\A(?=.*"shapes")(?=.*"(?:imagePath|imageHeight|shape_type)")')
_RESERVED_NAMES = ("__ignore__", "_background_")
_CIRCLE_ANGLES = np.linspace(0, 2 * math.pi, 32, endpoint=False)


class LabelMeFormat(DatasetFormat):
    def list_splits(self, context: DiscoveryContext, path: str) -> DatasetSplits | None:
        list_files = split_names.find_split_lists(context.filesystem, path)
        if len(list_files) < 2 or not (directories := self.find_annotations(context.filesystem, path)):
            return None
        readers: dict[str, SplitReader] = {
            split: LabelMeReader(path, directories[0], file, split, context.get_image_root(split))
            for split, file in list_files.items()
        }
        return DatasetSplits.from_readers(path, readers)

    def find_annotations(self, filesystem: TrackedFilesystem, directory: str) -> list[str]:
        return find_annotation_directory(filesystem, directory, LabelMeReader.suffix, _SIGNATURE)

    def detect(
        self, filesystem: TrackedFilesystem, path: str, split: str | None, image_root: str | None
    ) -> SplitReader | None:
        directories = self.find_annotations(filesystem, path)
        return LabelMeReader(path, directories[0], None, split, image_root) if directories else None


class LabelMeReader(PerImageReader):
    suffix = ".json"

    def add_classes(self, builder: DatasetBuilder, annotations: list[ImageAnnotation]) -> None:
        if file := self.find_names_file(builder.scanner):
            builder.names = [name for name in read_class_names(builder.scanner, file) if name not in _RESERVED_NAMES]

    def parse_file(self, file_bytes: bytes, file: str) -> ImageAnnotation:
        try:
            document = msgspec.json.decode(decode_text(file_bytes, file))
        except (msgspec.DecodeError, RecursionError) as error:
            raise FileError(file, f"is not valid JSON ({error}); save it again") from None
        if not isinstance(document, dict) or not isinstance(shapes := document.get("shapes"), list):
            raise FileError(file, "is not a LabelMe file: it has no list of shapes")
        size = parse_number(document.get("imageHeight")), parse_number(document.get("imageWidth"))
        annotation = ImageAnnotation(file, str(document.get("imagePath") or ""), size)
        groups: dict[object, list[NamedObject]] = {}
        for number, shape in enumerate(shapes, 1):
            try:
                part = _parse_shape(shape)
            except ValueError as error:
                annotation.object_errors.append(FileError(file, f"shape {number} {error}"))
                continue
            if part.name not in _RESERVED_NAMES:  # Shapes with the same label and group id are one object.
                key = number if shape.get("group_id") is None else (part.name, str(shape["group_id"]))
                groups.setdefault(key, []).append(part)
        annotation.objects = [parts[0] if len(parts) == 1 else _merge_parts(parts) for parts in groups.values()]
        return annotation


def _parse_shape(shape: object) -> NamedObject:
    label = shape.get("label") if isinstance(shape, dict) else None
    if not isinstance(shape, dict) or not isinstance(label, str | int) or not (name := str(label).strip()):
        raise ValueError("has no label")
    try:
        points = np.array(shape.get("points"), np.float64).reshape(-1, 2)
    except TypeError, ValueError, OverflowError:
        raise ValueError("has points that are not pairs of numbers") from None
    match shape.get("shape_type") or "polygon", len(points):
        case "rectangle", 2 | 4:
            return NamedObject(None, name, [*points.min(axis=0), *points.max(axis=0)])
        case (("polygon" | "oriented_rectangle" | "rotation"), point_count) if point_count >= 3:
            return NamedObject(None, name, polygons=[points.ravel().tolist()])
        case "circle", 2:
            offsets = math.dist(*points) * np.column_stack([np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)])
            return NamedObject(None, name, polygons=[(points[0] + offsets).ravel().tolist()])
        case "mask", 2:
            return NamedObject(None, name, polygons=_trace_mask(shape.get("mask"), points.min(axis=0).tolist()))
        case shape_type, point_count:
            raise ValueError(f"is a {quote_value(shape_type)} of {point_count} points, which encloses no area")


def _trace_mask(encoded_png: object, origin: list[float]) -> list[list[float]]:
    """Return the polygons of a base64 PNG mask whose top left corner is at `origin`."""
    try:
        mask = decode_image(base64.b64decode(str(encoded_png)), 1)[..., 0]
    except Exception as error:  # Each decoding library has its own exception types.
        raise ValueError(f"has an unreadable mask: {error}") from None
    return [(part + np.floor(origin)).ravel().tolist() for part in Labels.of(masks=[mask]).get_polygons_or_boxes()[0]]


def _merge_parts(parts: list[NamedObject]) -> NamedObject:
    polygons = [*(part.polygons or [[part.box[index] for index in (0, 1, 2, 1, 2, 3, 0, 3)]]) for part in parts]
    return NamedObject(None, parts[0].name, polygons=polygons)
