"""A training step without side effects, and the comparison of its replay with its eager run."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import PyTree, tree_leaves

from oblong.integrations.torch.graphs.capture import GraphError
from oblong.integrations.torch.graphs.flat_gradient import FlatGradient

# Relative errors. Both runs use the same kernels for the model, so what remains is the order of atomic additions, the
# rounding of gradients to 16 bits and, rarely, a tie that a loss resolves differently.
VALUE_TOLERANCE = 5e-3
_GRADIENT_TOLERANCE = 5e-2


@dataclass(frozen=True, slots=True)
class StepResult:
    """What one forward and backward pass produced, in host memory."""

    losses: list[Tensor]
    gradient: Tensor
    buffers: Tensor


def run_trial_step(model: nn.Module, flat_gradient: FlatGradient, compute_loss: Callable[[], PyTree]) -> StepResult:
    """Differentiate the first tensor that `compute_loss` returns, then restore buffers, gradients and generators."""
    with preserve_training_state(model):
        losses = tree_leaves(compute_loss())
        losses[0].sum().backward()
        gradient = flat_gradient.collect_gradients()
        buffers = torch.cat([gradient[:0], *(buffer.flatten() for buffer in model.buffers())])
        return StepResult([loss.detach().cpu() for loss in losses], gradient.to("cpu", copy=True), buffers.cpu())


def verify_replay(actual: StepResult, expected: StepResult) -> None:
    """Raise a GraphError unless the replay's result, `actual`, is the eager step's, `expected`."""
    for actual_loss, expected_loss in zip(actual.losses, expected.losses, strict=True):
        verify_tensor("the replayed loss", actual_loss, expected_loss, VALUE_TOLERANCE)
    verify_tensor("the replayed gradient", actual.gradient, expected.gradient, _GRADIENT_TOLERANCE)
    verify_tensor("a replayed buffer", actual.buffers, expected.buffers, VALUE_TOLERANCE)


def verify_tensor(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise a GraphError unless the relative Euclidean error of `actual` is at most `tolerance`."""
    expected = expected.detach().float()
    error, norm = (actual.detach() - expected).norm(), expected.norm()
    if not norm.isfinite():
        raise GraphError(f"{name} cannot be verified, since the eager result is not finite")
    if not error <= tolerance * norm:
        raise GraphError(f"{name} differs from the eager one by {error / norm:.1%}")


@contextmanager
def preserve_training_state(model: nn.Module) -> Iterator[None]:
    """Clear the gradients of `model`, and restore them on exit together with its buffers and all global generators."""
    parameters, buffers = list(model.parameters()), list(model.buffers())
    gradients, buffer_values = [parameter.grad for parameter in parameters], [buffer.clone() for buffer in buffers]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    model.zero_grad()
    try:
        with torch.random.fork_rng([parameters[0].device] if parameters[0].is_cuda else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for buffer, value in zip(buffers, buffer_values, strict=True):
            buffer.detach().copy_(value)


@contextmanager
def forbid_host_randomness(device: torch.device) -> Iterator[None]:
    """Raise a GraphError if the block draws a random number on the host, which every replay would repeat."""

    def get_generator_states() -> tuple[object, ...]:
        torch_state = None if device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
        return random.getstate(), repr(np.random.get_state()), torch_state  # noqa: NPY002

    states = get_generator_states()
    yield
    if get_generator_states() != states:
        raise GraphError("the model draws random numbers on the host")
