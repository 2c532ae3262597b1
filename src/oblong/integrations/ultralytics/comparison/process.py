"""Run a command, sample the memory of its process tree, and leave none of its processes behind."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_MIN_SAMPLE_INTERVAL_SECONDS = 0.5
_MAX_SAMPLING_FRACTION = 0.03  # of the wall time: reading a process's memory map slows that process down
_EXIT_TIMEOUT_SECONDS = 5


def run_monitored(command: Sequence[str], environment: Mapping[str, str], log_path: Path) -> tuple[int, int]:
    """Run `command` with its output in `log_path`. Return its exit status and its peak memory in bytes."""
    peak_bytes = 0
    processes: set[psutil.Process] = set()
    with log_path.open("wb") as log:
        child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            start = time.perf_counter()
            tree = _list_process_tree(root)
            processes.update(tree)
            peak_bytes = max(peak_bytes, sum(map(_get_memory_bytes, tree)))
            with suppress(subprocess.TimeoutExpired):
                child.wait(max((time.perf_counter() - start) / _MAX_SAMPLING_FRACTION, _MIN_SAMPLE_INTERVAL_SECONDS))
    finally:
        # A crashed child's workers are no longer its descendants, so the earlier samples identify them.
        if child.poll() is None:
            processes.update(_list_process_tree(psutil.Process(child.pid)))
        child.kill()
        child.wait()
        descendants = [process for process in processes if process.is_running()]
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, _EXIT_TIMEOUT_SECONDS)
    return child.returncode, peak_bytes


def _list_process_tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _get_memory_bytes(process: psutil.Process) -> int:
    """On Linux the proportional set size, which counts a page that forked workers share only once."""
    try:
        return int(process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss)
    except psutil.Error:  # the process is exiting
        return 0
