"""Matching the class ids of two splits by class name."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.dataset import Dataset
from oblong.datasets.formats.class_names import get_merge_key
from oblong.datasets.problems import Problem
from oblong.errors import FileError, quote_value
from oblong.geometry.labels import LabelTable
from oblong.geometry.ragged import Ragged


def align_class_ids(train: Dataset, val: Dataset, *, allow_disjoint: bool = False) -> tuple[Dataset, Dataset]:
    """Return both datasets with the class ids of `train`. Classes that occur only in `val` are appended.

    Raises:
        DatasetError: The keypoint counts differ, or the splits have no common class and `allow_disjoint` is false.
    """
    train_keypoints, val_keypoints = train.labels.values.keypoints, val.labels.values.keypoints
    if train_keypoints is not None and val_keypoints is not None and train_keypoints.shape[1] != val_keypoints.shape[1]:
        raise FileError(
            val.source,
            f"has {val_keypoints.shape[1]} keypoints an object, but {train.source} has {train_keypoints.shape[1]}",
        )
    if train.names == val.names:
        return train, val
    if "generated" in (train.name_source, val.name_source):
        first, second = (val, train) if val.name_source != "generated" else (train, val)
        names = first.names + second.names[len(first.names) :]
        return _extend_classes(train, names), _extend_classes(val, names)
    # Roboflow gives its empty parent category the name of a real one, so the id with the most objects wins.
    ids_by_frequency = _count_classes(train).argsort(kind="stable").tolist()
    class_ids = {train.names[class_id]: class_id for class_id in ids_by_frequency}
    is_free_text = "free text" in (train.name_source, val.name_source)
    ids_by_key = {get_merge_key(name): class_id for name, class_id in class_ids.items() if is_free_text}
    names, problems, val_counts = list(train.names), list(val.problems), _count_classes(val)
    new_ids = np.full(len(val.names), -1)
    for class_id, name in enumerate(val.names):
        new_ids[class_id] = class_ids.get(name, ids_by_key.get(get_merge_key(name), -1))
        if new_ids[class_id] >= 0 and name not in class_ids:
            cause = f"the class {quote_value(name)} differs only in case or white space from a training class"
            action = f"It was merged into {quote_value(names[new_ids[class_id]])}."
            problems.append(Problem("merged classes", str(val.source), None, cause, action))
    used_ids = np.flatnonzero(val_counts).tolist()
    if not allow_disjoint and used_ids and names and (new_ids[used_ids] < 0).all():
        cause = f"has none of the classes of {train.source}: it has {val.names[used_ids[0]]!r}, not {names[0]!r}"
        raise FileError(val.source, f"{cause}; use the same class names in both")
    for class_id in used_ids:
        if new_ids[class_id] < 0:
            new_ids[class_id] = class_ids.setdefault(val.names[class_id], len(names))
            names += val.names[class_id : class_id + 1] if new_ids[class_id] == len(names) else []

    category_ids = None
    if val.category_ids is not None:
        by_new_id = {new_ids[class_id]: val.category_ids[class_id] for class_id in val_counts.argsort(kind="stable")}
        category_ids = [by_new_id.get(class_id) for class_id in range(len(names))]
    objects = val.labels.values
    labels: LabelTable = Ragged(replace(objects, classes=new_ids[objects.classes]), val.labels.offsets)
    image_classes = None if val.image_classes is None else new_ids[val.image_classes]
    val = replace(
        val, names=names, labels=labels, image_classes=image_classes, category_ids=category_ids, problems=problems
    )
    return _extend_classes(train, names), val


def find_untrained_classes(train: Dataset, val: Dataset) -> list[Problem]:
    """Return a problem for each class that has examples in `val` and none in `train`. The ids must be aligned."""
    train_counts, val_counts = _count_classes(train), _count_classes(val)
    action = "The model cannot learn it; add training examples or correct the name."
    return [
        Problem(
            "class only in validation",
            str(val.source),
            None,
            f"no training image has the class {quote_value(val.names[class_id])}",
            action,
        )
        for class_id in np.flatnonzero((val_counts > 0) & (train_counts == 0))
    ]


def _count_classes(dataset: Dataset) -> NDArray[np.intp]:
    """Return the number of objects and classified images of each class id."""
    class_ids = dataset.labels.values.classes
    if dataset.image_classes is not None:
        class_ids = np.append(class_ids, dataset.image_classes)
    return np.bincount(class_ids, minlength=len(dataset.names))


def _extend_classes(dataset: Dataset, names: list[str]) -> Dataset:
    category_ids = dataset.category_ids and dataset.category_ids + [None] * (len(names) - len(dataset.category_ids))
    return replace(dataset, names=names, category_ids=category_ids)
