"""One COCO file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from operator import attrgetter
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from oblong.datasets import split_names
from oblong.datasets.builder import UNKNOWN_IMAGE, DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.base import DatasetFormat, SplitReader
from oblong.datasets.image_lookup import ImageLocator, make_missing_images_error
from oblong.datasets.problems import IMAGE_EXCLUDED
from oblong.datasets.scanner import DatasetScanner
from oblong.datasets.size_mismatch import parse_number
from oblong.datasets.symmetry import infer_flip_index
from oblong.errors import EmptySplitError, FileError, quote_value
from oblong.io import limits
lazy from oblong.datasets.formats.coco.annotations import convert_annotations
lazy from oblong.datasets.formats.coco.number_parser import parse_number_lists
lazy from oblong.datasets.formats.coco.schema import (
    Annotation,
    Category,
    Id,
    Image,
    normalize_id,
    parse_categories,
    parse_document,
)

_UNKNOWN_ID, _MISSING_IMAGE = UNKNOWN_IMAGE, -2


class CocoFormat(DatasetFormat):
    def find_annotations(self, filesystem: TrackedFilesystem, directory: str) -> list[str]:
        """Return the COCO files in `directory` or its `annotations`. Of COCO's own files, the instances are used."""
        candidates = split_names.list_annotation_files(filesystem, directory, ".json")
        files = [file for file in candidates if _is_coco_file(filesystem, file)]
        return [file for file in files if os.path.basename(file).startswith("instances_")] or files

    def detect(
        self, filesystem: TrackedFilesystem, path: str, split: str | None, image_root: str | None
    ) -> SplitReader | None:
        return (
            CocoReader(path, split, image_root) if path.lower().endswith(".json") and not os.path.isdir(path) else None
        )


def _is_coco_file(filesystem: TrackedFilesystem, path: str) -> bool:
    # An unreadable file is selected, so that reading it reports the cause.
    sample = filesystem.sniff_file(path, default=b'"images" "file_name"')
    keys = {
        key for key in ("images", "annotations", "file_name", "category_id", "caption") if f'"{key}"'.encode() in sample
    }
    return len(keys) > 1 if "category_id" in keys else keys >= {"images", "file_name"} and "caption" not in keys


@dataclass(frozen=True)
class CocoReader(SplitReader):
    file: str
    split: str | None
    image_root: str | None

    def read(self, scanner: DatasetScanner) -> DatasetBuilder:
        document, errors = parse_document(scanner.map_bytes(self.file, limits.MAX_JSON_BYTES), self.file)
        annotations = document.annotations or []
        with ThreadPoolExecutor(1) as pool:  # The parser releases the GIL, so it overlaps with the header scan.
            segmentations = pool.submit(parse_number_lists, [entry.segmentation for entry in annotations])
            builder, indices_by_id = self._read_images(scanner, document.images)
        for image_id, cause in errors:
            image_index = max(indices_by_id.get(normalize_id(image_id), UNKNOWN_IMAGE), UNKNOWN_IMAGE)
            builder.drop_unparsed_object(image_index, "unreadable annotation", FileError(self.file, cause))
        categories = self._sort_categories(document.categories, annotations)
        builder.names = list(map(_get_class_name, categories))
        builder.category_ids = [_convert_id(category.id) for category in categories]
        image_indices = _map_ids([entry.image_id for entry in annotations], indices_by_id)
        class_ids = {normalize_id(category.id): class_id for class_id, category in enumerate(categories)}
        classes = _map_ids([entry.category_id for entry in annotations], class_ids)

        def get_origin(row: int) -> tuple[str, None, str]:
            label = f"number {row + 1}" if annotations[row].id is None else quote_value(annotations[row].id)
            image = f" on {os.path.basename(builder.paths[image_indices[row]])}" if image_indices[row] >= 0 else ""
            return self.file, None, f"annotation {label}{image}"

        builder.start_objects(image_indices, get_origin)
        builder.skip_objects(image_indices == _MISSING_IMAGE)
        builder.drop_objects(
            image_indices == _UNKNOWN_ID,
            "unknown image",
            lambda row: f"has the image id {quote_value(annotations[row].image_id)}, which is not listed",
        )
        builder.drop_objects(
            classes == _UNKNOWN_ID,
            "unknown class",
            lambda row: f"has the category id {quote_value(annotations[row].category_id)}, which is not listed",
        )
        keypoint_names = {
            class_id: list(map(str, category.keypoints[: limits.MAX_KEYPOINTS]))
            for class_id, category in enumerate(categories)
            if category.keypoints and isinstance(category.keypoints, list)
        }
        keypoint_count = max(map(len, keypoint_names.values()), default=0)
        builder.set_labels(convert_annotations(builder, annotations, segmentations.result(), classes, keypoint_count))
        if keypoint_names and builder.objects.keypoints is not None:
            flip_indices = {infer_flip_index(names) for names in keypoint_names.values()}
            builder.flip_index = flip_indices.pop() if len(flip_indices) == 1 else None
            builder.settings = {"kpt_names": keypoint_names}
        _resolve_crowds(builder, annotations)
        return builder

    def read_declared_names(self, scanner: DatasetScanner) -> list[str] | None:
        categories = parse_categories(scanner.map_bytes(self.file, limits.MAX_JSON_BYTES))
        return list(map(_get_class_name, self._sort_categories(categories, []))) or None

    def _read_images(self, scanner: DatasetScanner, images: list[Image]) -> tuple[DatasetBuilder, dict[Id, int]]:
        """Return a builder with the existing images, and the index of each image id."""
        if not images:
            raise EmptySplitError(self.file, "lists no images")
        names = [_get_file_name(image) for image in images]
        paths = ImageLocator(scanner).locate_images(names, os.path.dirname(self.file), self.split, self.image_root)
        if not any(paths):
            raise make_missing_images_error(self.file, names[0], self.image_root)
        indices_by_id, indices_by_path, names_by_id = dict[Id, int](), dict[str, int](), dict[Id, str]()
        declared_sizes, image_ids = list[float](), list[int | str]()
        for image, name, path in zip(images, names, paths, strict=True):
            if names_by_id.setdefault(key := normalize_id(image.id), name) != name:
                cause = f"uses the id {quote_value(image.id)} for both {names_by_id[key]} and {name}"
                raise FileError(self.file, f"{cause}, so their labels are ambiguous; give each image a unique id")
            if path is None:
                scanner.report_problem("missing image", self.file, f"there is no {quote_value(name)}", IMAGE_EXCLUDED)
            elif path in indices_by_path:
                scanner.report_problem(
                    "repeated image", self.file, f"{name} is listed again", "Its labels were merged."
                )
            else:
                indices_by_path[path] = len(indices_by_path)
                image_ids.append(image.id if type(image.id) is int else _convert_id(image.id))
                declared_sizes += parse_number(image.height), parse_number(image.width)
            indices_by_id[key] = _MISSING_IMAGE if path is None else indices_by_path[path]
        builder = DatasetBuilder(scanner, self.file, list(indices_by_path), requires_labels=self.split != "test")
        builder.image_ids, builder.box_format = image_ids, "xywh"
        builder.declared_sizes = np.array(declared_sizes, np.float64).reshape(-1, 2)
        return builder, indices_by_id

    def _sort_categories(self, categories: list[Category] | None, annotations: list[Annotation]) -> list[Category]:
        """Return the unique categories in the order of their ids, which is how other tools assign class ids."""
        if not categories:
            categories = [Category(key) for key in {normalize_id(entry.category_id) for entry in annotations} - {None}]
        by_id: dict[Id, Category] = {}
        for category in categories:
            if (first := by_id.setdefault(normalize_id(category.id), category)).name != category.name:
                names = f"{quote_value(first.name)} and {quote_value(category.name)}"
                cause = f"uses the id {quote_value(category.id)} for both {names}; give each category a unique id"
                raise FileError(self.file, cause)
        return [
            by_id[key]
            for key in sorted(by_id, key=lambda key: (0, key) if isinstance(key, int | float) else (1, str(key)))
        ]


