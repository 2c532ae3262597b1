"""The gradients of all parameters in one tensor, and an optimizer step that does not wait for the GPU."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNMENT = 8  # elements; multi-tensor kernels use vector loads only on aligned tensors


class FlatGradient:
    """Graphs write to fixed addresses, so each `.grad` is a view of `values`.

    A `.grad` may still be set to None or replaced between steps, as `optimizer.zero_grad()` does.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        lengths = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        self.values = parameters[0].new_zeros(sum(lengths))
        self.views = [
            self.values.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset)
            for parameter, offset in zip(parameters, accumulate(lengths, initial=0), strict=False)
        ]

    def collect_gradients(self) -> Tensor:
        """Make `values` equal to the parameters' `.grad`, with zeros for None, and return it."""
        unset_views = []
        for parameter, view in zip(self._parameters, self.views, strict=True):
            if (gradient := parameter.grad) is None:
                unset_views.append(view)
            elif gradient is not view:
                parameter.grad = view.copy_(gradient)
        if len(unset_views) == len(self.views):
            self.values.zero_()
        elif unset_views:
            torch._foreach_zero_(unset_views)
        return self.values

    def attach_views(self, indices: Iterable[int]) -> None:
        """Set `.grad` of the parameters with these `indices`. An optimizer skips the others, as after an eager step."""
        for index in indices:
            if self._parameters[index].grad is None:
                self._parameters[index].grad = self.views[index]

    def add_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        """Add one gradient, or None, for each parameter."""
        pairs = [(view, value) for view, value in zip(self.views, gradients, strict=True) if value is not None]
        torch._foreach_add_([view for view, _ in pairs], [_match_strides(value, view) for view, value in pairs])

    def average_over_ranks(self, group: dist.ProcessGroup) -> None:
        """Do what DistributedDataParallel does after a backward pass, in one collective call."""
        dist.all_reduce(self.collect_gradients().div_(group.size()), group=group)
        self.attach_views(range(len(self.views)))

    def clip_norm(self, max_norm: float) -> Tensor:
        """Scale the gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm before that."""
        norm = self.collect_gradients().square().sum().sqrt()
        self.values.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    @torch.no_grad()
    def step_if_finite(self, optimizer: torch.optim.Optimizer, norm: Tensor) -> None:
        """Run `optimizer.step()`, and undo it on the device unless the gradient's `norm` is finite.

        `GradScaler.step` reads that condition on the host for optimizers that are not fused. This requires an optimizer
        whose state is momentum buffers that start at zero.
        """

        def list_state() -> list[Tensor]:
            buffers = [value for state in optimizer.state.values() for value in state.values() if value is not None]
            return [*self._parameters, *buffers]

        is_finite = norm.isfinite().to(self.values.dtype)
        self.values.nan_to_num_(0, 0, 0)
        tensors = list_state()
        previous_values = torch._foreach_mul(tensors, 1 - is_finite)
        optimizer.step()
        torch._foreach_mul_(list_state(), is_finite)
        torch._foreach_add_(tensors, previous_values)


def _match_strides(source: Tensor, target: Tensor) -> Tensor:
    """Return `source` with the strides of `target`, which keeps `_foreach_add_` on its single-kernel path."""
    dimensions = zip(source.stride(), target.stride(), target.shape, strict=True)
    if all(actual == expected or length == 1 for actual, expected, length in dimensions):
        return source.as_strided(target.shape, target.stride())
    return torch.empty_like(target).copy_(source)
