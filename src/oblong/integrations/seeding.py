"""Reproducibility for third-party transforms, which use the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, and restore their states on exit."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
