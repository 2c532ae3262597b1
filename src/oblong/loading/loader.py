"""The loader's options and its iteration over epochs."""

import math
import os
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from oblong.augmentation.config import Augment
from oblong.augmentation.crop_mosaic import CROP_ONLY_AUGMENT, CropMosaicSampler, get_target_boxes
from oblong.augmentation.mosaic import MosaicSamplers, center_images, sample_mosaic4
from oblong.augmentation.object_mosaic import ObjectMosaicSampler
from oblong.augmentation.pipeline import MIXING_FIELDS
from oblong.augmentation.recipe import Recipe
from oblong.augmentation.resolution import (
    AUGMENTATION_VERSION,
    resolve_augment,
    resolve_cache_scale,
    resolve_flip_classes,
    resolve_reduce_jpeg,
)
from oblong.datasets import Dataset
from oblong.datasets.pixel_checks import validate_pixel_sample
from oblong.errors import OptionError
from oblong.geometry.letterbox import Fill, resolve_fill
from oblong.geometry.sizing import Size, validate_size
from oblong.io.value_range import ValueRange, validate_value_range
from oblong.loading.batch import Batch
from oblong.loading.batch_builder import BatchBuilder, Transform
from oblong.loading.buffer_pool import Allocator, BufferPool
from oblong.loading.image_source import create_sources
from oblong.loading.layout_sampler import LayoutSampler
from oblong.loading.memory_cache import CacheMode, MemoryCache, create_caches, fits_in_memory
from oblong.loading.prefetch import prefetch_ordered
from oblong.loading.stats import Stats, diagnose_bottleneck
from oblong.planning.config import EvaluationOptions, PlanOptions
from oblong.planning.crop_plan import CropPlan
from oblong.planning.partner_pool import MAX_POOL_IMAGES, compute_pool_size
from oblong.planning.plan import BasePlan, Plan
from oblong.planning.resume_state import EpochPosition, Resumable, build_fingerprint, compute_digest
from oblong.system import get_default_worker_count
from oblong.validation import validate_choice, validate_int

type Converter = Callable[[Batch], object]


