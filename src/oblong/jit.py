"""Numba compilation, without the GIL and with a disk cache."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

lazy import numba

MIN_JIT_INPUT_SIZE = 200_000  # the interpreter processes this many characters during Numba's startup time


# No flag may let vector and scalar code round differently, because batches must be reproducible byte for byte.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"nnan", "nsz", "contract"}}


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Decorate `function` so that it is compiled at its first call."""
    kernel = numba.njit(**_OPTIONS)(function)
    if kernel is function:  # NUMBA_DISABLE_JIT is set
        return kernel
    with suppress(RuntimeError):  # Numba found no writable cache directory, as in a read-only container
        kernel.enable_caching()
        # Numba saves during the first call and propagates write errors, such as a full disk. It has no option for this.
        kernel._cache.save_overload = _ignore_os_errors(kernel._cache.save_overload)
    return kernel


def compile_if_large(function: Callable[..., Any], input_size: int) -> Callable[..., Any]:
    """Return `function`, compiled if `input_size` is at least `MIN_JIT_INPUT_SIZE`."""
    return function if input_size < MIN_JIT_INPUT_SIZE else _compile_once(function)


def _ignore_os_errors(function: Callable[..., None]) -> Callable[..., None]:
    def call(*args: object) -> None:
        with suppress(OSError):
            function(*args)

    return call


@functools.cache
def _compile_once(function: Callable[..., Any]) -> Any:
    return compile_kernel(function)
