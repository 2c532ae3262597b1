"""Plans for crop training: several canvases for each large image, in an order that decodes each image once."""

from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry.ragged import Indices, Ragged, compute_offsets
from oblong.geometry.sizing import Size, SourceSizing, round_up, validate_size, validate_sizes
from oblong.planning.config import PlanConfig, PlanOptions
from oblong.planning.partner_pool import MAX_POOL_BYTES, MAX_POOL_IMAGES
from oblong.planning.plan import Plan
from oblong.planning.steps import Steps
from oblong.validation import validate_float, validate_int

_EMPTY_CELL_WEIGHT = 0.1  # canvases for a grid cell without an object
_CROWDING_EXPONENT = 0.25  # a grid cell with n objects gets n ** _CROWDING_EXPONENT canvases
_MIN_BACKGROUND_FRACTION = 0.1


@dataclass(frozen=True, slots=True, eq=False)
class CropSteps(Steps):
    """Step `s` may use the images `image_order[start:stop]`, where `pool_bounds[s]` is (start, stop).

    Both bounds ascend, so an image that has left the pool is not needed again in this epoch.
    """

    image_order: Indices
    pool_bounds: Indices


class CropPlan(Plan):
    """A `Plan` with one canvas that is smaller than the images, and with `config.repeats` canvases for each image.

    The count follows from a grid of canvas-sized cells over the image. The grid does not restrict where crops are cut.

    Args:
        sizes, batch_size, world_size, options: As in `Plan`.
        boxes: Each image's (n, 4) object boxes in source pixels. Without any, every cell counts as one object.
        crop: The side of the canvas, or its (height, width). Sides are rounded up to the stride.
        size: The size of the images, as in `Plan`. None multiplies their own sizes by `source_scale`.
        pixel_bytes: The bytes of one decoded pixel.
        cache_scale: The scale of the decoded images, relative to `resized_sizes`.

    Attributes:
        background_fractions: (N,) fraction of each image's crops that is at a uniformly random position.
        empty_fractions: (N,) fraction of each image's grid cells that has no object.
    """

    crop: Size

    def __init__(
        self,
        sizes: ArrayLike,
        boxes: Ragged[Array],
        crop: int | Size,
        size: int | Size | None = None,
        batch_size: int = 16,
        *,
        source_scale: float = 1,
        pixel_bytes: int = 3,
        cache_scale: float = 1,
        world_size: int = 1,
        **options: Unpack[PlanOptions],
    ) -> None:
        if options.get("fit", "pad") != "pad":
            raise OptionError(f"crop={crop} cannot be combined with fit={options['fit']!r}. Remove fit.")
        self._boxes, self._requested_crop = boxes, validate_size(crop, "crop")
        self._source_scale = validate_float("source_scale", source_scale, 0.01, 16) if size is None else None
        size = self._requested_crop if size is None else size
        super().__init__(sizes, size, batch_size, world_size=world_size, **options)
        decoded_sizes = np.minimum(self.resized_sizes * cache_scale * max(self.config.scales), self.sizes)
        self._pool_fractions = (decoded_sizes.prod(1) * pixel_bytes / MAX_POOL_BYTES).clip(1 / MAX_POOL_IMAGES)

    @property
    def padding(self) -> float:
        """0, since a crop covers its canvas unless the image is smaller."""
        return 0.0

    @property
    def long_side(self) -> int:
        return int(self.resized_sizes.max())

    def epoch(self, epoch: int = 0, rank: int | None = None) -> CropSteps:
        """Give each rank consecutive images of a permutation, and spread their canvases over their time in the pool."""
        rank, epoch = self.validate_rank(rank), validate_int("epoch", epoch, 0)
        rng = np.random.default_rng([self.config.seed, epoch * self.config.shuffle])
        permutation = rng.permutation(len(self.sizes))
        quotients, remainders = np.divmod(self._image_counts, self.world_size)
        offsets = compute_offsets(quotients + (rank < remainders))
        start = (rank * quotients + np.minimum(rank, remainders)).sum()
        positions = np.arange(len(permutation)).repeat(self.canvas_counts[permutation])[start : start + offsets[-1]]
        image_order, positions = permutation[positions[0] : positions[-1] + 1], positions - positions[0]
        # The unit of time is one pool's worth of decoded bytes, and each image is in the pool for one unit.
        entry_times = self._pool_fractions[image_order].cumsum()
        times = entry_times[positions] + rng.random(start + len(positions))[start:]
        order = times.argsort(kind="stable")
        pool_starts = (entry_times + 1).searchsorted(times[order[offsets[:-1]]])
        pool_stops = entry_times.searchsorted(times[order[offsets[1:] - 1]], "right")
        batches: Ragged[Indices] = Ragged(image_order[positions[order]], offsets)
        pool_bounds = np.column_stack([pool_starts, pool_stops])
        return CropSteps(batches, self._canvas_scale_indices, self._canvas_scales, image_order, pool_bounds)

    def _build(self, sizes: ArrayLike, config: PlanConfig, canvas: Size | None = None) -> None:
        sizing, crop, sizes = config.sizing, self._requested_crop, validate_sizes(sizes)
        if self._source_scale is not None:
            sizing = SourceSizing(sizing.size, sizing.stride, factor=self._source_scale)
        resized_sizes = sizing.compute_resized_sizes(sizes)
        sides = np.array(crop) if isinstance(crop, tuple) else np.minimum(crop, resized_sizes.max(0, initial=1))
        height, width = round_up(sides, sizing.stride).astype(int).tolist()
        self.crop = height, width
        grid_sizes = (resized_sizes / self.crop).clip(1)
        object_counts, empty_areas = measure_grid_cells(self._boxes, sizes, grid_sizes)
        self.empty_fractions = empty_areas / grid_sizes.prod(1)
        background_counts = empty_areas * (_EMPTY_CELL_WEIGHT if len(self._boxes.values) else 1)
        totals = object_counts + background_counts
        self.background_fractions = np.maximum(background_counts / totals, _MIN_BACKGROUND_FRACTION)
        counts = np.rint(totals).clip(1).astype(np.int64) * (1 if config.repeats is None else config.repeats)
        if not config.pixel_budget:  # fill the last step, so that all batches have one shape
            missing_count = -counts.sum() % (config.batch_size * config.world_size)
            counts += np.diff(compute_offsets(counts) * missing_count // max(counts.sum(), 1))
        #: (N,) number of canvases in an epoch whose largest tile shows each image.
        self.canvas_counts: Indices = counts
        super()._build(sizes, replace(config, sizing=sizing, repeats=self.canvas_counts), self.crop)


def measure_grid_cells(boxes: Ragged[Array], sizes: Indices, grid_sizes: Array) -> tuple[Array, Array]:
    """Return the (N,) fractional numbers of canvases for the cells with objects, and of empty cells.

    `grid_sizes` is (N, 2), each image's height and width in canvases, at least 1.
    """
    areas = grid_sizes.prod(1)
    if not len(boxes.values):
        return np.zeros(len(sizes)), areas
    images, grid_shapes = boxes.row_indices, np.rint(grid_sizes).astype(np.int64)
    centers = (boxes.values[:, 1::-1] + boxes.values[:, :1:-1]) / 2 / sizes[images]
    rows, columns = (centers * grid_shapes[images]).astype(np.int64).clip(0, grid_shapes[images] - 1).T
    cell_offsets = compute_offsets(grid_shapes.prod(1))
    cells, counts = np.unique(cell_offsets[images] + rows * grid_shapes[images, 1] + columns, return_counts=True)
    cell_images = cell_offsets.searchsorted(cells, "right") - 1
    empty_areas = (areas - np.bincount(cell_images, minlength=len(sizes))).clip(0)
    return np.bincount(cell_images, counts**_CROWDING_EXPONENT, len(sizes)), empty_areas
