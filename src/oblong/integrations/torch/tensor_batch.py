"""A batch as tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.geometry.labels import Labels
from oblong.geometry.sizing import Size
from oblong.loading.batch import Batch


class TensorBatch(NamedTuple):
    """A batch as tensors. It is a named tuple, which every trainer can pin and move to a device.

    Attributes:
        images: (B, C, H, W).
        targets: One for each image, in canvas pixels.
        indices: (B,) dataset index of each image.
        placements: Each image's `Placement`, or None for a mosaic or mixup. Trainers do not traverse an object array.
        label_offset: The number that `for_torchvision` adds to labels, because torchvision reserves 0 for background.
    """

    images: torch.Tensor
    targets: list[Any]
    indices: torch.Tensor
    placements: NDArray[np.object_]
    label_offset: int = 0


def as_tensors(batch: Batch | TensorBatch, masks: bool = False) -> TensorBatch:
    """Convert `batch` to a `TensorBatch`, without crowds.

    Each target has `boxes` and `labels`, `keypoints`, `semantic` and `image_class` if the dataset has them, and
    (N, H, W) instance `masks` if `masks` is True.
    """
    if isinstance(batch, TensorBatch):
        return batch
    targets = [_build_target(labels, batch.canvas if masks else None) for labels in batch.labels]
    for target, semantic_mask in zip(targets, () if batch.semantic is None else batch.semantic, strict=False):
        target["semantic"] = torch.from_numpy(semantic_mask)
    for target, class_id in zip(targets, () if batch.image_classes is None else batch.image_classes, strict=False):
        target["image_class"] = torch.tensor(class_id)
    placements = np.array(batch.placements, object)
    return TensorBatch(torch.from_numpy(batch.images), targets, torch.from_numpy(batch.indices), placements, 1)


def _build_target(labels: Labels, mask_size: Size | None = None) -> dict[str, torch.Tensor]:
    labels = labels[~labels.crowd]
    arrays: dict[str, Array | None] = {"boxes": labels.boxes, "labels": labels.classes, "keypoints": labels.keypoints}
    arrays["masks"] = labels.masks(mask_size) if mask_size else None
    return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
