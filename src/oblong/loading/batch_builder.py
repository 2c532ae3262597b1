"""The jobs that turn steps into batches: layout, decoding, rendering and the user's transform."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, pairwise

import numpy as np

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.errors import OptionError
from oblong.geometry.labels import Labels, LabelTable
from oblong.geometry.ragged import Indices, Ragged
from oblong.io.semantic_masks import IGNORE_INDEX
from oblong.loading.batch import Batch
from oblong.loading.buffer_pool import BufferPool
from oblong.loading.layout_sampler import LayoutSampler
from oblong.loading.lazy_value import LazyValue
from oblong.loading.memory_cache import MemoryCache, PartnerPool
from oblong.loading.prefetch import Job, Task
from oblong.loading.renderer import BatchRenderer, RenderInputs
from oblong.loading.stats import Stats
from oblong.planning.crop_plan import CropSteps
from oblong.planning.steps import Step

type Transform = Callable[[Array, Labels, np.random.Generator], tuple[Array, Labels]]
"""If it has a method `apply_with_mask`, a semantic dataset uses that instead. It updates the mask in place."""

_MAX_TASK_BYTES = 24 << 20  # a larger batch is split between threads, which bounds latency and memory
# Layouts are sampled in groups, because rendering one batch evicts the interpreter from the CPU cache.
_LAYOUT_GROUP_SIZE = 16
_SEMANTIC_FILL = np.array([IGNORE_INDEX], np.uint8)


@dataclass(frozen=True, slots=True)
class _PendingBatch:
    """One step in progress. `outputs` has the (B, C, H, W) array, and `pools` the partner pool, of each cache."""

    step: Step
    step_index: int
    renderers: LazyValue[dict[int, BatchRenderer]]
    outputs: list[Array]
    pools: list[PartnerPool]


@dataclass(frozen=True, slots=True)
class BatchBuilder:
    """Creates the jobs of one epoch. `caches` has the cache of the images, then that of any semantic masks."""

    dataset: Dataset
    sampler: LayoutSampler
    caches: list[MemoryCache]
    buffer_pool: BufferPool
    fill: Array
    transform: Transform | None
    convert: Callable[[Batch], object] | None
    stats: Stats
    stop: threading.Event

    def iter_jobs(self, start: int, workers: int) -> Iterator[Job[object]]:
        """Yield a job for each step from `start` on. Only the bookkeeping runs on the caller's thread.

        The caller is idle until the first batch, so its layout is sampled alone and all `workers` share its rows.
        """
        pools: list[PartnerPool] = [{} for _ in self.caches]
        for cache in self.caches:
            cache.begin_epoch()
        remaining = range(start, len(self.sampler.steps))
        for step_indices in chain([remaining[:1]], batched(remaining[1:], _LAYOUT_GROUP_SIZE, strict=False)):
            renderers = LazyValue(partial(self._create_renderers, step_indices))
            steps = [(index, self.sampler.steps[index], self.sampler.get_partner_pool(index)) for index in step_indices]
            for index, step, pool_indices in steps:
                previous_pool = pools[0]
                pools = [
                    cache.advance_pool(pool, pool_indices, step.indices)
                    for cache, pool in zip(self.caches, pools, strict=True)
                ]
                row_count = len(step.indices)
                images = self.buffer_pool.acquire((row_count, len(self.fill), *step.canvas), self.fill.dtype)
                outputs = [images, *(np.empty((row_count, 1, *step.canvas), np.uint8) for _ in self.caches[1:])]
                pending = _PendingBatch(step, index, renderers, outputs, pools)
                task_count = min(max(-(-images.nbytes // _MAX_TASK_BYTES), workers if index == start else 1), row_count)
                row_ranges = pairwise(row_count * task // task_count for task in range(task_count + 1))
                tasks: list[Task] = [partial(self._run_task, pending, *rows) for rows in row_ranges]
                if isinstance(self.sampler.steps, CropSteps):
                    # As tasks, large images are decoded in parallel, and count toward the limit of the prefetch queue.
                    tasks[:0] = [image.get_value for key, image in pools[0].items() if key not in previous_pool]
                yield tasks, partial(self._finish, pending)

    def _create_renderers(self, step_indices: Iterable[int]) -> dict[int, BatchRenderer]:
        start_time, sizes = time.perf_counter(), (self.dataset.sizes, self.caches[0].source.cached_sizes)
        renderers = {index: BatchRenderer(self.sampler.sample_layout(index), *sizes) for index in step_indices}
        self.stats.add(layout_seconds=time.perf_counter() - start_time)
        return renderers

    def _run_task(self, pending: _PendingBatch, start: int, stop: int) -> None:
        if self.sampler.augment or not pending.pools[0]:
            self._render_rows(pending, start, stop)
            return
        # Render each image while it is in the CPU cache, and free it so that the next image reuses its memory.
        for row in range(start, stop):
            self._render_rows(pending, row, row + 1)
            pending.pools[0].pop(pending.step.indices[row], None)

    def _render_rows(self, pending: _PendingBatch, start: int, stop: int) -> None:
        renderer = pending.renderers.get_value()[pending.step_index]
        for cache, pool, out in zip(self.caches, pending.pools, pending.outputs, strict=True):
            images = cache.resident_images or cache.load_images(
                renderer.list_image_indices(start, stop), pool, pending.step.indices[start:stop].tolist(), self.stop
            )
            is_semantic = cache.source.is_semantic
            start_time = time.perf_counter()
            fill = _SEMANTIC_FILL if is_semantic else self.fill
            inputs = RenderInputs(images, fill, is_semantic, self.sampler.flip_classes)
            renderer.render_images(out[start:stop], start, inputs)
            self.stats.add(render_seconds=time.perf_counter() - start_time)

    def _finish(self, pending: _PendingBatch) -> object:
        start_time, indices = time.perf_counter(), pending.step.indices
        layout = pending.renderers.get_value()[pending.step_index].layout
        batch = Batch(
            pending.outputs[0],
            indices.copy(),
            self._apply_transform(self.transform, pending, layout.labels) if self.transform else layout.labels,
            pending.outputs[1][:, 0] if len(pending.outputs) > 1 else None,
            self.dataset.names,
            self._get_image_classes(indices, layout.is_flipped),
            _placement_table=layout.placements,
            _source_sizes=self.dataset.sizes.take(indices, 0),
            _is_mixed=layout.is_mixed,
        )
        result = self.convert(batch) if self.convert else batch
        self.stats.add(images=len(indices), label_seconds=time.perf_counter() - start_time)
        return result

    def _get_image_classes(self, indices: Indices, is_flipped: Array) -> Indices | None:
        if self.dataset.image_classes is None:
            return None
        classes, flip_classes = self.dataset.image_classes[indices], self.sampler.flip_classes
        return classes if flip_classes is None else np.where(is_flipped[: len(indices)], flip_classes[classes], classes)

    def _apply_transform(self, transform: Transform, pending: _PendingBatch, labels: LabelTable) -> LabelTable:
        """Transform the pixels in place, and return the new labels."""
        rows, seed = [], self.sampler.get_seed(pending.step_index)
        for row, planes in enumerate(pending.outputs[0]):
            apply_transform = transform
            if len(pending.outputs) > 1 and hasattr(transform, "apply_with_mask"):
                apply_transform = partial(transform.apply_with_mask, semantic_mask=pending.outputs[1][row, 0])
            try:
                image = np.ascontiguousarray(planes.transpose(1, 2, 0))
                new_image, new_labels = apply_transform(image, labels[row], np.random.default_rng([*seed, row + 1]))
                new_image = np.atleast_3d(new_image)
                if (new_image.shape, new_image.dtype) != (image.shape, image.dtype) or not isinstance(
                    new_labels, Labels
                ):
                    raise OptionError(
                        f"transform must return a {image.dtype} image of shape {image.shape} and Labels, not a "
                        f"{new_image.dtype} image of shape {new_image.shape} and {type(new_labels).__name__}."
                    )
            except Exception as error:
                error.add_note(f"transform was called on {self.dataset.paths[pending.step.indices[row]]}.")
                raise
            planes[...] = new_image.transpose(2, 0, 1)
            rows.append(new_labels)
        return Ragged.from_rows(rows, labels.values[:0])
