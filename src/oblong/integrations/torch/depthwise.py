"""Depthwise convolutions that need no warm-up for each input shape."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class ContiguousDepthwise(TorchFunctionMode):
    """Within this context, channels-last depthwise convolutions on a GPU run in the contiguous layout.

    For the channels-last layout, cuDNN compiles their kernels for each new input shape, which takes seconds.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if len(args) == 7 and func == torch.conv2d:  # as nn.Conv2d calls it
            features, weight, *_, group_count = args
            if features.is_cuda and features.ndim == 4 and features.stride(1) == 1 < group_count == features.shape[1]:
                # `contiguous` would not change a (C, 1, H, W) weight, whose strides also select the layout.
                weight = weight.clone(memory_format=torch.contiguous_format)
                output = func(features.contiguous(), weight, *args[2:])
                return output.contiguous(memory_format=torch.channels_last)
        return func(*args, **kwargs or {})
