"""oblong's loader, with the attributes that Ultralytics uses on a DataLoader."""

import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch

from oblong.integrations.torch.device_transfer import DeviceTransfer
from oblong.integrations.ultralytics.dataset_adapter import BatchDict, DatasetAdapter
from oblong.loading.loader import Loader


class DataLoaderAdapter:
    """Replaces Ultralytics' `InfiniteDataLoader`.

    Args:
        loader: Loads the images of `dataset`.
        dataset: Converts each batch to Ultralytics' dictionary.
        device: A CUDA device receives the batches asynchronously. Ultralytics moves them to any other device.
    """

    drop_last = False

    def __init__(self, loader: Loader, dataset: DatasetAdapter, device: torch.device) -> None:
        self.loader = loader
        self.dataset = dataset
        self.batch_size = loader.plan.batch_size
        self.num_workers = loader.workers
        self.sampler = _EpochSampler(loader)
        self._transfer = DeviceTransfer(device if device.type == "cuda" else None)
        self._iterators: weakref.WeakSet[Generator[BatchDict]] = weakref.WeakSet()

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        """Return True even on a rank without batches, where Ultralytics' validator would build its own loader."""
        return True

    def __iter__(self) -> Iterator[BatchDict]:
        # The generator starts at its first batch, so it sees a mosaic that was closed after this call.
        batches = self._transfer.transfer_batches(
            lambda send: self.loader.epoch(self.sampler.epoch, convert=send), self.dataset.convert_batch
        )
        self._iterators.add(batches)
        return batches

    def iter_example_batches(self) -> Iterator[BatchDict]:
        """Yield one real batch for each shape that this rank gets in the run, in host memory."""
        return self.loader.iter_example_batches(convert=self.dataset.convert_batch)

    def reset(self) -> None:
        """Do nothing. Ultralytics calls this to discard prefetched batches, and none exist between epochs."""

    def close(self) -> None:
        """Stop the threads of all unfinished iterators."""
        for batches in list(self._iterators):
            batches.close()


@dataclass
class _EpochSampler:
    """The image indices of this rank in `epoch`, in the order of delivery."""

    loader: Loader
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __iter__(self) -> Iterator[int]:
        return iter(self.loader.get_plan(self.epoch).epoch(self.epoch, self.loader.rank).batches.values.tolist())
