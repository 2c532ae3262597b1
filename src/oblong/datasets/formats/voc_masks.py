"""The semantic masks of a Pascal VOC dataset, and class names that agree with the ids in them."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem
from oblong.datasets.formats.class_names import get_merge_key, merge_spellings
from oblong.datasets.formats.per_image import ImageAnnotation
from oblong.datasets.image_lookup import ImageLocator
from oblong.errors import FileError
from oblong.io.semantic_masks import IGNORE_INDEX, read_semantic_mask

_BACKGROUND = "background"
_DEVKIT_NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_SAMPLE_SIZE = 20


def find_mask_directory(filesystem: TrackedFilesystem, root: str) -> str | None:
    """Return the directory of PNG masks in `root`. Older LabelMe releases write .npy files to `SegmentationClass`."""
    for name in "SegmentationClass", "SegmentationClassPNG":
        if (path := filesystem.find_path(root, name)) and any(
            map(split_names.is_image_file, filesystem.list_directory(path).files)
        ):
            return path
    return None


def add_masks(builder: DatasetBuilder, mask_directory: str) -> None:
    """Give each image the mask with its stem."""
    locator = ImageLocator(builder.scanner, by_stem=True)
    stems = [split_names.get_stem(os.path.basename(path)) for path in builder.paths]
    builder.semantic_paths = [locator.find_file(mask_directory, stem) or "" for stem in stems]


def prepend_background(names: list[str]) -> list[str]:
    """Return a declared class list with the background at id 0, where VOC masks have it."""
    names = [name for name in names if name != "__ignore__"]
    return names if names and names[0].strip("_").lower() in (_BACKGROUND, "bg") else [_BACKGROUND, *names]


def infer_mask_classes(builder: DatasetBuilder, annotations: Sequence[ImageAnnotation], *, is_training: bool) -> None:
    """Set the class names of a split that has masks and no class list.

    The order is the devkit's or else alphabetical, whichever agrees with a sample of masks and their objects.
    """
    object_names = sorted(
        set(merge_spellings([entry.name for image in annotations for entry in image.objects], []).values())
    )
    if not object_names:
        max_id = max((max(_read_class_ids(path), default=0) for path in builder.semantic_paths if path), default=0)
        builder.names, builder.name_source = list(map(str, range(max_id + 1))), "generated"
        return
    pairs = [
        (path, image) for path, image in zip(builder.semantic_paths, annotations, strict=True) if path and image.objects
    ]
    sample = [
        (_read_class_ids(path), {get_merge_key(entry.name) for entry in image.objects})
        for path, image in pairs[:: len(pairs) // _SAMPLE_SIZE + 1]
    ]
    orders = [_DEVKIT_NAMES, object_names] if set(object_names) <= set(_DEVKIT_NAMES) else [object_names]

    def count_matches(order: Sequence[str]) -> int:
        keys = dict(enumerate(map(get_merge_key, order), 1))
        return sum(
            {keys.get(class_id) for class_id in class_ids} <= expected_keys for class_ids, expected_keys in sample
        )

    best_order = max(orders, key=count_matches)
    builder.names, builder.name_source = prepend_background(list(best_order)), "free text"
    # A validation split may lack a class, which shifts its own order. It takes the training split's order later.
    if is_training and count_matches(best_order) < 0.8 * len(sample):
        cause = "the ids in the masks do not follow the alphabetical order of the class names"
        action = "The names may not match the masks; list them in mask order, background first, in labelmap.txt."
        builder.scanner.report_problem("unknown mask classes", os.path.dirname(pairs[0][0]), cause, action)


def _read_class_ids(path: str) -> set[int]:
    """Return the foreground ids in a mask. An unreadable mask has none, and the header scan reports it."""
    with contextlib.suppress(FileError):
        return set(np.flatnonzero(np.bincount(read_semantic_mask(path).ravel())).tolist()) - {0, IGNORE_INDEX}
    return set()
