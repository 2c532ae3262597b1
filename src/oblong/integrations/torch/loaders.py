"""Loaders for any trainer. They are not `DataLoader`s, so no trainer rebuilds them or shards their batches again."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from functools import partial
from typing import Any, Unpack

import torch
from numpy.typing import ArrayLike

from oblong.datasets import Dataset
from oblong.errors import OptionError
from oblong.geometry.letterbox import Fill, Interpolation
from oblong.geometry.sizing import Size, Sizing
from oblong.integrations.torch.compilation import allow_recompiles
from oblong.integrations.torch.device_transfer import DeviceTransfer
from oblong.integrations.torch.distributed import DistributedContext
from oblong.integrations.torch.sampler import BatchSampler, SampleIndex, SamplerOptions
from oblong.integrations.torch.samples import Letterboxed, collate
from oblong.integrations.torch.tensor_batch import TensorBatch, as_tensors
from oblong.loading import loader
from oblong.loading.batch import Batch
from oblong.planning.plan import Plan
from oblong.planning.resume_state import EpochPosition, Resumable, build_fingerprint

type Device = torch.device | str | int | None


class _TrainerLoaderMixin:
    batch_sampler = None
    device: Device
    epoch_context: Callable[[Any], AbstractContextManager[Any]] = nullcontext

    @property
    def sampler(self) -> Any:
        """Lightning calls `set_epoch` on a loader's `sampler`."""
        return self

    def _transfer_batches(
        self, batches: Callable[..., Generator[Any]], convert: Callable[[Any], Any] | None
    ) -> Generator[Any]:
        with self.epoch_context(self):
            yield from DeviceTransfer(self.device).transfer_batches(batches, convert or (lambda batch: batch))


