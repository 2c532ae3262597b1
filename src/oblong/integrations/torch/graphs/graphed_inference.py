"""Evaluation passes as CUDA graphs that reuse the memory of the training graphs."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import PyTree, tree_leaves, tree_map

from oblong.integrations.torch.depthwise import ContiguousDepthwise
from oblong.integrations.torch.graphs.capture import create_template
from oblong.integrations.torch.graphs.shape_graphs import CallTemplate, InputKey, ReplayContext, ShapeGraphs
from oblong.integrations.torch.graphs.verification import VALUE_TOLERANCE, verify_tensor


class GraphedInference:
    """Replaces `model(images)` in evaluation mode. The first call with a shape is eager, and verifies its graph."""

    def __init__(self, model: nn.Module, context: ReplayContext) -> None:
        self._model, self._context = model, context
        self._addresses = self._get_addresses()
        self._graphs: dict[InputKey, ShapeGraphs] = {}
        self._constants: list[Tensor] = []

    def is_valid_for(self, model: nn.Module) -> bool:
        """Return whether the graphs read the weights of `model`."""
        return model is self._model and self._get_addresses() == self._addresses

    def __call__(self, images: Tensor) -> PyTree:
        key = InputKey.from_images(images)
        if key in self._graphs:
            return self._graphs[key](images)
        with self._context.pool.use_capture_stream():
            outputs, _ = self._run_forward(key, images)
        # A detection head caches its anchors for one shape only, but this graph reads them in every replay.
        attributes = [*vars(module).values() for module in self._model.modules()]
        self._constants += [value for value in attributes if isinstance(value, Tensor)]
        template = CallTemplate(create_template(images), tree_map(create_template, outputs))
        graphs = ShapeGraphs(self._context, template, partial(self._run_forward, key))
        for actual, expected in zip(tree_leaves(graphs(images)), tree_leaves(outputs), strict=True):
            verify_tensor("a replayed prediction", actual, expected, VALUE_TOLERANCE)
        self._graphs[key] = graphs
        return outputs

    @torch.no_grad()
    def _run_forward(self, key: InputKey, images: Tensor) -> tuple[PyTree, list[Tensor]]:
        with key.use_autocast(images.device), ContiguousDepthwise():
            return type(self._model).forward(self._model, images), []  # the instance's `forward` may be this object

    def _get_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in (*self._model.parameters(), *self._model.buffers())]
