"""Selection of validation images from a dataset that has no validation split."""

import hashlib
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.duplicates import compute_content_hashes, get_roboflow_source

HOLDOUT_VERSION = 2
"""The version of the selection rule. A checkpoint stores it, so that a resumed run keeps its holdout."""


def select_holdout(paths: Sequence[str], seed: int, fraction: float, version: int) -> NDArray[np.bool_]:
    """Return an (N,) mask of the validation images among `paths`, which are at least two unique files.

    Version 1 takes the start of a seeded permutation. In version 2, a hash of `seed` and of an image's content or
    Roboflow source name decides its side, so copies stay together and adding images moves none. Both sides always
    have an image: this takes precedence in a dataset so small that a side would be empty.
    """
    if version == 1:
        ranks = np.random.default_rng(seed).permutation(len(paths)).argsort()
    elif len(set(group_keys := _compute_group_keys(paths))) == 1:  # No split can keep the copies together.
        ranks = _compute_scores(list(map(os.path.basename, paths)), seed).argsort(kind="stable").argsort()
    else:
        scores = _compute_scores(group_keys, seed)
        return ((scores < fraction) | (scores == scores.min())) & (scores != scores.max())
    return ranks < min(max(round(len(paths) * fraction), 1), len(paths) - 1)


def _compute_scores(keys: list[str], seed: int) -> NDArray[np.float64]:
    """Return a uniform value from 0 to 1 for each key."""
    digests = (hashlib.sha256(f"{seed} {key}".encode(errors="surrogatepass")).digest()[:8] for key in keys)
    return np.frombuffer(b"".join(digests), ">u8") / 2.0**64


def _compute_group_keys(paths: Sequence[str]) -> list[str]:
    """Return a key for each path that is equal for files connected by equal content or Roboflow source name."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    content_hashes = compute_content_hashes(paths)
    for path, content_hash in zip(paths, content_hashes, strict=True):
        if source := get_roboflow_source(path):
            # The space sorts a source name before every hash, so it is the root, which new copies do not change.
            root, other_root = sorted((find_root(f" {source}"), find_root(content_hash)))
            parents[other_root] = root
    return list(map(find_root, content_hashes))
