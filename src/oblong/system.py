"""The CPU and memory limits of this process, including those of its control groups."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

lazy import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_LIST = Path("/proc/self/cgroup")
_MAX_WORKER_COUNT = 16  # above this, memory bandwidth is the limit
# The number of ranks on this machine, as set by torchrun, Open MPI, MPICH and Slurm.
_LOCAL_WORLD_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


def get_local_world_size(world_size: int = 1) -> int:
    """Return the number of ranks on this machine, or `world_size` if no launcher has set it."""
    values = (os.environ.get(name, "") for name in _LOCAL_WORLD_SIZE_VARIABLES)
    return next((max(int(text), 1) for text in values if text.isdecimal()), world_size)


def get_default_worker_count(world_size: int = 1) -> int:
    """Return the number of CPUs for this rank, within the CPU affinity and any container quota."""
    affinity_count = os.process_cpu_count() or 1
    cpus_per_rank = min(os.cpu_count() or 1, get_cpu_quota()) / get_local_world_size(world_size)
    return max(min(affinity_count, math.ceil(cpus_per_rank), _MAX_WORKER_COUNT), 1)


@cache
def get_cpu_quota() -> float:
    """Return the control groups' CPU quota, in CPUs, or infinity."""
    quotas = [math.inf]
    for directory in _iter_cgroup_directories("cpu"):
        tokens = _read_tokens(directory / "cpu.max") or _read_tokens(directory / "cpu.cfs_quota_us") + _read_tokens(
            directory / "cpu.cfs_period_us"
        )
        if len(tokens) == 2 and tokens[0].isdecimal():
            quotas.append(int(tokens[0]) / int(tokens[1]))
    return min(quotas)


def get_available_memory() -> int:
    """Return the bytes that can be allocated without swapping or exceeding a container's limit."""
    byte_counts = [psutil.virtual_memory().available]
    for directory in _iter_cgroup_directories("memory"):
        usage = _read_tokens(directory / "memory.current") or _read_tokens(directory / "memory.usage_in_bytes")
        tokens = _read_tokens(directory / "memory.stat")
        stat = dict(zip(tokens[::2], tokens[1::2], strict=False))
        reclaimable = int(stat.get("total_inactive_file") or stat.get("inactive_file") or 0)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if usage and (limit := _read_tokens(directory / name)) and limit[0].isdecimal():
                byte_counts.append(int(limit[0]) - int(usage[0]) + reclaimable)
    return max(min(byte_counts), 0)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's control group and its ancestors, for cgroup v1 and v2."""
    for line in _read_tokens(CGROUP_LIST):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / directory for directory in (group, *group.parents))


def _read_tokens(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
