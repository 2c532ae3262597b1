"""The limits of the partner pool: the decoded images that a step can mix in."""

from oblong.geometry.ragged import Indices

MAX_POOL_IMAGES = 192
MAX_POOL_BYTES = 1 << 30


def compute_pool_size(byte_counts: Indices) -> int:
    """Return the number of images in the pool, for images with the (N,) decoded `byte_counts`."""
    return min(max(MAX_POOL_BYTES // int(byte_counts.max()), 1), MAX_POOL_IMAGES)
