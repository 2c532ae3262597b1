"""A plan as the batch sampler of a standard `DataLoader`."""

from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from oblong.errors import OptionError
from oblong.geometry.sizing import Fit, Size
from oblong.integrations.torch.distributed import DistributedContext
from oblong.planning.config import PlanOptions
from oblong.planning.plan import BasePlan, Plan
from oblong.planning.resume_state import EpochPosition, Resumable, build_fingerprint


class SampleIndex(int):
    """A dataset index that also carries the image's letterbox geometry and random seed to a worker process."""

    source_size: Size
    resized_size: Size
    canvas: Size
    fit: Fit
    seed: int


class SamplerOptions(PlanOptions, total=False):
    """The keywords of `BatchSampler`."""

    rank: int | None
    world_size: int | None
    evaluation: bool


class BatchSampler(Resumable):
    """Yields this rank's batches of a `Plan`, one epoch for each iteration. Use it with `Letterboxed` and `collate`.

    Its state counts the yielded batches. A `DataLoader` with workers prefetches, so save through `StatefulDataLoader`.

    Args:
        sizes: (N, 2) (height, width) of each image in the dataset.
        rank, world_size: Override the values from `torch.distributed`.
        evaluation: Use `Plan.for_evaluation`.
        size, batch_size, plan_options: The arguments of `Plan`.
    """

    def __init__(
        self,
        sizes: ArrayLike,
        size: int | Size = 640,
        batch_size: int = 16,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        evaluation: bool = False,
        **plan_options: Unpack[PlanOptions],
    ) -> None:
        self.distributed = DistributedContext.resolve(rank, world_size)
        build_plan: Callable[..., BasePlan] = Plan.for_evaluation if evaluation else Plan
        with self.distributed.verify_across_ranks(lambda: self.fingerprint):
            self.plan: BasePlan = build_plan(
                sizes, size, batch_size, world_size=self.distributed.world_size, **plan_options
            )
        self.rank = self.plan.validate_rank(self.distributed.rank)
        self._progress = EpochPosition(len(self.plan.epoch(0, self.rank)))

    @cached_property
    def fingerprint(self) -> dict[str, object]:
        return build_fingerprint(images=len(self.plan.sizes), sizes=self.plan.sizes, **self.plan.config.to_stored())

    @property
    def sampler(self) -> Self:
        """Trainers call `set_epoch` on a batch sampler's `sampler`."""
        return self

    @property
    def drop_last(self) -> bool:
        """Always False. A trainer reads this only to shard the batches, which is refused with several ranks."""
        if self.plan.world_size > 1:
            raise OptionError(
                "oblong's BatchSampler already shards the batches by rank, and the trainer would shard them "
                "again. Use oblong.integrations.torch.DatasetLoader in place of the DataLoader."
            )
        return False

    def epoch(self, epoch: int, start: int = 0) -> Generator[list[SampleIndex]]:
        self.distributed.validate_world_size()
        return self._progress.track_steps(self.iter_batches(epoch, start), epoch, start)

    def iter_batches(self, epoch: int, start: int = 0) -> Iterator[list[SampleIndex]]:
        """Yield the batches of `epoch` from the step `start`, without changing `position`."""
        plan = self.plan
        for step_index, step in enumerate(plan.epoch(epoch, self.rank)[start:], start):
            entropy = plan.get_step_seed(epoch, self.rank, step_index)
            seeds = np.random.SeedSequence(entropy).generate_state(len(step.indices)).tolist()
            batch = list(map(SampleIndex, step.indices.tolist()))
            for index, resized_size, seed in zip(batch, plan.get_resized_sizes(step).tolist(), seeds, strict=True):
                index.source_size, index.resized_size = tuple(plan.sizes[index].tolist()), tuple(resized_size)
                index.canvas, index.fit, index.seed = step.canvas, plan.sizing.fit, seed
            yield batch
