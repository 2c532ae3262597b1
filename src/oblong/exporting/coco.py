"""The COCO JSON writer."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco_mask

from oblong.datasets import Dataset
from oblong.geometry import rle
from oblong.geometry.labels import Labels
from oblong.geometry.placement import Placement

type Entry = dict[str, Any]

_DECIMALS = 5


def build_annotations(labels: Labels, placement: Placement) -> list[Entry]:
    """Return the COCO annotations of one image after `placement`, without `id` and `image_id`."""
    entries = []
    for row, (x1, y1, x2, y2) in enumerate(placement.boxes(labels.boxes).tolist()):
        entry: Entry = {"category_id": int(labels.classes[row]) + 1, "iscrowd": int(labels.crowd[row])}
        entry |= {"bbox": _round_to_list([x1, y1, x2 - x1, y2 - y1]), "area": (x2 - x1) * (y2 - y1), "segmentation": []}
        if labels.rles is not None and len(labels.rles[row]):
            mask = placement.masks(rle.decode(labels.rles[row]))
            encoded = rle.encode(mask)
            entry |= {
                "segmentation": encoded | {"counts": encoded["counts"].decode()},
                "area": int(np.count_nonzero(mask)),
            }
        elif labels.polygons is not None and (parts := _transform_polygons(labels, row, placement)):
            entry["segmentation"] = parts
            entry["area"] = float(coco_mask.area(coco_mask.merge(coco_mask.frPyObjects(parts, *placement.target))))
        if labels.keypoints is not None:
            is_present = labels.keypoints[row, :, 2:] > 0
            entry["keypoints"] = _round_to_list(placement.points(labels.keypoints[row]) * is_present)
            entry["keypoints"][2::3] = map(int, entry["keypoints"][2::3])
            entry["num_keypoints"] = int(is_present.sum())
        entries.append(entry)
    return entries


def encode_coco_file(
    dataset: Dataset,
    file_names: Sequence[str],
    placements: Sequence[Placement],
    image_annotations: Sequence[list[Entry]],
) -> bytes:
    """Return the JSON file of one split. Image, annotation and category ids start at 1."""
    images = [
        {"id": entry_id, "file_name": name, "height": placement.target[0], "width": placement.target[1]}
        for entry_id, (name, placement) in enumerate(zip(file_names, placements, strict=True), 1)
    ]
    objects = [
        entry | {"image_id": image_id} for image_id, entries in enumerate(image_annotations, 1) for entry in entries
    ]
    categories: list[Entry] = [{"id": entry_id, "name": name} for entry_id, name in enumerate(dataset.names, 1)]
    if dataset.labels.values.keypoints is not None:
        for class_id, category in enumerate(categories):
            category["keypoints"] = _get_keypoint_names(dataset, class_id, dataset.labels.values.keypoints.shape[1])
    objects = [{"id": entry_id} | entry for entry_id, entry in enumerate(objects, 1)]
    return json.dumps({"info": {}, "images": images, "annotations": objects, "categories": categories}).encode()


def _transform_polygons(labels: Labels, row: int, placement: Placement) -> list[list[float]]:
    """Return the polygons of object `row` on the canvas. They are clipped to the image if a vertex is far outside it.

    pycocotools allocates memory in proportion to the perimeter, here and in every program that reads the export.
    """
    polygons = labels.polygons[row] if labels.polygons else []
    parts = [placement.points(part) for part in polygons]
    if any((np.abs(part) > 2 * max(placement.target)).any() for part in parts):
        parts = placement.labels(labels[row]).get_polygons_or_boxes().values
    return [_round_to_list(part) for part in parts]


def _get_keypoint_names(dataset: Dataset, class_id: int, keypoint_count: int) -> list[str]:
    """Return the dataset's keypoint names, or generated names that encode `flip_index`, for which COCO has no field."""
    if isinstance(names_by_class := dataset.settings.get("kpt_names"), dict) and names_by_class:
        return list(names_by_class.get(class_id) or next(iter(names_by_class.values())))
    pairs = enumerate(dataset.flip_index or range(keypoint_count))
    return [
        str(index) if index == partner else f"{'left' if index < partner else 'right'}_{min(index, partner)}"
        for index, partner in pairs
    ]


def _round_to_list(values: ArrayLike) -> list[float]:
    return list(np.round(np.asarray(values), _DECIMALS).ravel().tolist())
