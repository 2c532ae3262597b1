"""The conversion of Ultralytics' `tile` and `imgsz` to the options of crop training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from ultralytics.utils import DEFAULT_CFG_DICT

from oblong.augmentation.crop_mosaic import OVERSIZE_FACTOR
from oblong.datasets import Dataset
from oblong.errors import OptionError
from oblong.geometry.sizing import Sizing, round_up, validate_size
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.planning.plan import BasePlan

_DEFAULT_IMGSZ: int = DEFAULT_CFG_DICT["imgsz"]
# A class needs tiled inference if more than this fraction of its objects is oversized.
_MAX_OVERSIZED_FRACTION = 0.1


def complete_crop_settings(settings: dict[str, Any], previous: TrainerOptions | None) -> None:
    """Update the keywords of a new run, where it is still known whether `imgsz` is the user's or the checkpoint's.

    `previous` has the options that the model was trained with. Its scale and crop are the defaults.
    """
    inherited_crop = previous.crop if previous else None
    if tile := settings.get("tile"):
        if imgsz := inherited_crop if tile is True else int(np.max(validate_size(tile, "tile"))):
            settings.setdefault("imgsz", imgsz)
        return
    size = settings.get("size") or (None if settings.get("imgsz") == -1 else settings.get("imgsz"))
    if inherited_crop and (size is None or np.max(size) > np.max(inherited_crop)):
        settings.setdefault("crop", inherited_crop)
    if settings.get("crop") is None:
        return
    if size is None and previous and previous.crop and not settings.keys() & {"size", "source_scale"}:
        size, settings["source_scale"] = previous.size, previous.source_scale
    settings |= {"size": size, "imgsz": _DEFAULT_IMGSZ}


def resolve_crop_options(options: TrainerOptions, settings: Mapping[str, Any]) -> TrainerOptions:
    """Return `options` for a new run with the Ultralytics `settings` `tile` and, if it was passed, `imgsz`.

    As in Ultralytics, a window of `tile` source pixels fills a canvas of `imgsz`.
    """
    tile, imgsz = settings.get("tile"), settings.get("imgsz", -1)
    if options.source_scale != 1 and (tile or options.crop is None or options.size is not None):
        raise OptionError(f"source_scale={options.source_scale} needs crop, without size, imgsz or tile.")
    if not (tile or options.crop):
        return options
    imgsz = None if imgsz == -1 else validate_size(np.squeeze(imgsz).tolist(), "imgsz")
    if not tile:
        is_chosen = options.size is None and imgsz != _DEFAULT_IMGSZ  # pretrained weights set it too
        return replace(options, size=imgsz) if is_chosen else options
    if options.crop is not None or options.size not in (None, imgsz):
        raise OptionError(f"tile={tile} sets both size and crop. Remove tile, or remove size and crop.")
    if tile is True:
        return replace(options, size=None, crop=imgsz or _DEFAULT_IMGSZ)
    tile = validate_size(tile, "tile")
    scale = float(np.max(imgsz or tile) / np.max(tile))
    crop = validate_size(np.rint(np.multiply(tile, scale)).astype(int).tolist(), "tile")
    return replace(options, size=None, crop=crop, source_scale=scale)


def record_inference_options(options: TrainerOptions, plan: BasePlan, dataset: Dataset) -> TrainerOptions:
    """Return `options` with `export_size` and `has_oversized_objects`, from the crop `plan` of the training set."""
    stride, labels = plan.sizing.stride, dataset.labels
    size = options.size or round_up(float(np.median(plan.resized_sizes.max(1))), stride)
    height, width = Sizing(size, stride).compute_size_arrays(plan.sizes)[1].max(0).tolist()
    gains = (plan.resized_sizes / plan.sizes / plan.canvases[0])[labels.row_indices, ::-1]
    is_oversized = ((labels.values.boxes[:, 2:] - labels.values.boxes[:, :2]) * gains).max(1) > OVERSIZE_FACTOR
    excess_counts = np.bincount(labels.values.classes, is_oversized - _MAX_OVERSIZED_FRACTION)
    return replace(options, export_size=(height, width), has_oversized_objects=bool((excess_counts > 0).any()))
