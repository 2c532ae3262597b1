"""Faster training on a CPU: the channels-last memory layout, and activations that reuse their memory pages."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from oblong.integrations.ultralytics.acceleration.hooks import TrainerHooks

# Parameters of glibc's mallopt(3), and their values outside training. The threshold is the one that Ultralytics sets.
_M_TRIM_THRESHOLD, _USUAL_TRIM_THRESHOLD = -1, 1 << 29
_M_MMAP_MAX, _USUAL_MMAP_MAX = -4, 65536


class CpuMixin(TrainerHooks):
    def set_model_attributes(self) -> None:
        """Convert the model here: it is on its device, and neither the optimizer nor the EMA refers to it yet."""
        super().set_model_attributes()
        # oneDNN's x86 kernels are native to this layout. Other backends convert each tensor, which is slower.
        is_faster = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if self.device.type == "cpu" and is_faster and self.args.channels_last is not False:
            self.model.to(memory_format=torch.channels_last)

    def _do_train(self) -> None:
        with retain_freed_memory() if self._is_memory_retained else nullcontext():
            super()._do_train()

    def validate(self) -> tuple[Any, Any]:
        with self._separate_whole_image_memory():
            return super().validate()

    def final_eval(self) -> None:
        with self._separate_whole_image_memory():
            super().final_eval()

    @property
    def _is_memory_retained(self) -> bool:
        return self.device.type == "cpu" and platform.libc_ver()[0] == "glibc"

    def _separate_whole_image_memory(self) -> AbstractContextManager[None]:
        """A whole image's tensors do not fit in the freed blocks of a step on crops, and would add to them."""
        return release_freed_memory() if self.options.crop and self._is_memory_retained else nullcontext()


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Within the block, glibc keeps freed memory for reuse. On exit it returns that memory to the system.

    By default it unmaps each step's activations, and the page faults in the next step take up to a third of its time.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _USUAL_TRIM_THRESHOLD)
        libc.malloc_trim(0)


@contextmanager
def release_freed_memory() -> Iterator[None]:
    """Return the memory that glibc has retained to the system, before and after the block."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    try:
        yield
    finally:
        libc.malloc_trim(0)
