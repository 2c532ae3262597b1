"""Faster copies of the model and the optimizer for Ultralytics' checkpoints. The file's content is the same."""

from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from oblong.integrations.torch.overrides import override_attributes
from oblong.integrations.ultralytics.acceleration.hooks import TrainerHooks


class CheckpointMixin(TrainerHooks):
    """A base of GraphMixin, which admits only models with Ultralytics' standard structure."""

    def save_model(self) -> Any:
        """Ultralytics deep-copies the EMA and the optimizer's state, and then waits for each tensor's transfer."""
        if not self.is_using_graphs:
            return super().save_model()
        model = self.ema.ema
        optimizer_state = _CopiedState(tree_map_only(Tensor, _start_host_copy, self.optimizer.state_dict()))
        with (
            override_attributes("__deepcopy__", {model: lambda _: _copy_model_to_host(model)}),
            override_attributes("state_dict", {self.optimizer: lambda: optimizer_state}),
        ):
            _wait_for_copies(self.device)
            return super().save_model()


class _CopiedState(dict[str, Any]):
    """A state dictionary whose tensors are private copies already."""

    def __deepcopy__(self, _: object) -> dict[str, Any]:
        return dict(self)


def _copy_model_to_host(model: nn.Module) -> nn.Module:
    """Return a contiguous float16 copy of `model` in host memory, which shares all attributes that are not tensors."""

    @cache  # modules and tensors that occur twice are copied once
    def copy_member(member: Any) -> Any:
        if member is None:
            return None
        if isinstance(member, Tensor):
            dtype = torch.float16 if member.is_floating_point() else member.dtype
            value = _start_host_copy(member, dtype, torch.contiguous_format)
            return nn.Parameter(value, member.requires_grad) if isinstance(member, nn.Parameter) else value
        module = copy(member)
        attributes = vars(module)
        attributes.pop("__deepcopy__", None)
        for name in ("_parameters", "_buffers", "_modules"):
            attributes[name] = {key: copy_member(value) for key, value in attributes[name].items()}
        return module

    host_model = copy_member(model)
    copy_member.cache_clear()  # the closure is a reference cycle, which would keep the copies
    _wait_for_copies(next(model.parameters()).device)
    return host_model


def _start_host_copy(
    tensor: Tensor, dtype: torch.dtype | None = None, layout: torch.memory_format = torch.preserve_format
) -> Tensor:
    # Converting on the device first keeps the transfer itself a plain asynchronous copy.
    return tensor.detach().to(dtype or tensor.dtype, memory_format=layout).to("cpu", non_blocking=True, copy=True)


def _wait_for_copies(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()
