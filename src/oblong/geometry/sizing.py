"""Resize rules: the resized size and the canvas of an image. Sizes are (height, width)."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oblong.errors import OptionError
from oblong.validation import validate_choice, validate_int

type Size = tuple[int, int]
type Sizes = NDArray[np.int64]
type Rule = Literal["long", "short", "area"]
type Fit = Literal["pad", "crop", "stretch"]

MAX_SIDE = 32_000  # OpenCV's warps address pixels with 16 bits

# Each formula runs on arrays with NumPy, and on one image with these, where NumPy would cost more than a small resize.
_SCALAR_OPS = SimpleNamespace(minimum=min, maximum=max, rint=round)


@dataclass(frozen=True, slots=True)
class Sizing:
    """A rule that gives each image a resized size and a canvas.

    Attributes:
        size: A length in pixels that `rule` interprets, or a fixed (height, width).
        stride: Both sides of a canvas are multiples of this, unless `size` is fixed.
        rule: `size` is the "long" side, the "short" side, or the side of a square with the same "area".
        max_size: The maximum long side, for the rules "short" and "area".
        fit: The image is padded to the canvas ("pad"), covers it ("crop"), or is distorted to it ("stretch").
        upscale: Whether an image may be enlarged.
    """

    size: int | Size = 640
    stride: int = 32
    rule: Rule = "long"
    max_size: int | None = None
    fit: Fit = "pad"
    upscale: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", validate_size(self.size))
        object.__setattr__(self, "stride", validate_int("stride", self.stride, max_value=MAX_SIDE))
        validate_choice("rule", self.rule, ("long", "short", "area"))
        validate_choice("fit", self.fit, ("pad", "crop", "stretch"))
        if self.max_size is not None:
            object.__setattr__(self, "max_size", validate_int("max_size", self.max_size, max_value=MAX_SIDE))
        if self.rule != "long" and isinstance(self.size, tuple):
            raise OptionError(f"rule={self.rule!r} needs one number as the size, not {self.size}.")
        if self.rule == "long" and self.max_size is not None:
            raise OptionError(f"max_size={self.max_size} needs rule='short' or 'area'. Set rule, or omit max_size.")
        if self.fit != "pad" and not self.upscale:
            raise OptionError(f"fit={self.fit!r} fills the canvas, so it cannot be combined with upscale=False.")

    def to_stored(self) -> dict[str, object]:
        """Return the fields under their stored keys. The keys are a file format, so never rename one."""
        return {
            "size": self.size,
            "stride": self.stride,
            "rule": self.rule,
            "max_size": self.max_size,
            "fit": self.fit,
            "upscale": self.upscale,
        }

    def compute_sizes(self, height: Any, width: Any) -> tuple[Any, Any]:
        """Return the resized size and the canvas of an image. `height` and `width` are ints, or arrays of ints."""
        ops: Any = np if isinstance(height, np.ndarray) else _SCALAR_OPS
        resized_size = _scale_size(ops, height, width, self._compute_scale(ops, height, width))
        if isinstance(self.size, tuple):
            canvas = self.size
        elif self.fit == "pad":
            canvas = (round_up(resized_size[0], self.stride), round_up(resized_size[1], self.stride))
        else:
            rows, columns = _scale_size(ops, *resized_size, 1 / self.stride)
            canvas = (rows * self.stride, columns * self.stride)
        return (resized_size if self.fit == "pad" else self.compute_cover_size(height, width, canvas)), canvas

    def compute_cover_size(self, height: Any, width: Any, canvas: Size) -> tuple[Any, Any]:
        """Return the resized size that leaves no padding on `canvas`."""
        if self.fit == "stretch":
            return canvas
        ops: Any = np if isinstance(height, np.ndarray) else _SCALAR_OPS
        return _scale_size(ops, height, width, ops.maximum(canvas[0] / height, canvas[1] / width))

    def compute_resized_sizes(self, sizes: ArrayLike) -> Sizes:
        """Return the (N, 2) resized sizes for the (N, 2) source `sizes`."""
        return self.compute_size_arrays(validate_sizes(sizes))[0]

    def compute_size_arrays(self, sizes: Sizes) -> tuple[Sizes, Sizes]:
        """Return the (N, 2) resized sizes and the (N, 2) canvases for the (N, 2) source `sizes`."""
        resized_size, canvas = self.compute_sizes(sizes[:, 0], sizes[:, 1])
        return stack_sizes(resized_size, len(sizes)), stack_sizes(canvas, len(sizes))

    def _compute_scale(self, ops: Any, height: Any, width: Any) -> Any:
        if isinstance(self.size, tuple):
            factor = ops.minimum(self.size[0] / height, self.size[1] / width)
        elif self.rule == "long":
            factor = self.size / ops.maximum(height, width)
        else:
            side = ops.minimum(height, width) if self.rule == "short" else (height * width) ** 0.5
            factor = ops.minimum(self.size / side, (self.max_size or MAX_SIDE) / ops.maximum(height, width))
        return factor if self.upscale else ops.minimum(factor, 1.0)


@dataclass(frozen=True, slots=True)
class SourceSizing(Sizing):
    """Multiplies each image's own size by `factor`. `size` has no effect.

    Attributes:
        is_aligned: Whether the long side is then rounded up to `stride`, as Ultralytics' inference does.
    """

    factor: float = 1.0
    is_aligned: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.stride)

    def to_stored(self) -> dict[str, object]:
        return super().to_stored() | {"size": None, "source_scale": self.factor}

    def _compute_scale(self, ops: Any, height: Any, width: Any) -> Any:
        long_side = ops.maximum(height, width)
        return round_up(long_side * self.factor, self.stride) / long_side if self.is_aligned else self.factor


def _scale_size(ops: Any, height: Any, width: Any, factor: Any) -> tuple[Any, Any]:
    return ops.maximum(ops.rint(height * factor), 1), ops.maximum(ops.rint(width * factor), 1)


def round_up(side: Any, stride: int) -> Any:
    """Round `side`, a number or an array, up to a multiple of `stride`."""
    if isinstance(side, np.ndarray):  # NumPy's floor division of floats is many times slower
        return np.ceil(side / stride) * stride
    return math.ceil(side / stride) * stride


def compute_center_offset(resized_side: Any, canvas_side: Any) -> Any:
    """Return the offset that centers an image along one axis. An odd pixel of padding goes after the image."""
    return (canvas_side - resized_side) // 2


def stack_sizes(sides: tuple[Any, Any], count: int) -> Sizes:
    """Stack (heights, widths), each a number or an array, as a (count, 2) array."""
    sizes = np.empty((count, 2), np.int64)
    sizes[:, 0], sizes[:, 1] = sides
    return sizes


def validate_size(size: Any, name: str = "size") -> int | Size:
    if np.ndim(size) == 0:
        return validate_int(name, size, max_value=MAX_SIDE)
    if len(size) != 2:
        raise OptionError(f"{name} must be one number or (height, width), not {size!r}.")
    return validate_int(name, size[0], max_value=MAX_SIDE), validate_int(name, size[1], max_value=MAX_SIDE)


def validate_sizes(sizes: ArrayLike) -> Sizes:
    try:
        array = np.asarray(sizes)
    except ValueError as error:
        raise OptionError("sizes must hold one (height, width) for each image.") from error
    if not array.size:
        return np.zeros((0, 2), np.int64)
    if array.ndim != 2 or array.shape[1] != 2 or array.dtype.kind not in "iuf":
        raise OptionError(f"sizes must hold one (height, width) for each image; they have the shape {array.shape}.")
    is_valid = array >= 1 if array.dtype.kind != "f" else (array >= 1) & (array < 2**31) & (array == np.floor(array))
    if not is_valid.all():
        index = int(is_valid.all(1).argmin())
        raise OptionError(f"Image {index} has the size {array[index].tolist()}. Sides must be positive integers.")
    return array.astype(np.int64, copy=False)
