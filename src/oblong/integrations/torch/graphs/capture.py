"""CUDA graph capture, and the static tensors that graphs read and write."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch


class GraphError(RuntimeError):
    """The step cannot run as CUDA graphs. The message is the reason, as a clause."""


class GraphPool:
    """A capture stream and a memory pool.

    Graphs of one pool reuse each other's memory. They can be replayed in any order, provided that a tensor which one
    graph leaves for another is consumed before a third graph runs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._handle = torch.cuda.graph_pool_handle()

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run eager code on the capture stream, so that libraries create their per-stream state before a capture."""
        current_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current_stream.wait_stream(self._stream)

    def capture[Result](self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Record the kernels that `function` launches, without running them. Return the graph and the result."""
        graph = torch.cuda.CUDAGraph()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # destroying an unreferenced graph would invalidate this capture
        try:
            # "thread_local" lets a loader's threads pin and copy batches during the capture.
            with torch.cuda.graph(graph, pool=self._handle, stream=self._stream, capture_error_mode="thread_local"):
                return graph, function()
        finally:
            if was_gc_enabled:
                gc.enable()


class StaticBuffers:
    """Device memory at fixed addresses, shared between the graphs of all batch shapes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: dict[Hashable, torch.Tensor] = {}

    def get_tensor(self, name: Hashable, template: torch.Tensor) -> torch.Tensor:
        """Return a tensor with the shape, layout and dtype of `template`, which may be on the meta device.

        Tensors with the same `name` and dtype overlap, unless a later one is larger than all earlier ones.
        """
        key = name, template.dtype
        if key not in self._storages or len(self._storages[key]) < template.numel():
            self._storages[key] = torch.zeros(template.numel(), dtype=template.dtype, device=self._device)
        return self._storages[key].as_strided(template.shape, create_template(template).stride())


def create_template(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor without memory that has the shape, layout and dtype of `tensor`."""
    return torch.empty_like(tensor, device="meta")


def format_failure(error: BaseException) -> str:
    """Return why a capture failed with `error`, as a clause on one line."""
    if isinstance(error, GraphError):
        return str(error)
    while error.__context__ is not None:  # ending an invalid capture raises a second, less specific error
        error = error.__context__
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU has too little memory"
    first_line = str(error).strip().partition("\n")[0]
    return f"the capture failed ({type(error).__name__}: {first_line})"
