"""A model whose training passes are replayed from CUDA graphs, after a comparison with its eager passes."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import PyTree, tree_leaves, tree_map

from oblong.integrations.torch.depthwise import ContiguousDepthwise
from oblong.integrations.torch.distributed import gather
from oblong.integrations.torch.graphs.capture import (
    GraphError,
    GraphPool,
    StaticBuffers,
    create_template,
    format_failure,
)
from oblong.integrations.torch.graphs.flat_gradient import FlatGradient
from oblong.integrations.torch.graphs.shape_graphs import CallTemplate, InputKey, ReplayContext, ShapeGraphs
from oblong.integrations.torch.graphs.verification import (
    forbid_host_randomness,
    preserve_training_state,
    run_trial_step,
    verify_replay,
)

_LOG = logging.getLogger("oblong")
# Eager code, such as validation, cannot use the graphs' pool. It needs this much memory, as a fraction of the pool.
_MIN_FREE_FRACTION = 0.5


class GraphedModel:
    """Call this in place of `model` in a training step. The loss, `backward()` and the optimizer stay as they are.

    A call is eager until `capture` succeeds, and afterwards in evaluation mode or with a shape that was not captured.
    `model` is not modified, so it is still the object to optimize, evaluate and save.

    Args:
        model: A module that takes one image tensor and returns tensors, in any nesting of tuples, lists and
            dictionaries. If it is a DistributedDataParallel, gradients are averaged over its ranks.
        log_fallback: Receives one line with the reason when training continues without graphs.
    """

    def __init__(self, model: nn.Module, log_fallback: Callable[[str], object] = _LOG.warning) -> None:
        self._model, self._log_fallback = model, log_fallback
        self._module: nn.Module = model.module if isinstance(model, DistributedDataParallel) else model
        self._graphs: dict[InputKey, ShapeGraphs] = {}
        self._templates: dict[InputKey, CallTemplate] | None = None  # filled by the eager runs within `capture`
        #: The memory pool and the flat gradient, while graphs are in use.
        self.context: ReplayContext | None = None

    @property
    def graph_count(self) -> int:
        """The number of input shapes that are replayed."""
        return len(self._graphs)

    def __call__(self, images: Tensor) -> PyTree:
        """Return `model(images)` for a (B, C, H, W) tensor. Call `backward()` on the loss before the next call."""
        if self._templates is not None:
            return self._run_trial_forward(images, self._templates)
        if not (self._module.training and torch.is_grad_enabled()):
            return self._model(images)
        if self._graphs and self._get_signature() != self._signature:
            self.release("the model's parameters, modes or hooks changed after the capture")
        if not self._graphs:
            return self._model(images)
        graphs = None if images.requires_grad else self._graphs.get(InputKey.from_images(images))
        outputs = graphs(images) if graphs else self._module(images)
        if isinstance(self._model, DistributedDataParallel) and self._model.require_backward_grad_sync:
            self._average_after_backward(outputs, self._model)
        return outputs

    def capture[Batch](self, batches: Iterable[Batch], compute_loss: Callable[[Batch], PyTree]) -> bool:
        """Capture the graphs, and compare each replay's loss and gradients with the eager step's.

        Weights, buffers, gradients and random generators are left as they were. Every rank must call this.

        Args:
            batches: One real batch for each shape, such as `loader.iter_example_batches()`.
            compute_loss: The training step up to the loss, including any autocast. It calls this object once, and
                returns the loss, or the loss followed by other tensors to compare.

        Returns:
            Whether graphs are in use. If not, the reason has been logged.
        """
        self.release()
        reason = None
        try:
            self._capture_and_verify([partial(compute_loss, batch) for batch in batches])
        except Exception as error:  # whatever is wrong, the eager step either works or reports it in context
            reason = format_failure(error)
        finally:
            self._templates = None
        if isinstance(self._model, DistributedDataParallel):
            reason = next(filter(None, gather([reason])), None)
        if reason:
            self.release(reason)
        return not reason

    def release(self, reason: str | None = None) -> None:
        """Free all graphs, so that later calls are eager. A `reason` is logged."""
        self._graphs, self.context = {}, None
        torch.cuda.empty_cache()
        if reason:
            self._log_fallback(f"Training without CUDA graphs, because {reason}.")

    def _capture_and_verify(self, steps: list[Callable[[], PyTree]]) -> None:
        module = self._module
        self._submodules = list(module.modules())
        self._tensors = [*module.parameters(), *module.buffers()]
        self._signature = self._get_signature()
        if not module.training:
            raise GraphError("the model is in evaluation mode")
        if any(map(_count_hooks, self._submodules)):
            raise GraphError("the model has hooks, which a replay would not call")
        device = self._tensors[0].device
        try:
            pool = GraphPool(device)
        except RuntimeError, ValueError, AssertionError:
            raise GraphError(f"the device is {device.type}, not cuda") from None
        flat_gradient = FlatGradient([parameter for parameter in module.parameters() if parameter.requires_grad])

        # All eager steps come first: they cannot use the pool, so running one beside it would double the memory.
        templates: dict[InputKey, CallTemplate] = {}
        self._templates = templates
        with pool.use_capture_stream():
            expected_results = [run_trial_step(module, flat_gradient, step) for step in steps]
        if not templates:
            raise GraphError("compute_loss did not call the GraphedModel")
        torch.cuda.empty_cache()
        reserved_bytes = torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
        context = ReplayContext(pool, StaticBuffers(device), flat_gradient)
        with preserve_training_state(module):
            # The largest shape is first, so that the others fit into the blocks that it leaves in the pool.
            for key in sorted(templates, key=lambda key: key.shape.numel(), reverse=True):
                self._graphs[key] = ShapeGraphs(context, templates[key], partial(self._run_captured_forward, key))
        for step, expected in zip(steps, expected_results, strict=True):
            verify_replay(run_trial_step(module, flat_gradient, step), expected)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            pool_bytes = torch.cuda.memory_reserved(device) - reserved_bytes
            if torch.cuda.mem_get_info(device)[0] < _MIN_FREE_FRACTION * pool_bytes:
                raise GraphError("the GPU has too little memory left for validation")
        self.context = context

    def _run_trial_forward(self, images: Tensor, templates: dict[InputKey, CallTemplate]) -> PyTree:
        key = InputKey.from_images(images)
        if self._graphs:
            return self._graphs[key](images)
        with ContiguousDepthwise(), forbid_host_randomness(images.device):
            outputs = self._module(images)
        if not all(isinstance(output, Tensor) for output in tree_leaves(outputs)):
            raise GraphError("the model returns a value that is not a tensor")
        templates[key] = CallTemplate(create_template(images), tree_map(create_template, outputs))
        return outputs

    def _run_captured_forward(self, key: InputKey, images: Tensor) -> tuple[PyTree, list[Tensor]]:
        # Aliases have no AccumulateGrad nodes from another stream, which would invalidate the capture.
        parameters = self._module.named_parameters()
        aliases = {name: value.detach().requires_grad_() for name, value in parameters if value.requires_grad}
        with key.use_autocast(images.device), ContiguousDepthwise():
            return functional_call(self._module, aliases, (images,)), list(aliases.values())

    def _get_signature(self) -> tuple[list[tuple[bool, int]], list[tuple[bool, int]]]:
        """Return the state of the model that the graphs depend on."""
        return (
            [(module.training, _count_hooks(module)) for module in self._submodules],
            [(tensor.requires_grad, tensor.data_ptr()) for tensor in self._tensors],
        )

    def _average_after_backward(self, outputs: PyTree, wrapper: DistributedDataParallel) -> None:
        """Replays bypass the reducer of `wrapper`, so the ranks would diverge without this."""
        assert self.context is not None
        average = partial(self.context.flat_gradient.average_over_ranks, wrapper.process_group)
        torch.autograd.graph.register_multi_grad_hook(
            [output for output in tree_leaves(outputs) if output.requires_grad],
            lambda _: torch.autograd.Variable._execution_engine.queue_callback(average),
            mode="any",
        )


def _count_hooks(module: nn.Module) -> int:
    return len(module._forward_pre_hooks) + len(module._forward_hooks) + len(module._backward_hooks)
