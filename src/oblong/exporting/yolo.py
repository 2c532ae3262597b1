"""The YOLO label file and data.yaml writers."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import yaml

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.geometry.boxes import convert_to_yolo_boxes
from oblong.geometry.labels import Labels
from oblong.geometry.placement import Placement
from oblong.geometry.rle import bridge_contours

_MAX_OVERSHOOT = 0.0099  # Ultralytics drops an image with a normalized coordinate further outside 0..1


def infer_task(objects: Labels) -> str:
    """Return the task whose rows keep the most detail of `objects`."""
    if objects.keypoints is not None:
        return "pose"
    return "detect" if objects.polygons is None and objects.rles is None else "segment"


def iter_unsupported_labels(dataset: Dataset, task: str) -> Iterator[str]:
    """Yield the name of each label type in `dataset` that the rows of `task` cannot represent."""
    objects = dataset.labels.values
    if crowds := int(objects.crowd.sum()):
        yield f"Crowd regions ({crowds:,})"
    if task != "pose" and objects.keypoints is not None:
        yield "Keypoints"
    if task != "segment" and (objects.polygons is not None or objects.rles is not None):
        yield "Polygons and masks"


def count_outside_points(dataset: Dataset) -> int:
    """Return the number of keypoints and polygon vertices more than `_MAX_OVERSHOOT` outside their image."""
    objects, sides, count = dataset.labels.values, dataset.sizes[dataset.labels.row_indices, ::-1], 0
    columns = []
    if objects.keypoints is not None:
        is_labeled = objects.keypoints[..., 2] > 0
        columns.append((objects.keypoints[is_labeled][:, :2], is_labeled.nonzero()[0]))
    if (polygons := objects.polygons) is not None:
        columns.append((polygons.values.values, polygons.row_indices[polygons.values.row_indices]))
    for points, object_indices in columns:
        count += int((np.abs(points / sides[object_indices] - 0.5) > 0.5 + _MAX_OVERSHOOT).any(1).sum())
    return count


def encode_label_file(labels: Labels, placement: Placement, task: str, keypoint_dims: int) -> bytes:
    """Return the label file of one image after `placement`. Crowds are omitted."""
    labels, sides = labels[~labels.crowd], placement.target[::-1]
    rows: Iterable[Array] = convert_to_yolo_boxes(placement.boxes(labels.boxes), placement.target)
    if task == "segment":
        rows = [
            _normalize_points(placement.points(bridge_contours(parts[0], list(parts[1:]))), sides)
            for parts in labels.get_polygons_or_boxes()
        ]
    elif task == "pose" and labels.keypoints is not None:
        points = placement.points(labels.keypoints)
        points[..., :2] = _normalize_points(points[..., :2], sides)
        points[points[..., 2] == 0] = (
            0 if keypoint_dims == 3 else -_MAX_OVERSHOOT
        )  # without a flag, negative means absent
        rows = [
            np.append(box, object_points[:, :keypoint_dims]) for box, object_points in zip(rows, points, strict=True)
        ]
    # Nine digits preserve a hundredth of a pixel in the largest image.
    lines = (
        f"{class_id} {' '.join(f'{n:.9g}' for n in row.ravel().tolist())}\n"
        for class_id, row in zip(labels.classes, rows, strict=True)
    )
    return "".join(lines).encode()


def _normalize_points(points: Array, sides: tuple[int, int]) -> Array:
    return (points / sides).clip(-_MAX_OVERSHOOT, 1 + _MAX_OVERSHOOT)


def encode_data_yaml(dataset: Dataset, directories: Mapping[str, str], task: str) -> bytes:
    """Return data.yaml. Ultralytics requires `train` and `val`, so a missing one is set to the first split."""
    default_directory = next(iter(directories.values()))
    config: dict[str, object] = {
        "train": default_directory,
        "val": default_directory,
        **directories,
        "names": dict(enumerate(dataset.names)),
    }
    if dataset.channels != 3:
        config["channels"] = dataset.channels
    if task == "pose" and (keypoints := dataset.labels.values.keypoints) is not None:
        config["kpt_shape"] = [keypoints.shape[1], dataset.keypoint_dims]
        config |= {"flip_idx": list(dataset.flip_index)} if dataset.flip_index else {}
    config |= {name: value for name, value in dataset.settings.items() if name != "masks_dir"}
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode()
