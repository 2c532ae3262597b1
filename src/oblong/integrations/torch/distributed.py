"""Rank detection, consistency checks and gathering for `torch.distributed`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from oblong.errors import OblongError, OptionError
from oblong.planning.resume_state import format_mismatches


def _get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


@dataclass(frozen=True, slots=True)
class DistributedContext:
    """The rank of this process among those that share the data. `is_explicit` means that the user set `world_size`."""

    rank: int | None
    world_size: int
    is_explicit: bool

    @classmethod
    def resolve(cls, rank: int | None, world_size: int | None) -> DistributedContext:
        process_rank, process_count = _get_rank_and_world_size()
        resolved_size = process_count if world_size is None else world_size
        return cls(
            process_rank if rank is None and resolved_size == process_count else rank,
            resolved_size,
            world_size is not None,
        )

    @property
    def spans_all_processes(self) -> bool:
        return self.world_size == _get_rank_and_world_size()[1] > 1

    def validate_world_size(self) -> None:
        """Refuse a loader created before the process group, which would give every rank the same batches."""
        if not self.is_explicit and self.world_size < (process_count := _get_rank_and_world_size()[1]):
            raise OptionError(
                f"The loader was created before torch.distributed started its {process_count} ranks. "
                "Create it afterward (with Lightning, in train_dataloader()), or pass world_size=1 for no sharding."
            )

    @contextmanager
    def verify_across_ranks(self, get_fingerprint: Callable[[], Mapping[str, object]]) -> Iterator[None]:
        """Wrap the construction of a loader. Unless all ranks succeed with equal fingerprints, all raise
        `OptionError`.
        """
        if not self.spans_all_processes:
            yield
            return
        try:
            yield
        except OblongError as error:
            gather([str(error)])
            raise
        results: list[Any] = gather([get_fingerprint()])
        for rank, result in enumerate(results):
            if isinstance(result, str):
                raise OptionError(f"Rank {rank} failed: {result}")
            if mismatches := format_mismatches(results[0], result, "on rank 0", f"on rank {rank}"):
                raise OptionError(f"The ranks disagree: {mismatches}. Give every rank the same dataset and options.")


def gather[Item](items: Iterable[Item]) -> list[Item]:
    """Return the `items` of all ranks, on every rank. The ranks may have different item counts, including 0."""
    rank_items: list[Any] = [list(items)] * _get_rank_and_world_size()[1]
    if len(rank_items) > 1:
        dist.all_gather_object(rank_items, rank_items[0])
    return [*shard for shard in rank_items]
