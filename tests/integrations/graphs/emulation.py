"""CUDA graph semantics on a CPU.

A capture records operators with their tensors and has no side effects. A replay runs the same operators on the same
memory, with Python values frozen as they were. Reading a tensor on the host during a capture is an error.
Streams and memory pools are not emulated.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
HOST_ACCESS_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh, aten.equal}


def is_host_access(operator, args):
    """Return whether the operator makes the host wait for a GPU."""
    if operator.overloadpacket in (aten.index, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operator.overloadpacket in HOST_ACCESS_OPERATORS


class EmulatedGraph(TorchDispatchMode):
    replay_count = 0

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten_values = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_host_access(operator, args):
            raise RuntimeError(f"{operator} synchronizes with the host during graph capture")
        written = [value for value, spec in zip(args, operator._schema.arguments, strict=False) if spec.is_write]
        if operator.overloadpacket is aten.native_batch_norm:  # its schema does not declare these writes
            written = args[3:5]
        self.overwritten_values += [(t.detach(), t.clone()) for t in tree_leaves(written) if t is not None]
        result = operator(*args, **kwargs)
        self.operations.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        EmulatedGraph.replay_count += 1
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.operations:
                for output, value in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                        output.data.copy_(value)


@contextmanager
def capture_graph(graph, **_):
    try:
        with graph:
            yield
    finally:
        for tensor, value in reversed(graph.overwritten_values):
            tensor.data.copy_(value)
        graph.overwritten_values.clear()


def emulate_cuda_graphs():
    """Return a context manager that points the graph and stream API of `torch.cuda` at the emulation."""
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=EmulatedGraph,
        graph=capture_graph,
        graph_pool_handle=mock.Mock(),
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        stream=lambda _: nullcontext(),
    )
