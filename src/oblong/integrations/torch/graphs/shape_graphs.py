"""The forward and backward graphs of a model for one input shape, as an autograd function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import PyTree, tree_flatten, tree_leaves, tree_unflatten

from oblong.integrations.torch.graphs.capture import GraphError, GraphPool, StaticBuffers
from oblong.integrations.torch.graphs.flat_gradient import FlatGradient


class InputKey(NamedTuple):
    """What selects the graphs for a call."""

    shape: torch.Size
    dtype: torch.dtype
    autocast_dtype: torch.dtype | None

    @classmethod
    def from_images(cls, images: Tensor) -> Self:
        device_type = images.device.type
        autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return cls(images.shape, images.dtype, autocast_dtype)

    def use_autocast(self, device: torch.device) -> torch.autocast:
        """Return this key's autocast context, without the weight cache, whose tensors a graph would outlive."""
        is_enabled = self.autocast_dtype is not None
        return torch.autocast(device.type, self.autocast_dtype, enabled=is_enabled, cache_enabled=False)


@dataclass(frozen=True, slots=True)
class CallTemplate:
    """The input and the outputs of an eager call, as tensors without memory."""

    images: Tensor
    outputs: PyTree


@dataclass(slots=True)
class ReplayContext:
    """What the graphs of all shapes share. `forward_count` identifies the pass whose activations are in the pool."""

    pool: GraphPool
    buffers: StaticBuffers
    flat_gradient: FlatGradient
    forward_count: int = 0


class ShapeGraphs:
    """Two graphs, between which any loss can run. The backward graph adds to the flat gradient."""

    def __init__(
        self,
        context: ReplayContext,
        template: CallTemplate,
        run_forward: Callable[[Tensor], tuple[PyTree, list[Tensor]]],
    ) -> None:
        """Capture `run_forward`, which returns the outputs and, in the flat gradient's order, the parameters.

        Without parameters there is no backward graph.
        """
        self._context = context
        self._images = context.buffers.get_tensor("images", template.images)
        output_templates, self._output_spec = tree_flatten(template.outputs)
        # Each buffer carries an output out of the forward graph, and later its gradient into the backward graph.
        self._buffers = [context.buffers.get_tensor(index, output) for index, output in enumerate(output_templates)]

        def launch_forward() -> tuple[list[Tensor], list[Tensor]]:
            outputs, parameters = run_forward(self._images)
            for buffer, output in zip(self._buffers, tree_leaves(outputs), strict=True):
                buffer.copy_(output.detach())
            return tree_leaves(outputs), parameters

        self._forward_graph, (outputs, parameters) = context.pool.capture(launch_forward)
        self._parameter_indices = [_find_dependencies(output, parameters) for output in outputs]

        def launch_backward() -> None:
            pairs = [pair for pair in zip(outputs, self._buffers, strict=True) if pair[0].requires_grad]
            roots, root_gradients = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(roots, parameters, root_gradients, allow_unused=True)
            context.flat_gradient.add_gradients(gradients)

        if parameters:
            self._backward_graph, _ = context.pool.capture(launch_backward)

    def __call__(self, images: Tensor) -> PyTree:
        # Autograd calls `backward` only for a function with an input that requires a gradient.
        return tree_unflatten(_Replay.apply(self, images, torch.empty(0, requires_grad=True)), self._output_spec)

    def replay_forward(self, images: Tensor) -> tuple[int, list[Tensor], list[Tensor]]:
        """Return the index of this pass, copies of the outputs, and those among them that have no gradient."""
        self._images.copy_(images)
        self._forward_graph.replay()
        self._context.forward_count += 1
        outputs = [buffer.clone() for buffer in self._buffers]
        constants = [output for output, indices in zip(outputs, self._parameter_indices, strict=True) if not indices]
        return self._context.forward_count, outputs, constants

    def replay_backward(self, forward_index: int, output_gradients: Sequence[Tensor | None]) -> None:
        if forward_index != self._context.forward_count:
            raise GraphError(
                "GraphedModel keeps the activations of one forward pass for one backward pass. Call backward() once "
                "after each call, or call the model itself for further passes."
            )
        self._context.forward_count += 1
        reached_indices: set[int] = set()
        for buffer, gradient, indices in zip(self._buffers, output_gradients, self._parameter_indices, strict=True):
            if gradient is None:
                buffer.zero_()
            else:
                buffer.copy_(gradient)
                reached_indices |= indices
        self._context.flat_gradient.collect_gradients()
        self._backward_graph.replay()
        self._context.flat_gradient.attach_views(reached_indices)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: ShapeGraphs, images: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        ctx.graphs = graphs
        ctx.forward_index, outputs, constants = graphs.replay_forward(images)
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[None, None, None]:
        ctx.graphs.replay_backward(ctx.forward_index, output_gradients)
        return None, None, None


def _find_dependencies(output: Tensor, parameters: Sequence[Tensor]) -> set[int]:
    """Return the indices of the `parameters` that a gradient of `output` reaches."""
    visited: set[Any] = {None}
    pending = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    leaf_ids = {id(output), *(id(node.variable) for node in visited if hasattr(node, "variable"))}
    return {index for index, parameter in enumerate(parameters) if id(parameter) in leaf_ids}
