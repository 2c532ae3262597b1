"""The search for the aspect-ratio buckets, and their canvases, that fit a dataset best.

Images are sorted by aspect ratio, from the widest to the tallest, and the order is divided into buckets with one canvas
each. A boundary is allowed only where the epoch keeps its minimum number of steps. The remaining images of one shape
therefore move to the next bucket, and the search includes that cost.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oblong.geometry.ragged import Indices, compute_offsets
from oblong.geometry.sizing import Size, Sizes

# Penalties, as fractions of one step's pixels. A bucket with a single batch is never reshuffled, and a short step is
# one more shape to compile, so each must save more pixels than its penalty.
_SINGLE_BATCH_PENALTY = 0.15
_SHORT_STEP_PENALTY = 0.02
_CANVAS_PENALTY = 1e-6
_MAX_BOUNDARY_COUNT = 1200


@dataclass(frozen=True, slots=True)
class AspectRatioOrder:
    """Images sorted by aspect ratio. `image_indices[offsets[s]:offsets[s + 1]]` have the canvas `shapes[s]`."""

    image_indices: Indices
    shapes: Sizes
    offsets: Indices

    @classmethod
    def from_canvases(cls, canvases: Sizes, repeats: Indices | None = None) -> AspectRatioOrder:
        shapes, shape_indices = _find_unique_shapes(canvases)
        ranking = np.lexsort((shapes[:, 0], shapes[:, 0] / shapes[:, 1]))
        # NumPy sorts 8-bit and 16-bit keys in linear time.
        shape_ranks = ranking.argsort().astype(np.min_scalar_type(len(shapes)))[shape_indices]
        order = shape_ranks.argsort(kind="stable")
        counts = np.bincount(shape_ranks, repeats).astype(np.int64)
        return cls(order if repeats is None else order.repeat(repeats[order]), shapes[ranking], compute_offsets(counts))

    def find_shape_indices(self, positions: ArrayLike) -> Indices:
        """Return the index into `shapes` for each of `positions` in `image_indices`."""
        return self.offsets.searchsorted(np.asarray(positions), "right") - 1


@dataclass(frozen=True, slots=True)
class Bucket:
    """The positions `start:stop` of an `AspectRatioOrder`, and their canvas."""

    start: int
    stop: int
    canvas: Size


def choose_buckets(
    order: AspectRatioOrder, max_bucket_count: int, batch_size: int | None, world_size: int, is_padded: bool
) -> list[Bucket]:
    """Divide `order` into at most `max_bucket_count` buckets with minimum padding or, if not `is_padded`, cropping.

    Each step of a bucket has an image for every rank. If `batch_size` is None, a step may have any length.
    """
    step_length = (batch_size or 1) * world_size
    boundaries = _list_boundaries(order, step_length)
    empty_slots = -boundaries % step_length  # unfilled batch slots before a boundary; this can only increase
    first_shape_indices = order.find_shape_indices(boundaries)
    max_bucket_count = min(max_bucket_count, len(boundaries) - 1)
    min_losses = np.full((max_bucket_count + 1, len(boundaries)), np.inf)  # indexed by bucket count and boundary
    min_losses[0, 0] = 0
    previous_boundaries = np.zeros(min_losses.shape, np.int64)
    compute_loss = _compute_padding_loss if is_padded else _compute_cropping_loss
    for end in range(1, len(boundaries)):
        counts = boundaries[end] - boundaries[:end]
        loss = (
            compute_loss(order, boundaries[:end], first_shape_indices[:end], boundaries[end])[0]
            + step_length * _CANVAS_PENALTY
        )
        loss += step_length * (
            _SHORT_STEP_PENALTY * (counts % step_length > 0) + _SINGLE_BATCH_PENALTY * (counts <= (batch_size or 0))
        )
        step_counts = -(-counts // step_length) if batch_size else 1
        loss[(empty_slots[:end] > empty_slots[end]) | (counts < step_counts * world_size)] = np.inf
        totals = min_losses[:-1, :end] + loss
        previous_boundaries[1:, end], min_losses[1:, end] = totals.argmin(1), totals.min(1)
    buckets, end = [], len(boundaries) - 1
    for count in range(int(min_losses[:, -1].argmin()), 0, -1):
        start = previous_boundaries[count, end]
        height, width = compute_loss(order, boundaries[[start]], first_shape_indices[[start]], boundaries[end])[1][
            0
        ].tolist()
        buckets.append(Bucket(int(boundaries[start]), int(boundaries[end]), (height, width)))
        end = start
    return buckets[::-1]


def _list_boundaries(order: AspectRatioOrder, step_length: int) -> Indices:
    """Return the positions near a shape change at which a boundary does not add a step to the epoch."""
    total = int(order.offsets[-1])
    spare_slots = -total % step_length
    counts = np.diff(order.offsets)
    # If there are too many candidates, those next to the most frequent shapes have priority.
    shape_changes = order.offsets[1:-1][np.argsort(-np.maximum(counts[1:], counts[:-1]), kind="stable")][
        : _MAX_BOUNDARY_COUNT // 2
    ]
    gaps = list(
        dict.fromkeys([0, spare_slots, *(gap for gap in (-shape_changes % step_length).tolist() if gap <= spare_slots)])
    )
    empty_slots = np.array(gaps[: max(_MAX_BOUNDARY_COUNT // (2 * len(shape_changes) + 1), 2)])[:, None]
    below = (shape_changes + empty_slots) // step_length * step_length - empty_slots
    boundaries = np.unique(np.concatenate([below.ravel(), below.ravel() + step_length, [0, total]]))
    return boundaries[(boundaries >= 0) & (boundaries <= total)]


def _compute_padding_loss(
    order: AspectRatioOrder, starts: Indices, first_shape_indices: Indices, stop: int
) -> tuple[NDArray[np.float64], Sizes]:
    """Return the area, in median image areas, and the enclosing canvas of each bucket `starts[i]:stop`."""
    canvases = np.maximum.accumulate(order.shapes[order.find_shape_indices(stop - 1) :: -1])[::-1][first_shape_indices]
    median_area = order.shapes[order.find_shape_indices(order.offsets[-1] // 2)].prod()
    return (stop - starts) * (canvases[:, 0] * canvases[:, 1] / median_area), canvases


def _compute_cropping_loss(
    order: AspectRatioOrder, starts: Indices, first_shape_indices: Indices, stop: int
) -> tuple[NDArray[np.float64], Sizes]:
    """Return the total log-ratio distance from the median, and the median canvas, of each bucket `starts[i]:stop`."""
    sums = np.append(0, (np.log(order.shapes[:, 0] / order.shapes[:, 1]) * np.diff(order.offsets)).cumsum())
    middles = (starts + stop) / 2
    before, middle, after = (np.interp(positions, order.offsets, sums) for positions in (starts, middles, stop))
    return before + after - 2 * middle, order.shapes[order.find_shape_indices(middles)]


def _find_unique_shapes(canvases: Sizes) -> tuple[Sizes, Indices]:
    """Return `np.unique(canvases, axis=0, return_inverse=True)` without sorting every row."""
    key_stride = int(canvases[:, 1].max()) + 1
    keys = canvases[:, 0] * key_stride + canvases[:, 1]
    unique_keys = np.unique(keys)
    return np.stack(np.divmod(unique_keys, key_stride), 1), unique_keys.searchsorted(keys)
