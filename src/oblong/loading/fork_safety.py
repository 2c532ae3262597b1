"""Makes `os.fork` wait until no loader thread is inside a task.

A child process inherits every lock in its current state, but not the thread that would release it. A task holds locks
of the caches, Numba, the import system and the user's transform, so no fork may happen during one.
"""

import os
import threading
import weakref
from collections.abc import Callable

_TIMEOUT_SECONDS = 60  # ends the wait if a task needs a lock that the forking thread holds
_REGISTRY_LOCK = threading.RLock()
_TASK_LOCKS: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_THREAD_STATE = threading.local()


def run_task[Result](task: Callable[[], Result]) -> Result:
    """Return `task()`, and delay forks by other threads until then. `task` must not wait for a task to start."""
    if not hasattr(_THREAD_STATE, "task_lock"):
        _THREAD_STATE.task_lock = threading.RLock()
        with _REGISTRY_LOCK:
            _TASK_LOCKS.add(_THREAD_STATE.task_lock)
    with _THREAD_STATE.task_lock:
        return task()


def _pause_tasks() -> None:
    locks = _THREAD_STATE.fork_locks = []
    if _REGISTRY_LOCK.acquire(timeout=_TIMEOUT_SECONDS):
        locks += [_REGISTRY_LOCK, *(lock for lock in list(_TASK_LOCKS) if lock.acquire(timeout=_TIMEOUT_SECONDS))]


def _resume_tasks() -> None:
    for lock in _THREAD_STATE.fork_locks:
        lock.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_pause_tasks, after_in_parent=_resume_tasks, after_in_child=_resume_tasks)
