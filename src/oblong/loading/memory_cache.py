"""Decoded samples in RAM, kept while they are in the partner pool or, within a budget, for the whole run."""

import threading
import time
import weakref
from collections.abc import Container, Sequence
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry.ragged import Indices
from oblong.io.files import get_cache_directory
from oblong.loading.image_source import ImageSource
from oblong.loading.lazy_value import LazyValue
from oblong.loading.stats import Stats
from oblong.system import get_available_memory, get_local_world_size
lazy from oblong.loading.disk_cache import DiskCache

MEMORY_FRACTION = 0.4
_MIN_BUDGET_BYTES = 1024

type CacheMode = bool | int | Literal["ram", "disk"]
type LazyImage = LazyValue[DecodedImage]
type PartnerPool = dict[int, LazyImage]
"""By dataset index, the images that a step can use and that were not in the memory cache before they entered it."""


class DecodedImage(NamedTuple):
    """C-contiguous (H, W, C) pixels, and their memory address for the kernels."""

    pixels: Array
    address: int


class MemoryCache:
    """Keeps the first images that fit the budget, and evicts none.

    No eviction policy has more hits when every epoch visits all images in a new order. A `budget_bytes` of None is
    `MEMORY_FRACTION` of the available memory, shared with the other caches of the process and the other local ranks.
    """

    _instances: ClassVar[weakref.WeakSet[MemoryCache]] = weakref.WeakSet()

    def __init__(
        self, source: ImageSource, budget_bytes: int | None, disk_directory: Path | None, world_size: int, stats: Stats
    ) -> None:
        self.source, self._stats, self._world_size = source, stats, world_size
        self._disk_cache = DiskCache(source, disk_directory) if disk_directory else None
        self._is_budget_fixed, self._budget_bytes, self._used_bytes = budget_bytes is not None, budget_bytes or 0.0, 0
        self._byte_counts, self._images = source.byte_counts, dict[int, LazyImage]()
        #: All images by dataset index, from the first epoch that starts with all of them decoded.
        self.resident_images: dict[int, DecodedImage] | None = None
        self._instances.add(self)

    @property
    def is_complete(self) -> bool:
        """Whether no image has to be decoded in later epochs."""
        return self._disk_cache is not None or len(self._images) == len(self._byte_counts)

    def begin_epoch(self) -> None:
        """Update `resident_images`, and the budget, because the model and other processes change the free memory."""
        if self.resident_images is None and len(self._images) == len(self._byte_counts):
            images = {index: image.value for index, image in self._images.items() if image.value}
            self.resident_images = images if len(images) == len(self._images) else None
        if not self._is_budget_fixed and not self.is_complete:
            total_used = sum(cache._used_bytes for cache in self._instances)
            available = get_available_memory() / get_local_world_size(self._world_size) + total_used
            self._budget_bytes = MEMORY_FRACTION * available - (total_used - self._used_bytes)

    def advance_pool(self, previous_pool: PartnerPool, pool_indices: Indices, planned: Indices) -> PartnerPool:
        """Return the pool of the next step, and cache its new images within the budget. Nothing is decoded yet."""
        if self.resident_images:
            self._stats.add(cache_hits=len(planned))
            return previous_pool
        pool = {
            index: previous_pool.get(index) or self._images.get(index) or self._add_image(index)
            for index in pool_indices.tolist()
            if index in previous_pool or index not in self._images
        }
        self._stats.add(cache_hits=sum(index not in pool for index in planned.tolist()))
        return pool

    def load_images(
        self, indices: list[int], pool: PartnerPool, planned: Container[int], stop: threading.Event
    ) -> dict[int, DecodedImage]:
        """Return the images with the dataset `indices`, or raise `CancelledError` once `stop` is set.

        The `planned` images are decoded first. Meanwhile the threads of earlier steps finish decoding the partners.
        """
        images = {}
        for index in sorted(indices, key=planned.__contains__, reverse=True):
            if stop.is_set():
                raise CancelledError
            images[index] = (self._images.get(index) or pool.get(index) or self._make_image(index)).get_value()
        return images

    def _add_image(self, index: int) -> LazyImage:
        image, byte_count = self._make_image(index), int(self._byte_counts[index])
        if self._used_bytes + byte_count <= self._budget_bytes:
            self._images[index] = image
            self._used_bytes += byte_count
        return image

    def _make_image(self, index: int) -> LazyImage:
        # No reference to `self`, so that a cache is freed without the garbage collector.
        return LazyValue(partial(_load_image, self.source, self._disk_cache, self._stats, index))


def fits_in_memory(sources: Sequence[ImageSource], world_size: int) -> bool:
    """Return whether the default budget holds all samples of `sources`."""
    budget_bytes = MEMORY_FRACTION * get_available_memory() / get_local_world_size(world_size)
    return sum(int(source.byte_counts.sum()) for source in sources) <= budget_bytes


def create_caches(sources: Sequence[ImageSource], cache: CacheMode, world_size: int, stats: Stats) -> list[MemoryCache]:
    """Return one cache for each of `sources`. A `cache` in bytes is divided in proportion to their sizes."""
    if isinstance(cache, int) and cache >= _MIN_BUDGET_BYTES:
        sizes = [int(source.byte_counts.sum()) for source in sources]
        budgets: list[int | None] = [cache * size // sum(sizes) for size in sizes]
    elif cache in (True, False, "ram", "disk"):
        budgets = [None if cache in (True, "ram") else 0] * len(sources)
    else:
        raise OptionError(
            f"cache must be True, False, 'ram', 'disk' or a byte count of at least {_MIN_BUDGET_BYTES}, not {cache!r}."
        )
    directory = get_cache_directory() / "images" if cache == "disk" else None
    return [MemoryCache(*pair, directory, world_size, stats) for pair in zip(sources, budgets, strict=True)]


def _load_image(source: ImageSource, disk_cache: DiskCache | None, stats: Stats, index: int) -> DecodedImage:
    if disk_cache and (pixels := disk_cache.get_image(index)) is not None:
        stats.add(cache_hits=1)
    else:
        start_time = time.perf_counter()
        pixels = disk_cache.decode_and_store(index) if disk_cache else source.read_sample(index)
        stats.add(decoded=1, decode_seconds=time.perf_counter() - start_time)
    return DecodedImage(pixels, pixels.ctypes.data)
