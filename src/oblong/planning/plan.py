"""Plans: the images and the canvas of every batch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from oblong.errors import OptionError
from oblong.geometry.ragged import Indices, Ragged, compute_offsets
from oblong.geometry.sizing import Fit, Rule, Size, Sizes, Sizing, round_up, stack_sizes, validate_sizes
from oblong.notebook import PNG_RENDERERS
from oblong.planning.buckets import AspectRatioOrder, Bucket, choose_buckets
from oblong.planning.config import EvaluationOptions, PlanConfig
from oblong.planning.steps import Step, Steps
from oblong.validation import validate_float, validate_int


class BasePlan(ABC):
    """The common part of training and evaluation plans.

    Attributes:
        sizes: (N, 2) source (height, width) of each image.
        resized_sizes: (N, 2) size of each image after resizing, without padding.
        config: Every option that determines the steps.
        crop: The canvas of crop training, or None if a canvas holds whole images.
    """

    crop: Size | None = None
    _canvas_scales: list[tuple[Size, float]]
    # One entry for each global step (the batches of all ranks together), before shuffling:
    _canvas_scale_indices: Indices
    _image_counts: Indices

    def __init__(self, sizes: ArrayLike, config: PlanConfig) -> None:
        self.sizes = validate_sizes(sizes)
        if not len(self.sizes):
            raise OptionError("sizes has no images. Pass at least one (height, width).")
        self.config, self.sizing = config, config.sizing
        self.batch_size, self.world_size = config.batch_size, config.world_size
        self.resized_sizes, self._letterbox_canvases = self.sizing.compute_size_arrays(self.sizes)

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of steps in an epoch."""

    @abstractmethod
    def epoch(self, epoch: int = 0, rank: int | None = None) -> Steps:
        """Return the steps of `rank` in `epoch`. `rank` is required if `world_size` is above 1."""

    @property
    def batch_shapes(self) -> list[tuple[int, int, int]]:
        """Every (image count, height, width) that a rank can get, including short batches."""
        steps = set(zip(self._image_counts.tolist(), self._canvas_scale_indices.tolist(), strict=True))
        shard_count = 1 if self.config.is_evaluation else self.world_size
        return sorted(
            {
                (batch_length, *self._canvas_scales[index][0])
                for image_count, index in steps
                for batch_length in (image_count // shard_count, -(-image_count // shard_count))
            }
        )

    @property
    def canvases(self) -> list[Size]:
        """The (height, width) of every canvas."""
        return list(self.images_per_canvas)

    @cached_property
    def images_per_canvas(self) -> dict[Size, int]:
        """The number of images on each canvas in an epoch, over all ranks."""
        totals: Counter[Size] = Counter()
        for (canvas, _), count in zip(self._canvas_scales, self._images_per_canvas_scale.tolist(), strict=True):
            totals[canvas] += count
        return dict(+totals)

    @property
    def pixels(self) -> int:
        """The total canvas area of an epoch, over all ranks."""
        return sum(height * width * count for (height, width), count in self.images_per_canvas.items())

    @cached_property
    def padding(self) -> float:
        """The fraction of `pixels` that is padding. With several scales it varies slightly between epochs."""
        if self.sizing.fit != "pad":
            return 0.0
        area_scale = np.average([scale**2 for _, scale in self._canvas_scales], weights=self._images_per_canvas_scale)
        repeats = 1 if self.config.repeats is None else self.config.repeats
        content_pixels = (self.resized_sizes[:, 0] * repeats) @ self.resized_sizes[:, 1]
        return float(1 - content_pixels * area_scale / self.pixels)

    @property
    def long_side(self) -> int:
        """The longest side that an image can have after resizing, at scale 1."""
        return int(np.max(self.sizing.size if self.sizing.rule == "long" else self.resized_sizes))

    @property
    def pixel_savings(self) -> float:
        """The fraction of pixels saved against squares of `long_side`, with the same scales and repeats."""
        side = round_up(self.long_side, self.sizing.stride)
        square_areas = [self._scale_canvas((side, side), scale)[0] ** 2 for _, scale in self._canvas_scales]
        return 1 - self.pixels / int(self._images_per_canvas_scale @ square_areas)

    def get_resized_sizes(self, step: Step) -> Sizes:
        """Return the (B, 2) sizes to which the images of `step` are resized."""
        if self.sizing.fit != "pad":
            height, width = self.sizes[step.indices].T
            return stack_sizes(self.sizing.compute_cover_size(height, width, step.canvas), len(step.indices))
        sizes = self.resized_sizes[step.indices]
        return sizes if step.scale == 1 else np.rint(sizes * step.scale).clip(1, step.canvas).astype(np.int64)

    def get_step_seed(self, epoch: int, rank: int, step_index: int) -> tuple[int, int, int, int]:
        """Return the entropy for the random augmentation of one step, for `np.random.SeedSequence`."""
        return self.config.seed, epoch, rank, step_index

    def validate_rank(self, rank: int | None) -> int:
        """Return `rank`, which may be None only if `world_size` is 1."""
        if rank is None and self.world_size > 1:
            raise OptionError(f"rank is required with world_size={self.world_size}. Pass the rank of this process.")
        return validate_int("rank", 0 if rank is None else rank, 0, self.world_size - 1)

    def _repr_png_(self) -> bytes:
        return PNG_RENDERERS["plan"](self)

    def __repr__(self) -> str:
        return (
            f"<Plan: {len(self.sizes)} images, {len(self)} steps, {len(self.canvases)} canvases, "
            f"{self.padding:.1%} padding>"
        )

    @property
    def _images_per_canvas_scale(self) -> Indices:
        return np.bincount(self._canvas_scale_indices, self._image_counts, len(self._canvas_scales)).astype(np.int64)

    def _scale_canvas(self, canvas: Size, scale: float) -> Size:
        if scale == 1:
            return canvas
        height, width = (round_up(max(round(side * scale), 1), self.sizing.stride) for side in canvas)
        return height, width


class Plan(BasePlan):
    """Shuffled rectangular batches, as a pure function of the sizes, the options, the seed and the epoch.

    Each epoch has every image exactly once, in the minimum number of steps. At each step all ranks have the same
    canvas, and no rank has an empty batch.

    Args:
        sizes: (N, 2) (height, width) of each image, in pixels.
        size: The long side in pixels, or a fixed (height, width).
        batch_size: The number of images in a batch of one rank.
        stride, rule, max_size, fit: The resize rule. See `Sizing`.
        max_shapes: The maximum number of canvases at each scale.
        shuffle: If False, every epoch has the same steps.
        seed: The seed of the shuffling and of the loader's augmentation.
        world_size: The number of ranks.
        pixel_budget: The maximum number of pixels in a batch of one rank. It replaces `batch_size`, so that a batch
            with a smaller canvas has more images.
        scales: Scale factors for multi-scale training, such as (0.75, 1, 1.25). The steps cycle through them.
        repeats: (N,) number of times that each image appears in an epoch. The default is once.
    """

    def __init__(
        self,
        sizes: ArrayLike,
        size: int | Size = 640,
        batch_size: int = 16,
        *,
        stride: int = 32,
        max_shapes: int = 8,
        shuffle: bool = True,
        seed: int = 0,
        world_size: int = 1,
        rule: Rule = "long",
        max_size: int | None = None,
        fit: Fit = "pad",
        pixel_budget: int | None = None,
        scales: Sequence[float] = (1,),
        repeats: ArrayLike | None = None,
    ) -> None:
        if not np.size(scales):
            raise OptionError("scales is empty. Pass at least one scale, such as (1,).")
        config = PlanConfig(
            Sizing(size, stride, rule, max_size, fit),
            validate_int("batch_size", batch_size),
            validate_int("world_size", world_size),
            is_evaluation=False,
            max_shapes=validate_int("max_shapes", max_shapes),
            shuffle=bool(shuffle),
            seed=validate_int("seed", seed, 0),
            pixel_budget=None if pixel_budget is None else validate_int("pixel_budget", pixel_budget),
            scales=tuple(validate_float("Each of scales", scale, 0.05, 8) for scale in np.ravel(scales).tolist()),
            repeats=None if repeats is None else _validate_repeats(repeats, len(validate_sizes(sizes))),
        )
        self._build(sizes, config)

    @classmethod
    def from_config(cls, sizes: ArrayLike, config: PlanConfig, canvas: Size | None = None) -> Self:
        """Return the training plan of `config`. A `canvas` (height, width) replaces the bucket search."""
        plan = cls.__new__(cls)
        plan._build(sizes, replace(config, is_evaluation=False), canvas)
        return plan

    @staticmethod
    def for_evaluation(
        sizes: ArrayLike,
        size: int | Size = 640,
        batch_size: int = 16,
        *,
        world_size: int = 1,
        **sizing_options: Unpack[EvaluationOptions],
    ) -> EvaluationPlan:
        """Return a plan with each image on the canvas that `letterbox` gives it. See `Plan` and `Sizing`."""
        return EvaluationPlan(sizes, Sizing(size, **sizing_options), batch_size, world_size)

    def with_single_canvas(self, canvas: Size) -> Self:
        """Return this plan with every step on one (height, width) `canvas`, which need not hold the images."""
        return self.from_config(self.sizes, self.config, canvas)

    def __len__(self) -> int:
        return len(self._image_counts)

    def epoch(self, epoch: int = 0, rank: int | None = None) -> Steps:
        rank, epoch = self.validate_rank(rank), validate_int("epoch", epoch, 0)
        image_order, step_order = self._ratio_order.image_indices, np.arange(len(self))
        if self.config.shuffle:
            rng = np.random.default_rng([self.config.seed, epoch])
            image_order, step_order = self._shuffle_images(rng), rng.permutation(step_order)
        quotients, remainders = np.divmod(self._image_counts, self.world_size)
        shard_lengths = (quotients + (rank < remainders))[step_order]
        shard_starts = compute_offsets(self._image_counts)[:-1] + rank * quotients + np.minimum(rank, remainders)
        offsets = compute_offsets(shard_lengths)
        positions = np.arange(offsets[-1]) + (shard_starts[step_order] - offsets[:-1]).repeat(shard_lengths)
        batches: Ragged[Indices] = Ragged(image_order[positions], offsets)
        return Steps(batches, self._canvas_scale_indices[step_order], self._canvas_scales)

    def _build(self, sizes: ArrayLike, config: PlanConfig, canvas: Size | None = None) -> None:
        super().__init__(sizes, config)
        self._ratio_order = order = AspectRatioOrder.from_canvases(self._letterbox_canvases, config.repeats)
        image_count, scales = len(order.image_indices), config.scales
        batch_size = None if config.pixel_budget else self.batch_size
        _validate_image_count(image_count, batch_size or image_count, self.world_size)
        self._buckets = (
            [Bucket(0, image_count, canvas)]
            if canvas
            else choose_buckets(order, config.max_shapes, batch_size, self.world_size, self.sizing.fit == "pad")
        )
        self._canvas_scales = [
            (self._scale_canvas(bucket.canvas, scale), scale) for bucket in self._buckets for scale in scales
        ]
        bucket_steps = [self._split_into_steps(bucket) for bucket in self._buckets]
        self._image_counts = np.concatenate(bucket_steps)
        # A step has the same length, canvas and scale in every epoch, so the first epoch has every batch shape.
        bucket_indices = np.arange(len(bucket_steps)).repeat([len(lengths) for lengths in bucket_steps])
        self._canvas_scale_indices = bucket_indices * len(scales) + np.arange(len(bucket_indices)) % len(scales)

    def _shuffle_images(self, rng: np.random.Generator) -> Indices:
        order, offsets = self._ratio_order.image_indices.copy(), self._ratio_order.offsets
        # If a bucket boundary divides the images of one shape, they are divided differently in each epoch.
        inner_boundaries = [bucket.start for bucket in self._buckets if bucket.start not in offsets]
        for shape_index in np.unique(self._ratio_order.find_shape_indices(inner_boundaries)):
            rng.shuffle(order[offsets[shape_index] : offsets[shape_index + 1]])
        for bucket in self._buckets:
            rng.shuffle(order[bucket.start : bucket.stop])
        return order

    def _split_into_steps(self, bucket: Bucket) -> Indices:
        """Return the image count of each step of `bucket`, over all ranks."""
        batch_size, image_count = self.batch_size, bucket.stop - bucket.start
        if pixel_budget := self.config.pixel_budget:
            height, width = self._scale_canvas(bucket.canvas, max(self.config.scales))
            if not (batch_size := pixel_budget // (height * width)):
                raise OptionError(
                    f"pixel_budget must be at least {height * width} for a {height}x{width} canvas, not {pixel_budget}."
                )
            _validate_image_count(image_count, batch_size, self.world_size)
        step_length = batch_size * self.world_size
        step_count, remainder = divmod(image_count, step_length)
        tail = [remainder] if remainder else []
        if 0 < remainder < self.world_size:  # some ranks would get no image, so the last two steps are balanced
            step_count, tail = step_count - 1, [(step_length + remainder + 1) // 2, (step_length + remainder) // 2]
        return np.array([step_length] * step_count + tail, np.int64)


class EvaluationPlan(BasePlan):
    """The same batches in every epoch, with each image once and on its own canvas.

    Batches are split until all ranks have the same number, if there are enough images. Ranks may differ in canvas.
    `canvases` is an optional (N, 2) array that replaces the canvases of `sizing`.
    """

    def __init__(
        self, sizes: ArrayLike, sizing: Sizing, batch_size: int, world_size: int = 1, canvases: Sizes | None = None
    ) -> None:
        config = PlanConfig(sizing, validate_int("batch_size", batch_size), validate_int("world_size", world_size))
        super().__init__(sizes, config)
        order = AspectRatioOrder.from_canvases(self._letterbox_canvases if canvases is None else canvases)
        starts = [np.arange(start, stop, self.batch_size) for start, stop in pairwise(order.offsets)]
        offsets = np.append(np.concatenate(starts), len(self.sizes))
        while (missing_count := -(len(offsets) - 1) % self.world_size) and len(offsets) <= len(self.sizes):
            longest = np.argsort(-np.diff(offsets), kind="stable")[:missing_count]
            offsets = np.union1d(offsets, (offsets[longest] + offsets[longest + 1]) // 2)
        self._batches: Ragged[Indices] = Ragged(order.image_indices, offsets)
        self._canvas_scales = [((height, width), 1.0) for height, width in order.shapes.tolist()]
        self._canvas_scale_indices = order.find_shape_indices(offsets[:-1])
        self._image_counts = self._batches.lengths

    def __len__(self) -> int:
        return -(-len(self._batches) // self.world_size)

    def epoch(self, epoch: int = 0, rank: int | None = None) -> Steps:
        steps = Steps(self._batches, self._canvas_scale_indices, self._canvas_scales)
        return steps[self.validate_rank(rank) :: self.world_size]


def _validate_image_count(image_count: int, batch_size: int, world_size: int) -> None:
    min_count = -(-image_count // (batch_size * world_size)) * world_size
    if image_count < min_count:
        fix = "Use fewer ranks" if image_count < world_size else "Use a batch_size of at least 2"
        raise OptionError(
            f"{image_count} images are too few for world_size={world_size}: a batch on every rank at every step "
            f"needs {min_count}. {fix}, or add images."
        )


def _validate_repeats(repeats: ArrayLike, image_count: int) -> Indices:
    array = np.asarray(repeats)
    if array.shape != (image_count,) or array.dtype.kind not in "iuf" or not ((array >= 1) & (array % 1 == 0)).all():
        raise OptionError(f"repeats must be {image_count} integers of at least 1, one for each image, not {array!r}.")
    return array.astype(np.int64)
