"""Inputs for torchvision detectors and Hugging Face's DETR family, and their predictions in source coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike

from oblong.errors import OptionError
from oblong.integrations.torch.target_transforms import transform_fields
from oblong.integrations.torch.tensor_batch import TensorBatch, as_tensors
from oblong.loading.batch import Batch

type Target = dict[str, Any]

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageProcessor(Protocol):
    """The settings of a Hugging Face image processor that determine a model's input."""

    do_rescale: bool
    rescale_factor: float
    do_normalize: bool
    image_mean: float | Sequence[float]
    image_std: float | Sequence[float]
    do_pad: bool | None


def for_torchvision(batch: Batch | TensorBatch) -> tuple[list[torch.Tensor], list[Target]]:
    """Return the (images, targets) of a torchvision detector. Class ids of an oblong dataset are increased by 1."""
    images, targets, *_, label_offset = as_tensors(batch)
    targets = [_fill_empty_target(target, images) for target in targets]
    return list(_convert_to_float(images)), [target | {"labels": target["labels"] + label_offset} for target in targets]


def keep_sizes[Model](model: Model) -> Model:
    """Disable the internal resize of the torchvision detector `model`, which would undo the plan. Return `model`."""
    model.transform.resize = _skip_resize  # type: ignore[attr-defined]
    return model


def _skip_resize(image: Any, target: Any = None) -> tuple[Any, Any]:
    return image, target


def for_detr(
    batch: Batch | TensorBatch,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    masked: bool | None = None,
    *,
    processor: ImageProcessor | None = None,
) -> dict[str, Any]:
    """Return the keyword arguments of a DETR model: `pixel_values`, `pixel_mask` and `labels`.

    Args:
        processor: The model's image processor, which supplies the defaults of `mean`, `std` and `masked`. Without it,
            they are those of the original DETR: ImageNet statistics and a mask. RT-DETR uses neither.
        mean, std: The normalization of each channel, after scaling to 0..1.
        masked: Move each image to the top left and normalize boxes by its unpadded size, as DETR's training does.
            False keeps the whole canvas, for a model that ignores `pixel_mask`.
    """
    batch = as_tensors(batch)
    images = _convert_to_float(batch.images)
    default_mean, default_std = _get_normalization(processor)
    means = torch.as_tensor(default_mean if mean is None else mean).to(images).reshape(-1, 1, 1)
    deviations = torch.as_tensor(default_std if std is None else std).to(images).reshape(-1, 1, 1)
    values, mask, labels = torch.zeros_like(images), torch.zeros_like(images[:, 0], dtype=torch.int64), []
    for row, (left, top, right, bottom) in enumerate(_get_content_boxes(batch, masked, processor)):
        height, width, target = bottom - top, right - left, _fill_empty_target(batch.targets[row], images)
        values[row, :, :height, :width] = (images[row, :, top:bottom, left:right] - means) / deviations
        mask[row, :height, :width] = 1
        corners = target["boxes"].as_subclass(torch.Tensor).to(images.device, torch.float32).reshape(-1, 2, 2)
        corners = ((corners - images.new_tensor([left, top])) / images.new_tensor([width, height])).clamp(0, 1)
        boxes = torch.cat([corners.mean(1), corners[:, 1] - corners[:, 0]], 1)
        labels.append({"class_labels": target["labels"], "boxes": boxes})
        if "masks" in target:
            labels[-1]["masks"] = target["masks"].as_subclass(torch.Tensor).roll((-top, -left), (-2, -1))
    return {"pixel_values": values, "pixel_mask": mask, "labels": labels}


def from_detr(
    boxes: torch.Tensor,
    batch: Batch | TensorBatch,
    masked: bool | None = None,
    *,
    processor: ImageProcessor | None = None,
) -> torch.Tensor:
    """Return a DETR model's (B, Q, 4) `pred_boxes` as x1, y1, x2, y2 in source pixels.

    `masked` and `processor` must be those that were passed to `for_detr`.
    """
    batch = as_tensors(batch)
    content_boxes, boxes = (
        torch.tensor(_get_content_boxes(batch, masked, processor))[:, None],
        boxes.detach().float().cpu(),
    )
    corners = torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    on_canvas = corners * (content_boxes[..., 2:] - content_boxes[..., :2]).tile(2) + content_boxes[..., :2].tile(2)
    return torch.stack(
        [result["boxes"] for result in to_source([{"boxes": image_boxes} for image_boxes in on_canvas], batch)]
    )


def to_source(predictions: Sequence[Mapping[str, Any]], batch: Batch | TensorBatch) -> list[Target]:
    """Return a torchvision detector's `predictions` for `batch` on the CPU, in source pixels and dataset class ids."""
    batch, results = as_tensors(batch), []
    for prediction, placement in zip(predictions, batch.placements, strict=True):
        if placement is None:
            raise OptionError("A mosaic has no single source image. Predict on batches of Loader.for_evaluation.")
        result = {name: value.detach().cpu() for name, value in prediction.items()}
        result = transform_fields(result, placement.inverse)
        results.append(result | ({"labels": result["labels"] - batch.label_offset} if "labels" in result else {}))
    return results


def _fill_empty_target(target: Mapping[str, Any] | None, images: torch.Tensor) -> Target:
    """Add empty `boxes` and `labels`, which datasets often omit for a background image."""
    if target and "boxes" in target:
        return dict(target)
    return {
        "boxes": torch.zeros(0, 4, device=images.device),
        "labels": images.new_zeros(0, dtype=torch.int64),
        **(target or {}),
    }


def _convert_to_float(images: torch.Tensor) -> torch.Tensor:
    return images if images.is_floating_point() else images.float().div_(torch.iinfo(images.dtype).max)


def _get_normalization(processor: ImageProcessor | None) -> tuple[ArrayLike, ArrayLike]:
    """Return the mean and standard deviation that reproduce `processor` on pixels in 0..1."""
    if processor is None:
        return _IMAGENET_MEAN, _IMAGENET_STD
    max_value = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return np.divide(mean, max_value), np.divide(std, max_value)


def _get_content_boxes(
    batch: TensorBatch, masked: bool | None, processor: ImageProcessor | None
) -> list[tuple[int, int, int, int]]:
    """Return the unpadded region of each image, or the whole canvas if not `masked`."""
    if masked is None:
        masked = processor is None or bool(processor.do_pad)
    canvas_box = (0, 0, batch.images.shape[3], batch.images.shape[2])
    return [
        placement.content_box if masked and placement and min(placement.content) else canvas_box
        for placement in batch.placements
    ]