def _resolve_crowds(builder: DatasetBuilder, annotations: list[Annotation]) -> None:
    """Treat crowds as instances if most annotations are crowds. CVAT sets `iscrowd` on every run-length mask."""
    if (crowd_count := int(builder.objects.crowd.sum())) * 2 > len(builder.objects):
        cause = f"{crowd_count:,} of its {len(builder.objects):,} annotations have iscrowd=1, as CVAT writes masks"
        builder.scanner.report_problem("crowds as instances", builder.source, cause, "They are used as instances.")
        builder.objects = replace(builder.objects, crowd=np.zeros(len(builder.objects), bool))
    elif crowd_count and (mask_count := sum(map(_is_cvat_mask, filter(attrgetter("iscrowd"), annotations)))):
        cause = f"{mask_count:,} of its annotations have iscrowd=1, which CVAT sets on every mask"
        action = "They are not trained on or scored; if they are single objects, set iscrowd to 0."
        builder.scanner.report_problem("masks as crowds", builder.source, cause, action)


def _is_cvat_mask(annotation: Annotation) -> bool:
    """Return whether a crowd has the `occluded` attribute, which CVAT gives every shape, and a run-length mask."""
    return b'"occluded"' in bytes(annotation.attributes) and b'"counts"' in bytes(annotation.segmentation)


def _get_class_name(category: Category) -> str:
    return str(category.id if category.name is None else category.name)


def _get_file_name(image: Image) -> str:
    if isinstance(image.file_name, str):
        return split_names.parse_path(image.file_name)
    url = bytes(image.coco_url).decode(errors="replace").replace("\\/", "/").strip('"')
    return os.path.join(*url.split("/")[-2:])


def _convert_id(value: Id) -> int | str:
    """Return an id as it is written, with 7.0 as 7."""
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else str(value)


def _map_ids(ids: Sequence[Id], indices_by_id: dict[Id, int]) -> NDArray[np.int64]:
    indices = np.fromiter(map(indices_by_id.get, ids, repeat(_UNKNOWN_ID)), np.int64, len(ids))
    for row in np.flatnonzero(indices == _UNKNOWN_ID).tolist():
        indices[row] = indices_by_id.get(normalize_id(ids[row]), _UNKNOWN_ID)
    return indices
