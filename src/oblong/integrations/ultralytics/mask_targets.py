"""The mask tensors of a segmentation batch."""

import tempfile
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from ultralytics.models.yolo.segment import SegmentationValidator
from ultralytics.utils.ops import resample_segments

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry import rasterization
from oblong.geometry.labels import LabelTable, Polygons
from oblong.geometry.ragged import Ragged
from oblong.geometry.sizing import Size


def build_mask_targets(
    labels: LabelTable, canvas: Size, mask_ratio: int, overlap_mask: bool, is_training: bool
) -> tuple[LabelTable, Array, Array]:
    """Rasterize the polygons of a batch of B images with N instances.

    Args:
        labels: The labels in canvas pixels.
        canvas: The batch's (height, width).
        mask_ratio: The side of a mask cell in canvas pixels. The masks have the size (h, w) = `canvas // mask_ratio`.
        overlap_mask: Ultralytics' setting of that name.
        is_training: False reproduces the masks of `yolo val` exactly, which is slower.

    Returns:
        The labels, sorted by descending area within each image; the masks, as (B, h, w) index maps in which the value k
        is the image's k-th instance, or as (N, h, w) binary masks; and the (B, h, w) class id of each cell.
    """
    size = (canvas[0] // mask_ratio, canvas[1] // mask_ratio)
    if not min(size):
        raise OptionError(f"mask_ratio={mask_ratio} exceeds a side of the {canvas[0]}x{canvas[1]} canvas. Lower it.")
    polygons, image_indices = labels.values.get_polygons_or_boxes(), labels.row_indices
    exact_masks = None if is_training else _rasterize_validation_masks(polygons, canvas, size)
    areas = rasterization.compute_areas(polygons) if exact_masks is None else exact_masks.sum((1, 2), dtype=np.int64)
    order = np.lexsort((-areas, image_indices))
    labels = Ragged(labels.values[order], labels.offsets)
    instance_ids = np.arange(1, len(order) + 1) - labels.offsets[image_indices]
    masks = np.zeros((len(labels), *size), np.uint8 if instance_ids.max(initial=0) < 256 else np.int32)
    # Ultralytics' validator sets a cell if the polygon touches its center pixel, or two of its four center pixels.
    dilation = (0.5, 0.5) if mask_ratio % 2 else (1, 0)
    if exact_masks is None:
        rasterization.fill_polygons(masks, polygons[order], image_indices, instance_ids, mask_ratio, dilation)
    else:
        for mask, image_index, instance_id in zip(exact_masks[order], image_indices, instance_ids, strict=True):
            masks[image_index][mask > 0] = instance_id
    class_maps = np.zeros(masks.shape, np.float32)
    for index, class_ids in enumerate(np.split(labels.values.classes, labels.offsets[1:-1])):
        np.append(0, class_ids).astype(np.float32).take(masks[index], out=class_maps[index], mode="clip")
    if is_training and not overlap_mask:
        masks = rasterization.rasterize_masks(polygons[order], size, mask_ratio, dilation)
    elif exact_masks is not None and (not overlap_mask or has_per_instance_validation_masks()):
        masks = exact_masks[order]
    return labels, masks, class_maps


@cache
def has_per_instance_validation_masks() -> bool:
    """Return whether the installed validator takes one mask per instance, even with `overlap_mask=True`.

    Such a validator merges the masks into one index map per image itself, which a two-instance batch reveals.
    Ultralytics 8.4.190 takes the index map instead.
    """
    with tempfile.TemporaryDirectory() as directory:
        validator = SegmentationValidator(save_dir=Path(directory), args={"overlap_mask": True, "plots": False})
    validator.device = torch.device("cpu")  # type: ignore[assignment]
    batch = {"img": torch.zeros(1, 3, 4, 4), "masks": torch.ones(2, 1, 1), "batch_idx": torch.zeros(2)}
    return len(validator.preprocess(batch)["masks"]) == 1


def _rasterize_validation_masks(polygons: Polygons, canvas: Size, size: Size) -> Array:
    """Return (N, *size) masks that are filled at the `canvas` size and then resized, as in `yolo val`."""
    masks = np.empty((len(polygons), *size), np.uint8)
    for mask, parts in zip(masks, polygons, strict=True):
        full_mask = np.zeros(canvas, np.uint8)
        for part in parts:
            cv2.fillPoly(full_mask, [resample_segments([part], max(len(part) + 1, 1000))[0].astype(np.int32)], 1)
        mask[...] = cv2.resize(full_mask, size[::-1])
    return masks
