"""Applying a placement to the targets of users' datasets and the predictions of their models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from oblong.errors import OptionError
from oblong.geometry.labels import Labels
from oblong.geometry.placement import Placement

_BOX_KEYS = ("boxes", "bboxes")
_UNSUPPORTED_KEYS = frozenset(["bbox", "box", "boxes", "object"])  # nested, or at the top level except `boxes`


def transform_target(target: Any, placement: Placement) -> Any:
    """Return a dataset's `target` on its canvas. A target with coordinates in an unsupported form is refused."""
    if isinstance(target, Labels):
        return placement.labels(target)
    if isinstance(target, tuple) and not all(map(np.isscalar, target)):
        return tuple(transform_target(part, placement) for part in target)
    if isinstance(target, Mapping):
        nested_keys = {*value for value in target.values() if isinstance(value, Mapping)}
        if not _UNSUPPORTED_KEYS & (nested_keys | target.keys() - {"boxes"}):
            return _drop_empty_boxes(transform_fields(target, placement))
    elif isinstance(target, Image.Image) or _has_image_size(target, placement):
        return transform_fields({"mask": target}, placement)["mask"]
    elif _is_non_spatial(target):
        return target
    raise OptionError(
        f"The coordinates in a {type(target).__name__} target cannot be identified. Return a flat dictionary "
        "with 'boxes' as x1, y1, x2, y2; for torchvision's datasets, wrap_dataset_for_transforms_v2 does that."
    )


def transform_fields(target: Mapping[str, Any], placement: Placement) -> dict[str, Any]:
    """Return `target` with its spatial fields transformed, as tensors. Boxes are x1, y1, x2, y2."""
    result = dict(target)
    for name, value in target.items():
        if isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16):
            value = value.float()
        if name in _BOX_KEYS:
            array = placement.boxes(_validate_box_format(value), clip=True).astype(np.float32)
        elif name == "keypoints":
            array = _transform_keypoints(np.asarray(value), placement)
        elif name == "area":
            array = np.asarray(np.asarray(value) * abs(np.linalg.det(placement.matrix)), np.float32)
        elif name == "masks":
            array = placement.masks(np.asarray(value)) if len(value) else np.zeros((0, *placement.target), np.uint8)
        elif name in ("mask", "semantic") or _has_image_size(value, placement):
            array = _transform_class_mask(np.asarray(value), placement)
        else:
            continue
        result[name] = torch.from_numpy(array)
    return result


def _drop_empty_boxes(target: dict[str, Any]) -> dict[str, Any]:
    """Normalize `boxes` and `labels` for detectors, and drop the objects that a crop removed completely."""
    if "bboxes" in target:  # Albumentations' name
        target.setdefault("boxes", target["bboxes"])
    if isinstance(labels := target.get("labels"), list | np.ndarray) and np.asarray(labels).dtype.kind in "iuf":
        target["labels"] = torch.as_tensor(labels, dtype=torch.int64 if not len(labels) else None)
    if (boxes := target.get("boxes")) is None or (keep := (boxes[..., 2:4] > boxes[..., :2]).all(-1)).all():
        return target
    for name in target.keys() - {"image_id", "mask", "semantic", "size", "orig_size"}:
        if isinstance(value := target[name], list) and len(value) == len(keep):
            target[name] = [item for item, is_kept in zip(value, keep, strict=True) if is_kept]
        elif getattr(value, "shape", ())[:1] == keep.shape:
            target[name] = value[keep.numpy()]
    return target


def _has_image_size(value: Any, placement: Placement) -> bool:
    shape = value.size[::-1] if isinstance(value, Image.Image) else tuple(getattr(value, "shape", ()))
    return placement.source in (shape[:2], shape[-2:])


def _is_non_spatial(target: Any) -> bool:
    """Return whether `target` is a class, a caption or a vector that cannot be a box."""
    if not (all(map(np.isscalar, target)) if isinstance(target, list | tuple) else getattr(target, "ndim", 0) <= 1):
        return False
    values = np.asarray(target)
    return not (values.shape == (4,) and values.dtype.kind in "iuf" and (values[2:] > values[:2]).all())


def _validate_box_format(boxes: Any) -> Any:
    if (box_format := getattr(getattr(boxes, "format", None), "name", "XYXY")) != "XYXY":
        raise OptionError(
            f"Boxes must be XYXY, not {box_format}. Add ConvertBoundingBoxFormat('XYXY') to your transforms."
        )
    return boxes


def _transform_keypoints(keypoints: Any, placement: Placement) -> Any:
    points = placement.points(keypoints).astype(np.float32)
    is_outside = ((points[..., :2] < 0) | (points[..., :2] > placement.target[::-1])).any(-1)
    points[is_outside, 2:3] = 0
    return points


def _transform_class_mask(mask: Any, placement: Placement) -> Any:
    fill = 255 if mask.dtype.kind in "iu" else 0
    if mask.ndim == 3 and mask.shape[:2] == placement.source != mask.shape[1:]:
        return np.moveaxis(placement.masks(np.moveaxis(mask, 2, 0), fill=fill), 0, 2)
    return placement.masks(mask, fill=fill)
