"""A thread pool that runs jobs ahead of the caller and yields their results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager

import cv2

from oblong.errors import OblongError
from oblong.loading.fork_safety import run_task

type Task = Callable[[], object]
type Job[Result] = tuple[Sequence[Task], Callable[[], Result]]
"""Tasks that can run in parallel, and the function that returns the result after all of them."""


def prefetch_ordered[Result](jobs: Iterable[Job[Result]], workers: int, stop: threading.Event) -> Generator[Result]:
    """Yield each job's result in order. Closing the generator sets `stop` and joins the `workers` threads."""
    if not workers:
        for tasks, finish in jobs:
            yield _finish_job((), tasks, finish)
        return
    process_id = os.getpid()
    with _disable_opencv_threads(), ThreadPoolExecutor(workers, "oblong") as pool:
        try:
            for future in _submit_jobs(jobs, pool, workers):
                yield future.result()
                if os.getpid() != process_id:
                    raise OblongError(
                        f"This iterator's threads belong to process {process_id}, and do not exist in the forked "
                        f"process {os.getpid()}. Iterate over the loader again in the forked process."
                    )
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=os.getpid() == process_id)


def _submit_jobs[Result](jobs: Iterable[Job[Result]], pool: Executor, workers: int) -> Iterator[Future[Result]]:
    """Yield a future for each job, with enough later jobs submitted to keep `workers` threads busy."""
    pending: deque[tuple[Future[Result], int]] = deque()
    for tasks, finish in jobs:
        # The queue is FIFO, so the last task waits only for tasks that have left the queue.
        futures = [pool.submit(run_task, task) for task in tasks[:-1]]
        pending.append((pool.submit(_finish_job, futures, tasks[-1:], finish), len(tasks)))
        # A finished job is yielded before the queue is full. The queue never shrinks, and grows whenever one is late.
        if len(pending) > 2 and (pending[0][0].done() or sum(count for _, count in pending) - pending[0][1] > workers):
            yield pending.popleft()[0]
    while pending:
        yield pending.popleft()[0]


def _finish_job[Result](
    futures: Iterable[Future[object]], tasks: Sequence[Task], finish: Callable[[], Result]
) -> Result:
    for task in tasks:
        run_task(task)
    for future in futures:
        future.result()
    return run_task(finish)


class _OpenCvThreadState:
    lock = threading.RLock()
    loader_count = 0
    saved_thread_count = 1


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """OpenCV's thread pool would compete with the loader's for the cores. Its setting is global to the process."""
    state = _OpenCvThreadState
    with state.lock:
        if not state.loader_count:
            state.saved_thread_count = cv2.getNumThreads()
            if state.saved_thread_count > 1:
                cv2.setNumThreads(1)
        state.loader_count += 1
    try:
        yield
    finally:
        with state.lock:
            state.loader_count -= 1
            if not state.loader_count and state.saved_thread_count > 1:
                cv2.setNumThreads(state.saved_thread_count)
