"""The choice between inference on a whole image and Ultralytics' tiled inference."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from ultralytics import __version__ as ultralytics_version
from ultralytics.utils import DEFAULT_CFG_DICT

from oblong.errors import OptionError
from oblong.geometry.sizing import Size, round_up
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.system import get_available_memory

HAS_TILED_INFERENCE = "tile" in DEFAULT_CFG_DICT
MAX_HOST_BYTES = 3 << 30
_MEMORY_FRACTION = 0.5
_NMS_CLASS_OFFSET = 7680  # an image with both sides above it would make boxes of different classes overlap in NMS
_TILE_SIDES = (4096, 3072, 2048, 1536, 1024)
_FLOAT_BYTES = 4
_DEFAULT_MAX_DETECTIONS = 300


def require_tiled_inference(reason: str, alternative: str = "remove tile") -> None:
    """Raise an error with `reason` and the `alternative` to an upgrade, unless Ultralytics has tiled inference."""
    if not HAS_TILED_INFERENCE:
        raise OptionError(
            f"{reason} needs tiled inference, which Ultralytics {ultralytics_version} lacks. Upgrade it with "
            f"`pip install -U ultralytics`, or {alternative}."
        )


@dataclass(frozen=True)
class TileSelector:
    """Estimates the peak memory of inference on one image as a quadratic polynomial of its pixel count."""

    crop_side: int
    has_oversized_objects: bool
    bytes_per_pixel: float
    bytes_per_pixel_pair: float
    budget_bytes: float

    @classmethod
    def from_model(cls, model: Any, options: TrainerOptions, task: str, max_detections: int | None) -> TileSelector:
        """`model` is an Ultralytics model or its `AutoBackend`, and `options` are those of its crop training."""
        modules, class_count = list(model.model.modules()), len(model.names)
        stem = next(module for module in modules if isinstance(module, nn.Conv2d))
        # The input and its copies, the first feature maps, and the class scores of one anchor in 48 pixels.
        floats = 2 * stem.in_channels + 4 * stem.out_channels / math.prod(stem.stride) + class_count / 12
        mask_bytes = {
            "segment": max_detections or _DEFAULT_MAX_DETECTIONS,
            "semantic": 2 * _FLOAT_BYTES * class_count,
        }.get(task, 0)
        # Each head has two matrices over the tokens at stride 32 or, in area attention, of an area at stride 16.
        matrix_counts = [
            2 * module.num_heads * (16 / area if (area := getattr(module, "area", 1)) > 1 else 1)
            for module in modules
            if hasattr(module, "num_heads")
        ]
        return cls(
            round_up(options.crop_side, int(torch.as_tensor(model.stride).max())),
            options.has_oversized_objects,
            _FLOAT_BYTES * floats + mask_bytes,
            _FLOAT_BYTES * max(matrix_counts, default=0) / 32**4,
            _get_budget_bytes(stem.weight.device),
        )

    def select_tile(self, size: Size) -> int | None:
        """Return the side of the tiles for an image that is resized to `size`, or None to run on the whole image."""
        if max(size) <= self.crop_side:
            return None
        if self.has_oversized_objects and HAS_TILED_INFERENCE:  # tiled inference adds an overview of the whole image
            return self.crop_side
        if self._is_within_budget(math.prod(size)) and min(size) <= _NMS_CLASS_OFFSET:
            return None
        require_tiled_inference(
            f"An image of {size[0]}x{size[1]} does not fit in memory with this model, so it",
            "pass a smaller size to training or a smaller imgsz to inference",
        )
        sides = (side for side in _TILE_SIDES if side < max(size) and self._is_within_budget(side**2))
        return max(next(sides, 0), self.crop_side)

    def _is_within_budget(self, pixels: int) -> bool:
        return pixels * (self.bytes_per_pixel + pixels * self.bytes_per_pixel_pair) <= self.budget_bytes


def _get_budget_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return min(_MEMORY_FRACTION * get_available_memory(), MAX_HOST_BYTES)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)
