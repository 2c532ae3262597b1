"""Host-to-device copies that overlap with the GPU's computation."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


@cache
def _get_copy_stream(device_index: int) -> torch.cuda.Stream:
    """Torch cycles through 32 streams for each priority. At its own priority, this one is never a capture stream."""
    return torch.cuda.Stream(device_index, priority=-1)


class DeviceTransfer:
    """Moves the tensors of each batch to `device`, or leaves them if it is None."""

    def __init__(self, device: torch.device | str | int | None) -> None:
        self._device, self._stream = None if device is None else torch.device(device), None
        if self._device and self._device.type == "cuda":
            # Each thread has its own current device, so a bare "cuda" must be resolved here.
            index = torch.cuda.current_device() if self._device.index is None else self._device.index
            self._stream = _get_copy_stream(index)
            self._device = self._stream.device

    def transfer_batches(
        self, create_batches: Callable[[Callable[[Any], Any]], Generator[Any]], convert: Callable[[Any], Any]
    ) -> Generator[Any]:
        """Yield `convert(batch)` on the device. `create_batches` applies its argument to each batch, on its threads."""
        return self._wait_for_copies(create_batches(lambda batch: self._start_copy(convert(batch))))

    def _start_copy(self, batch: Any) -> tuple[Any, Any]:
        """Pin `batch` and enqueue its copy. Return the result and the event that marks its end."""
        if self._stream is None:
            return batch, None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            device_batch = tree_map_only(
                torch.Tensor, lambda tensor: tensor.pin_memory().to(self._device, non_blocking=True), batch
            )
            return device_batch, self._stream.record_event()

    def _wait_for_copies(self, transfers: Generator[Any]) -> Generator[Any]:
        with closing(transfers):
            for batch, copy_event in transfers:
                if copy_event is None:
                    if self._device:
                        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), batch)
                    yield batch
                    continue
                current_stream = torch.cuda.current_stream(self._device)
                current_stream.wait_event(copy_event)
                for tensor in tree_leaves(batch):
                    if isinstance(tensor, torch.Tensor):
                        # Otherwise its memory could be reused while the model still reads it.
                        tensor.record_stream(current_stream)
                yield batch