class Loader(_TrainerLoaderMixin, loader.Loader):
    """`oblong.Loader` with its rank from `torch.distributed`. Every rank must create it, unless `world_size=1`.

    Args:
        convert: Converts each `Batch` on the loader's threads. None yields the `Batch` itself.
        device: The device of the result's tensors. For a GPU, they are pinned and copied asynchronously.
        rank, world_size: Override the values from `torch.distributed`.

    The other arguments are those of `oblong.Loader`.
    """

    def __init__(
        self,
        data: Dataset,
        size: int | Size | None = None,
        batch_size: int = 16,
        *,
        convert: Callable[[Batch], Any] | None = as_tensors,
        device: Device = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        plan = options.get("plan")
        self._distributed = DistributedContext.resolve(
            rank, plan.world_size if plan and plan.world_size > 1 else world_size
        )
        if plan is None:
            options["world_size"] = self._distributed.world_size
        elif plan.world_size != self._distributed.world_size:
            raise OptionError(
                f"The plan must be made with world_size={self._distributed.world_size}, or pass world_size=1."
            )
        with self._distributed.verify_across_ranks(lambda: self.fingerprint):
            super().__init__(data, size, batch_size, rank=self._distributed.rank, **options)
        self.convert, self.device = convert, device
        allow_recompiles(self.plan)

    @classmethod
    def for_evaluation(
        cls,
        data: Dataset,
        size: int | Size = 640,
        batch_size: int = 16,
        *,
        world_size: int | None = None,
        **options: Any,
    ) -> Loader:
        """Return a loader that yields each image once over all ranks, with the pixels that `letterbox` gives it."""
        sizing = {rule.name: options.pop(rule.name) for rule in fields(Sizing) if rule.name in options}
        distributed = DistributedContext.resolve(None, world_size)
        plan = Plan.for_evaluation(
            loader.validate_dataset(data).sizes, size, batch_size, world_size=distributed.world_size, **sizing
        )
        return cls(data, plan=plan, world_size=world_size, **options)

    @property
    def dataset(self) -> Dataset:
        return self.data

    def epoch(self, epoch: int, start: int = 0, *, convert: Callable[[Batch], Any] | None = None) -> Generator[Any]:
        self._distributed.validate_world_size()
        if self.rank == 0 and self.augment and (advice := self.get_advice_once()):
            logging.getLogger("oblong").warning(advice)
        batches = partial(super().epoch, epoch, start)
        return self._transfer_batches(lambda stage: batches(convert=stage), convert or self.convert)

    def iter_example_batches(self, *, convert: Callable[[Batch], Any] | None = None) -> Generator[Any]:
        batches = super().iter_example_batches
        convert = convert or self.convert or (lambda batch: batch)
        return DeviceTransfer(self.device).transfer_batches(lambda stage: batches(convert=stage), convert)


class DatasetLoader(_TrainerLoaderMixin, Resumable):
    """A `DataLoader` over `Letterboxed(dataset)` that counts its delivered batches, so that it can resume.

    Args:
        dataset: A map-style dataset. `Letterboxed` describes its samples, `fill` and `interpolation`.
        sizes: (N, 2) (height, width) of each image in `dataset`.
        convert, device: As in `Loader`, but `convert` takes a `TensorBatch` and runs in the caller's thread.
        num_workers: The number of `DataLoader` worker processes.
        loader_options: Further `DataLoader` keywords, such as `{"persistent_workers": True}`.
        size, batch_size, options: The arguments of `BatchSampler`.
    """

    def __init__(
        self,
        dataset: Any,
        sizes: ArrayLike,
        size: int | Size = 640,
        batch_size: int = 16,
        *,
        convert: Callable[[TensorBatch], Any] | None = None,
        device: Device = None,
        fill: Fill = None,
        interpolation: Interpolation = "linear",
        num_workers: int = 0,
        loader_options: Mapping[str, Any] = frozendict(),
        **options: Unpack[SamplerOptions],
    ) -> None:
        for name in options.keys() & {"augment", "recipe", "close_mosaic", "crop"}:
            raise OptionError(
                f"DatasetLoader only letterboxes, so it has no {name}=. For mosaic and the other augmentations, build "
                f"oblong.Dataset.from_memory(...) or Dataset.from_huggingface(...), and pass it to Loader({name}=...)."
            )
        self._sampler = BatchSampler(sizes, size, batch_size, **options)
        self.dataset, self.plan, self.convert, self.device = dataset, self._sampler.plan, convert, device
        if len(dataset) != len(self.plan.sizes):
            raise OptionError(f"The dataset has {len(dataset)} samples, but there are {len(self.plan.sizes)} sizes.")
        self._progress, self._positioned_sampler = EpochPosition(len(self._sampler)), _PositionedSampler(self._sampler)
        # With a private generator, starting an epoch does not advance the global one, so a resumed run matches.
        settings = {"num_workers": num_workers, "generator": torch.Generator(), **loader_options}
        self._render_fingerprint = build_fingerprint(fill=fill, interpolation=interpolation)
        samples = Letterboxed(dataset, fill, interpolation)
        self._loader = torch.utils.data.DataLoader(
            samples, batch_sampler=self._positioned_sampler, collate_fn=collate, **settings
        )
        allow_recompiles(self.plan)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._sampler.fingerprint | self._render_fingerprint

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any]:
        """Return the batches of `epoch`, from the step `start`."""
        self._sampler.distributed.validate_world_size()
        return self._transfer_batches(partial(self._iter_batches, epoch, start), self.convert)

    def _iter_batches(self, epoch: int, start: int, stage: Callable[[Any], Any]) -> Generator[Any]:
        self._positioned_sampler.position = epoch, start
        yield from self._progress.track_steps(map(stage, self._loader), epoch, start)


class _PositionedSampler:
    """The batch sampler of a `DatasetLoader`. It starts at `position`, an (epoch, step) pair."""

    def __init__(self, sampler: BatchSampler) -> None:
        self._sampler, self.position = sampler, (0, 0)

    def __iter__(self) -> Iterator[list[SampleIndex]]:
        return self._sampler.iter_batches(*self.position)
