"""The augmentation that is actually applied to a dataset, in the current or in an earlier version of its rules."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oblong.augmentation.config import Augment
from oblong.datasets import Dataset
from oblong.datasets.symmetry import compute_class_flip_index
from oblong.errors import OptionError
from oblong.geometry.ragged import Indices
from oblong.geometry.sizing import Sizes

#: Raise this whenever equal options give other batches, and keep the earlier rules for resumed runs.
#: Version 1 drops thin boxes by default, does not flip left and right classes, and ignores `translate` in a recipe. It
#: also upscales the resized image for any `scale`, has no byte limit on the partner pool, and gives dense scenes
#: all of a recipe's `tiles`. It decodes large JPEGs at a reduced scale for any object size.
AUGMENTATION_VERSION = 2

_LOG = logging.getLogger("oblong")
_VERSION_1_MAX_ASPECT = 100.0
_MIN_REDUCED_OBJECT_SIDE = 16
_MAX_UPSCALING = Augment().scale_range[1]


def resolve_augment(augment: Augment, dataset: Dataset, version: int) -> Augment:
    """Return `augment` under the rules of `version`, without the parts that `dataset` has no labels for."""
    instances = dataset.labels.values
    mixing = {name: value for name in ("mosaic", "mixup", "cutmix") if (value := getattr(augment, name))}
    if mixing and dataset.has_only_image_classes and version > 1:
        raise OptionError(
            f"Augment has {', '.join(f'{name}={value}' for name, value in mixing.items())}, but the dataset has only "
            f"image classes, and a mix of images has no single class. Pass Augment({'=0, '.join(mixing)}=0)."
        )
    if augment.copy_paste and instances.polygons is None and instances.rles is None:
        _LOG.warning("copy_paste=%s is ignored, because the dataset has no polygons or masks.", augment.copy_paste)
        augment = replace(augment, copy_paste=0)
    if instances.keypoints is not None and not dataset.flip_index:
        names = ("fliplr", "flipud", "copy_paste") if augment.copy_paste_mode == "flip" else ("fliplr", "flipud")
        if enabled_names := [name for name in names if getattr(augment, name)]:
            _LOG.warning("Disabled %s, because the dataset has keypoints but no flip_idx.", " and ".join(enabled_names))
            augment = augment.disable(enabled_names)
    if version == 1 and augment.max_aspect is None:
        augment = replace(augment, max_aspect=_VERSION_1_MAX_ASPECT)
    if version == 1 and compute_class_flip_index(dataset.names):
        augment = replace(augment, fliplr=0)
    return augment


def resolve_cache_scale(augment: Augment | None, version: int) -> float:
    """Return the factor on the resized size at which images are decoded, so that a large `scale` has real detail."""
    max_scale = augment.scale_range[1] if augment and version > 1 else 1
    return max_scale if max_scale > _MAX_UPSCALING else 1


def resolve_reduce_jpeg(dataset: Dataset, resized_sizes: Sizes, version: int) -> bool:
    """Return whether the objects are large enough for JPEG decoding at a reduced scale.

    That decoding is antialiased and `letterbox` is not, so tiny objects look different in training and in inference.
    """
    if version == 1 or not len(boxes := dataset.labels.values.boxes):
        return True
    gains = (resized_sizes / dataset.sizes).prod(1)[dataset.labels.row_indices]
    return bool(np.median((boxes[:, 2:] - boxes[:, :2]).prod(1) * gains) >= _MIN_REDUCED_OBJECT_SIDE**2)


def resolve_flip_classes(dataset: Dataset, swapped_classes: Sequence[int] | None, version: int) -> Indices | None:
    """Return each class id's id after a horizontal flip, or None. A pair swaps only if both are `swapped_classes`."""
    class_ids = None if swapped_classes is None else np.ravel(swapped_classes).tolist()
    flip_classes = None if version == 1 else compute_class_flip_index(dataset.names, class_ids)
    return None if flip_classes is None else np.array(flip_classes)
