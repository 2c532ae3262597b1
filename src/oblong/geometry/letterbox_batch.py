"""Letterboxing many frames directly into one NCHW batch, for inference."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry.letterbox import Fill, Interpolation, draw_letterboxed, get_sizing, resolve_fill, validate_image
from oblong.geometry.placement import Placement
from oblong.geometry.sizing import Fit, Rule, Size
from oblong.system import get_default_worker_count
from oblong.validation import validate_int

_MIN_PIXELS_PER_THREAD = 400_000


def letterbox_batch(
    frames: Sequence[Array] | Array,
    size: int | Size = 640,
    *,
    dtype: DTypeLike | None = None,
    swap_channels: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
    square: bool = False,
    stride: int = 32,
    fill: Fill = None,
    upscale: bool = True,
    center: bool = True,
    fit: Fit = "pad",
    interpolation: Interpolation = "linear",
    rule: Rule = "long",
    max_size: int | None = None,
) -> tuple[Array, list[Placement]]:
    """Letterbox frames onto the smallest canvas that holds all. Return the (N, C, H, W) batch and the placements.

    Args:
        frames: (H, W, C) arrays with the same channel count and dtype.
        dtype: The batch's dtype. A float dtype scales integers to 0..1. The default is that of `out`, or of the frames.
        swap_channels: Swap the first and third channels, as from BGR to RGB. `fill` is in the frames' channel order.
        mean, std: Normalization after scaling to 0..1: one number, or one for each channel of the batch.
        out: A C-contiguous (N, C, H, W) array to write into.
        workers: The maximum number of threads. The default is the number of CPUs.

    The other arguments are those of `letterbox`.
    """
    sizing = get_sizing(size, square, stride, rule, max_size, fit, upscale)
    images = [np.atleast_3d(validate_image(frame)) for frame in frames]
    formats = {(image.shape[2], image.dtype) for image in images}
    if len(formats) != 1:
        raise OptionError(f"frames must be one or more arrays with one (channel count, dtype), not {list(formats)}.")
    ((channels, source_dtype),) = formats
    if swap_channels and channels not in (3, 4):
        raise OptionError(f"swap_channels needs frames with 3 or 4 channels, not {channels}.")
    resized_sizes, canvases = zip(*[sizing.compute_sizes(*image.shape[:2]) for image in images], strict=True)
    canvas = (max(height for height, _ in canvases), max(width for _, width in canvases))
    if fit != "pad":
        resized_sizes = tuple(sizing.compute_cover_size(*image.shape[:2], canvas) for image in images)  # type: ignore[call-arg]
    placements = [
        Placement.letterbox(i.shape[:2], c, canvas, center) for i, c in zip(images, resized_sizes, strict=True)
    ]
    batch = _prepare_output(out, (len(images), channels, *canvas), dtype, source_dtype)
    fill_value = resolve_fill(fill, source_dtype, (channels,))
    channel_order = [2, 1, 0, 3][:channels] if swap_channels else range(channels)
    divisor, shift = _compute_normalization(mean, std, channels, source_dtype, batch.dtype)

    def render_rows(rows: range) -> None:
        interleaved, scratch = np.empty((*canvas, channels), source_dtype), np.empty((channels, *canvas), source_dtype)
        for row in rows:
            draw_letterboxed(images[row], placements[row], interleaved, fill_value, interpolation)
            planes = batch[row] if divisor is None else scratch
            cv2.split(interleaved, [planes[channel] for channel in channel_order])
            if divisor is not None:
                np.divide(planes, divisor, out=batch[row], casting="same_kind")
            if shift is not None:
                batch[row] -= shift

    workers = get_default_worker_count() if workers is None else validate_int("workers", workers, 0)
    thread_count = max(min(workers, len(images), len(images) * canvas[0] * canvas[1] // _MIN_PIXELS_PER_THREAD), 1)
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [
            pool.submit(render_rows, range(first, len(images), thread_count)) for first in range(1, thread_count)
        ]
        render_rows(range(0, len(images), thread_count))
        for future in futures:
            future.result()
    return batch, placements


def _prepare_output(
    out: Array | None, shape: tuple[int, ...], dtype: DTypeLike | None, source_dtype: np.dtype[Any]
) -> Array:
    output_dtype = np.dtype(dtype) if dtype is not None else getattr(out, "dtype", source_dtype)
    if out is not None and not (
        isinstance(out, np.ndarray) and (out.shape, out.dtype) == (shape, output_dtype) and out.flags.carray
    ):
        raise OptionError(f"out must be a writable C-contiguous NumPy array of {output_dtype} with the shape {shape}.")
    if output_dtype != source_dtype and output_dtype.kind != "f":
        raise OptionError(f"dtype must be a float type or the frames' own {source_dtype}, not {output_dtype}.")
    return np.empty(shape, output_dtype) if out is None else out


def _compute_normalization(
    mean: ArrayLike | None,
    std: ArrayLike | None,
    channels: int,
    source_dtype: np.dtype[Any],
    output_dtype: np.dtype[Any],
) -> tuple[Array | None, Array | None]:
    """Return the divisor and the offset to subtract afterward. Each is None if it is not needed."""
    if mean is None and std is None and source_dtype == output_dtype:
        return None, None
    if output_dtype.kind != "f":
        raise OptionError(f"mean and std need a float dtype, not {output_dtype}. Pass dtype=np.float32.")
    compute_dtype = np.promote_types(output_dtype, np.float32)
    means = np.asarray(0 if mean is None else mean, compute_dtype).reshape(-1, 1, 1)
    deviations = np.asarray(1 if std is None else std, compute_dtype).reshape(-1, 1, 1)
    if {len(means), len(deviations)} - {1, channels} or not (deviations > 0).all():
        raise OptionError(f"mean and std must be 1 or {channels} numbers, with std above 0, not {mean!r} and {std!r}.")
    return deviations * (
        np.iinfo(source_dtype).max if source_dtype.kind == "u" else 1
    ), None if mean is None else means / deviations
