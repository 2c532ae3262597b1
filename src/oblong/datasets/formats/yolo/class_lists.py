"""Class ids for label directories that each have their own class list, as labelImg writes them."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.formats.yolo.config import find_nearby_config


def apply_directory_class_lists(builder: DatasetBuilder, files: Sequence[str | None]) -> None:
    """Map each object's class id from the list of its label directory to `builder.names`, which is extended.

    `files` has the label file of each image of `builder`.
    """
    directory_ids: dict[str, int] = {}
    image_directory_ids = [
        directory_ids.setdefault(file.rpartition(os.sep)[0], len(directory_ids)) if file else -1 for file in files
    ]
    if len(directory_ids) < 2:
        return
    directory_ids_by_names: dict[tuple[str, ...], list[int]] = {}
    for directory, directory_id in directory_ids.items():
        if (names := find_nearby_config(builder.scanner, [directory]).names) and names != builder.names:
            directory_ids_by_names.setdefault(tuple(names), []).append(directory_id)
    if not directory_ids_by_names:
        return
    all_names, classes = list(builder.names or []), builder.objects.classes.copy()
    object_directory_ids = np.array(image_directory_ids)[builder.image_indices]
    # The other directories keep their ids, which must not reach the names that are appended.
    class_counts = np.full(len(classes), len(all_names) or np.inf)
    for directory_names, ids in directory_ids_by_names.items():
        known_names = set(all_names)
        all_names += [name for name in dict.fromkeys(directory_names) if name not in known_names]
        class_ids = {name: class_id for class_id, name in enumerate(all_names)}
        is_selected = np.isin(object_directory_ids, ids)
        class_counts[is_selected] = len(directory_names)
        is_selected &= (classes >= 0) & (classes < class_counts)
        classes[is_selected] = np.array([class_ids[name] for name in directory_names])[classes[is_selected]]
    original_classes = builder.objects.classes
    builder.drop_objects(
        original_classes >= class_counts,
        "unknown class",
        lambda row: f"has class {original_classes[row]}, but its class list has {class_counts[row]:.0f} names",
    )
    builder.names, builder.objects = all_names, replace(builder.objects, classes=classes)
