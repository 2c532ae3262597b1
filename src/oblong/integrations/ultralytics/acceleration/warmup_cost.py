"""What a new batch shape costs on a device. It is an estimate from fixed properties, so that runs are repeatable."""

import torch
from torch import nn

# The throughput and the eager warm-up are those of YOLO11n on an H200. The other two warm-up costs are estimates.
_REFERENCE_PARAMETER_COUNT = 2.6e6
_PIXELS_PER_SECOND_PER_MULTIPROCESSOR = 3.5e6
_GRAPHED_WARMUP_SECONDS = 1.0
_EAGER_WARMUP_SECONDS = 5.0
_CPU_WARMUP_PIXELS = 1e6


def estimate_shape_cost(model: nn.Module, device: torch.device, has_graphs: bool) -> float:
    """Return the warm-up time of one batch shape, as the number of pixels that `model` trains on in that time."""
    if device.type != "cuda":
        return _CPU_WARMUP_PIXELS
    # Larger models use a GPU better, so their time grows about as the square root of their parameter count.
    slowdown = (sum(parameter.numel() for parameter in model.parameters()) / _REFERENCE_PARAMETER_COUNT) ** 0.5
    multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count
    pixels_per_second = _PIXELS_PER_SECOND_PER_MULTIPROCESSOR * multiprocessor_count / slowdown
    return pixels_per_second * (_GRAPHED_WARMUP_SECONDS if has_graphs else _EAGER_WARMUP_SECONDS)