class Loader(Resumable):
    """Batches of a dataset. Their bytes depend on the options, seed, epoch and rank, never on `workers` or `cache`.

    Args:
        data: A dataset from `open_dataset`, `Dataset.from_memory` or `Dataset.from_huggingface`.
        size, batch_size, world_size, plan_options: The arguments of `Plan`. The default `size` is 640 or, with `crop`,
            each image's own size times `source_scale`.
        crop: The side or the (height, width) of a canvas that is cut from the resized images, mostly around objects.
            An epoch then has several canvases for each image.
        augment: The augmentation. None only letterboxes.
        recipe: Replaces the four-image mosaic with the object-centered one.
        epochs: The length of the run, for `close_mosaic` and for the annealing of `recipe`.
        close_mosaic: The number of final epochs without mosaic, mixup, CutMix and copy-paste.
        mosaic_canvas: One (height, width) for all batches of the epochs in which every sample is a mosaic, instead
            of the plan's canvases. A mosaic fills any canvas, and fewer batch shapes need less warm-up.
        cache: True or "ram" caches images in the available memory, and an integer in up to that many bytes. "disk"
            caches them in a file in the cache directory. False keeps only the mosaic partners. With `crop`, True
            caches only if all images fit.
        workers: The number of threads, or 0 to use the caller's thread. The default is this rank's share of the cores.
        rank: This process's index among `world_size` ranks.
        transform: Called as `transform(image, labels, rng)` on each rendered (H, W, C) image, on the loader's
            threads. It returns an image of the same shape and dtype, and its `Labels`.
        dtype: `np.uint8`, or `np.uint16` to keep 16-bit data.
        value_range: The (low, high) values of 16-bit images that become 0 and the maximum of `dtype`.
        validate_pixels: Whether to raise `DatasetError` if a sample of the images has content only in alpha or, without
            `value_range`, 16-bit data that would keep fewer than 32 levels.
        reduce_jpeg: Whether training decodes a JPEG of at least twice the required size at a reduced scale. That is
            faster, but smoother than `letterbox`. None does so if the median object has a side of 16 resized pixels.
        fill: The padding color, as in `letterbox`.
        plan: A plan for `data.sizes`, instead of the arguments of `Plan`.
        allocator: Takes a byte count and returns the flat uint8 array, such as pinned memory, that a batch is rendered
            into. The array is reused as soon as nothing refers to the batch's `images`.
        swapped_classes: The class ids among which a horizontal flip swaps left and right. None selects all.
        augmentation_version: 1 reproduces the batches of oblong 0.1.0. `load_state_dict` takes it from the state.
    """

    def __init__(
        self,
        data: Dataset,
        size: int | Size | None = None,
        batch_size: int = 16,
        *,
        crop: int | Size | None = None,
        source_scale: float = 1,
        augment: Augment | None = None,
        recipe: Recipe | None = None,
        epochs: int | None = None,
        close_mosaic: int = 0,
        mosaic_canvas: Size | None = None,
        cache: CacheMode = True,
        workers: int | None = None,
        rank: int | None = None,
        world_size: int = 1,
        transform: Transform | None = None,
        dtype: DTypeLike = np.uint8,
        value_range: ValueRange | None = None,
        validate_pixels: bool = True,
        reduce_jpeg: bool | None = None,
        fill: Fill = None,
        plan: BasePlan | None = None,
        allocator: Allocator | None = None,
        swapped_classes: Sequence[int] | None = None,
        augmentation_version: int = AUGMENTATION_VERSION,
        **plan_options: Unpack[PlanOptions],
    ) -> None:
        for name, value, expected_type in (("augment", augment, Augment), ("recipe", recipe, Recipe)):
            if not isinstance(value, expected_type | None):
                raise OptionError(f"{name} must be oblong.{expected_type.__name__}(...) or None, not {value!r}.")
        self.data = validate_dataset(data)
        self.dtype = np.dtype(dtype)
        validate_choice("dtype", self.dtype.name, ("uint8", "uint16"))
        self._requested_augment = augment or (None if crop is None else CROP_ONLY_AUGMENT)
        if source_scale != 1 and (crop is None or size is not None):
            raise OptionError(f"source_scale={source_scale} requires crop, and replaces size.")
        if plan is not None and (plan_options or world_size != 1 or not np.array_equal(plan.sizes, data.sizes)):
            raise OptionError("plan must be built from data.sizes. Pass world_size and other plan options to Plan.")
        if crop is not None and (plan is not None or mosaic_canvas is not None):
            raise OptionError(f"crop={crop} determines the canvas, so remove plan and mosaic_canvas.")
        if crop is not None:
            plan = CropPlan(
                data.sizes,
                get_target_boxes(data),
                crop,
                size,
                batch_size,
                source_scale=source_scale,
                pixel_bytes=data.channels * self.dtype.itemsize + (data.semantic_paths is not None),
                cache_scale=resolve_cache_scale(augment, AUGMENTATION_VERSION),
                world_size=world_size,
                **plan_options,
            )
        elif plan is None:
            plan = Plan(data.sizes, 640 if size is None else size, batch_size, world_size=world_size, **plan_options)
        self.plan = plan
        self.rank = self.plan.validate_rank(rank)
        self.workers = (
            get_default_worker_count(self.plan.world_size) if workers is None else validate_int("workers", workers, 0)
        )
        self.recipe, self.transform = recipe, transform
        self._swapped_classes, self._cache_mode, self._reduce_jpeg = swapped_classes, cache, reduce_jpeg
        if recipe and not augment:
            raise OptionError("recipe requires augment, which is None. Pass augment=oblong.Augment().")
        if validate_int("close_mosaic", close_mosaic, 0) and epochs is None:
            raise OptionError(f"close_mosaic={close_mosaic} counts from the end of the run. Pass epochs too.")
        self.epochs = None if epochs is None else validate_int("epochs", epochs)
        #: The first epoch without mosaic, mixup, CutMix and copy-paste, or None.
        self.mosaic_closes_at = max(self.epochs - close_mosaic, 0) if self.epochs and close_mosaic else None
        self.mosaic_canvas, self._mosaic_plan = mosaic_canvas, self._build_mosaic_plan(mosaic_canvas)
        self.value_range = validate_value_range(value_range)
        if validate_pixels:
            validate_pixel_sample(data, self.value_range, self.dtype == np.uint8)
        self.fill = np.full(data.channels, resolve_fill(fill, self.dtype, (data.channels,)), self.dtype)
        self.stats, self._epoch_count, self._has_advised = Stats(), 0, False
        self._set_augmentation_version(augmentation_version)
        self._progress = EpochPosition(len(self.plan.epoch(0, self.rank)))
        max_pixels = max(map(math.prod, [*self.plan.batch_shapes, *self._mosaic_plan.batch_shapes]))
        self._buffer_pool = BufferPool(max_pixels * self.fill.nbytes, self.workers + 2, allocator)

    @classmethod
    def for_evaluation(
        cls,
        data: Dataset,
        size: int | Size = 640,
        batch_size: int = 16,
        *,
        cache: CacheMode = True,
        workers: int | None = None,
        rank: int | None = None,
        world_size: int = 1,
        dtype: DTypeLike = np.uint8,
        value_range: ValueRange | None = None,
        validate_pixels: bool = True,
        fill: Fill = None,
        **sizing_options: Unpack[EvaluationOptions],
    ) -> Loader:
        """Return a loader with each image once, with exactly the pixels of `letterbox`. See `Plan.for_evaluation`."""
        sizes = validate_dataset(data).sizes
        plan = Plan.for_evaluation(sizes, size, batch_size, world_size=world_size, **sizing_options)
        return cls(
            data,
            plan=plan,
            cache=cache,
            workers=workers,
            rank=rank,
            dtype=dtype,
            value_range=value_range,
            validate_pixels=validate_pixels,
            fill=fill,
        )

    def epoch(self, epoch: int, start: int = 0, *, convert: Converter | None = None) -> Generator[Any]:
        """Yield the batches of `epoch` from step `start` on, or `convert(batch)`, which runs on the threads."""
        return self._iter_batches(validate_int("epoch", epoch, 0), validate_int("start", start, 0, len(self)), convert)

    def get_plan(self, epoch: int) -> BasePlan:
        """Return the plan of `epoch`: `plan`, or its steps on `mosaic_canvas`."""
        augment = self._get_augment(epoch)
        return self._mosaic_plan if augment and augment.mosaic == 1 else self.plan

    def iter_example_batches(self, *, convert: Converter | None = None) -> Generator[Any]:
        """Yield one real batch for each shape that this rank gets in the run, without changing `position`."""
        first_steps: dict[tuple[int, Size], tuple[BatchBuilder, int]] = {}
        stop = threading.Event()
        for epoch in dict.fromkeys((0, self.mosaic_closes_at or 0)):
            builder = self._create_builder(epoch, convert, stop)
            for index, step in enumerate(builder.sampler.steps):
                first_steps.setdefault((len(step.indices), step.canvas), (builder, index))
        jobs = (next(builder.iter_jobs(index, self.workers)) for builder, index in first_steps.values())
        return prefetch_ordered(jobs, self.workers, stop)

    @property
    def fingerprint(self) -> dict[str, object]:
        return build_fingerprint(
            **self._dataset_fingerprint,
            **self.plan.config.to_stored(),
            augment=self.augment and self.augment.to_stored(),
            recipe=self.recipe and self.recipe.to_stored(),
            augmentation_version=self.augmentation_version,
            flip_classes=self._flip_classes,
            mosaic_closes_at=self.mosaic_closes_at,
            mosaic_canvas=self.mosaic_canvas,
            crop=self.plan.crop,
            reduce_jpeg=self._reduce_jpeg,
            epochs=self.epochs if self.recipe and self.recipe.narrow else None,
            transform=self.transform is not None,
            dtype=self.dtype.name,
            value_range=self.value_range,
            fill=self.fill.tolist(),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at the position in `state`, from `state_dict`, and with its `augmentation_version`."""
        previous_version = version = self.augmentation_version
        if isinstance(state, Mapping) and isinstance(fingerprint := state.get("identity"), Mapping):
            version = fingerprint.get("augmentation_version", 1)
        if version != previous_version:
            self._set_augmentation_version(version)
        try:
            super().load_state_dict(state)
        except OptionError:
            self._set_augmentation_version(previous_version)
            raise

    @property
    def notes(self) -> list[str]:
        """Log lines that describe the effect of `recipe` on this dataset."""
        augment = self._get_augment(0)
        return list(self._object_mosaic.iter_notes(augment, self.epochs)) if self._object_mosaic and augment else []

    def advice(self) -> str | None:
        """Return what to change if the caller spends more than 20% of its time waiting for batches."""
        disk_cache_bytes = 0 if self._caches[0].is_complete else int(self._caches[0].source.byte_counts.sum())
        core_count = get_default_worker_count(self.plan.world_size)
        return diagnose_bottleneck(self.stats, self.workers, core_count, disk_cache_bytes, self.transform is not None)

    def get_advice_once(self) -> str | None:
        """Return `advice()` the first time that there is any. A trainer calls this before each epoch."""
        self._epoch_count += 1
        if self._epoch_count == 2:  # the first epoch fills the cache, so its timings are not representative
            self.stats.reset()
        if self._epoch_count <= 2 or self._has_advised or not (advice := self.advice()):
            return None
        self._has_advised = True
        return advice

    def _set_augmentation_version(self, version: int) -> None:
        self.augmentation_version = validate_int("augmentation_version", version, 1, AUGMENTATION_VERSION)
        self.augment = self._requested_augment and resolve_augment(self._requested_augment, self.data, version)
        self._flip_classes = resolve_flip_classes(self.data, self._swapped_classes, version) if self.augment else None
        self._object_mosaic: ObjectMosaicSampler | None
        if isinstance(self.plan, CropPlan):
            self._object_mosaic = sampler = CropMosaicSampler(self.recipe, self.data, version, self.plan)
            self._samplers = MosaicSamplers(sampler, sampler.sample_single_crops)
        else:
            self._object_mosaic = ObjectMosaicSampler(self.recipe, self.data, version) if self.recipe else None
            self._samplers = MosaicSamplers(self._object_mosaic or sample_mosaic4, center_images)
        self._caches = self._create_caches()
        self._pool_size = compute_pool_size(self._caches[0].source.byte_counts) if version > 1 else MAX_POOL_IMAGES

    def _build_mosaic_plan(self, canvas: Size | None) -> BasePlan:
        if canvas is None:
            return self.plan
        size, stride = validate_size(canvas), self.plan.sizing.stride
        if not isinstance(size, tuple) or size[0] % stride or size[1] % stride:
            raise OptionError(f"mosaic_canvas must be a (height, width) in multiples of {stride}, not {canvas!r}.")
        if not isinstance(self.plan, Plan) or self.plan.config.pixel_budget:
            raise OptionError("mosaic_canvas requires a training plan without pixel_budget. Remove mosaic_canvas.")
        return self.plan.with_single_canvas(size)

    def _create_caches(self) -> list[MemoryCache]:
        augment, plan, cache = self.augment, self.plan, self._cache_mode
        scale = max(plan.config.scales) * resolve_cache_scale(augment, self.augmentation_version)
        sizes = np.maximum(np.rint(plan.resized_sizes * scale), 1).astype(np.int64)
        if plan.crop or (augment and augment.scale_range != (1, 1)):  # the renderer resamples anyway
            sizes = np.minimum(sizes, self.data.sizes)
        if (is_reduced := augment is not None and self._reduce_jpeg) is None:
            is_reduced = resolve_reduce_jpeg(self.data, plan.resized_sizes, self.augmentation_version)
        sources = create_sources(self.data, sizes, self.dtype, is_reduced, self.value_range)
        if plan.crop and cache is True:  # gigabytes of a partial cache would save few decodes
            cache = fits_in_memory(sources, plan.world_size)
        return create_caches(sources, cache, plan.world_size, self.stats)

    def _get_augment(self, epoch: int) -> Augment | None:
        """Return `augment` after `close_mosaic` and the annealing of `recipe`."""
        augment = self.augment
        if augment and self.mosaic_closes_at is not None and epoch >= self.mosaic_closes_at:
            augment = augment.disable(MIXING_FIELDS)
        if augment and self.recipe and self.epochs:
            augment = self.recipe.anneal_augmentation(augment, min(epoch / max(self.epochs - 1, 1), 1))
        return augment

    def _create_builder(self, epoch: int, convert: Converter | None, stop: threading.Event) -> BatchBuilder:
        plan, augment = self.get_plan(epoch), self._get_augment(epoch)
        sampler = LayoutSampler(
            self.data, plan, epoch, self.rank, augment, self._samplers, self._flip_classes, self._pool_size
        )
        return BatchBuilder(
            self.data, sampler, self._caches, self._buffer_pool, self.fill, self.transform, convert, self.stats, stop
        )

    def _iter_batches(self, epoch: int, start: int, convert: Converter | None) -> Generator[object]:
        request_time = delivery_time = time.perf_counter()
        builder = self._create_builder(epoch, convert, threading.Event())
        with closing(prefetch_ordered(builder.iter_jobs(start, self.workers), self.workers, builder.stop)) as batches:
            for batch in self._progress.track_steps(batches, epoch, start):
                now = time.perf_counter()
                self.stats.add(waited_seconds=now - request_time, elapsed_seconds=now - delivery_time)
                delivery_time = now
                yield batch
                request_time = time.perf_counter()

    @cached_property
    def _dataset_fingerprint(self) -> dict[str, object]:
        """The keys are a file format. File names omit their directories, so that a dataset can move between runs."""
        dataset, instances = self.data, self.data.labels.values
        arrays = [dataset.labels.offsets, instances.classes, instances.boxes, instances.crowd]
        arrays += [] if instances.polygons is None else [instances.polygons.values.values]
        arrays += [] if instances.keypoints is None else [instances.keypoints]
        return {
            "images": len(dataset),
            "file names": compute_digest(b"\0".join(os.fsencode(path.name) for path in dataset.paths)),
            "sizes": np.asarray(dataset.sizes, np.int64),
            "labels": compute_digest(*arrays),
            "channels": dataset.channels,
            "image contents": None if dataset.memory_images is None else dataset.memory_images.signatures,
        }


def validate_dataset(data: Dataset) -> Dataset:
    if not isinstance(data, Dataset):
        raise OptionError(f"data must be a dataset from oblong.open_dataset(...), not {type(data).__name__}.")
    return data
