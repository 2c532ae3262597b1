"""Letterboxing one image."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import cv2
import numpy as np
lazy from PIL import Image, ImageOps

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry.placement import Placement
from oblong.geometry.sizing import Fit, Rule, Size, Sizing
from oblong.validation import validate_choice

type Fill = float | Sequence[float] | None
type Interpolation = Literal["linear", "area", "nearest"]

DEFAULT_FILL_VALUE = 114
# INTER_NEAREST would shift the image by half a pixel relative to its labels.
INTERPOLATIONS = frozendict(linear=cv2.INTER_LINEAR, area=cv2.INTER_AREA, nearest=cv2.INTER_NEAREST_EXACT)
_DEFAULT_FILLS: frozendict[np.dtype[Any], float] = frozendict(
    {
        np.dtype(code): gray
        for codes, gray in (
            ("B", DEFAULT_FILL_VALUE),
            ("H", DEFAULT_FILL_VALUE * 257),
            ("efd", DEFAULT_FILL_VALUE / 255),
        )
        for code in codes
    }
)
_get_cached_sizing = lru_cache(maxsize=64, typed=True)(Sizing)


def letterbox(
    image: Any,
    size: int | Size = 640,
    *,
    square: bool = False,
    stride: int = 32,
    fill: Fill = None,
    upscale: bool = True,
    center: bool = True,
    fit: Fit = "pad",
    interpolation: Interpolation = "linear",
    rule: Rule = "long",
    max_size: int | None = None,
) -> tuple[Any, Placement]:
    """Resize and pad an image. Return a new image of the same type, and the `Placement` of the source on it.

    Args:
        image: An (H, W) or (H, W, C) array of uint8, uint16 or floats, or a PIL image, whose EXIF orientation is
            applied.
        size: The long side in pixels, with both sides then padded to `stride`; or the exact (height, width).
        square: Pad to exactly (size, size).
        fill: The padding color: one number, or one for each channel. The default is 114/255 of the dtype's range, or of
            1.0 for floats.
        center: Center the image. If False, it is at the top left.
        interpolation: "linear", "area" or "nearest".
        stride, upscale, fit, rule, max_size: The resize rule. See `Sizing`.
    """
    sizing = get_sizing(size, square, stride, rule, max_size, fit, upscale)
    if isinstance(image, np.ndarray):
        return letterbox_array(image, sizing, fill, center, interpolation)
    if isinstance(image, Image.Image):
        return _letterbox_pil(image, sizing, fill, center, interpolation)
    raise OptionError(f"image must be a NumPy array or a PIL image, not {type(image).__name__}.")


def get_sizing(size: int | Size, square: bool, *sizing_fields: int | str | None) -> Sizing:
    """Return a cached `Sizing`. `sizing_fields` are its positional arguments after `size`."""
    if isinstance(size, list | np.ndarray):
        size = tuple(size)
    if square and isinstance(size, tuple) and len(set(size)) > 1:
        raise OptionError(f"square=True contradicts size={size}. Pass one number as size, or omit square.")
    return _get_cached_sizing((size, size) if square and not isinstance(size, tuple) else size, *sizing_fields)


def letterbox_array(
    image: Array, sizing: Sizing, fill: Fill, center: bool, interpolation: Interpolation
) -> tuple[Array, Placement]:
    """Letterbox a NumPy `image` by `sizing`. See `letterbox`."""
    image = validate_image(image)
    resized_size, canvas_size = sizing.compute_sizes(*image.shape[:2])
    placement = Placement.letterbox(image.shape[:2], resized_size, canvas_size, center)
    canvas = np.empty(canvas_size + image.shape[2:], image.dtype)
    draw_letterboxed(image, placement, canvas, resolve_fill(fill, image.dtype, image.shape[2:] or (1,)), interpolation)
    return canvas, placement


def draw_letterboxed(
    image: Array, placement: Placement, canvas: Array, fill: float | Array, interpolation: Interpolation
) -> None:
    """Overwrite `canvas` with `image` at its letterbox `placement`, and with `fill` around it."""
    (scale_x, _, left), (_, scale_y, top), _ = placement.matrix
    top, left = int(top), int(left)
    height, width = round(scale_y * image.shape[0]), round(scale_x * image.shape[1])
    if height > canvas.shape[0] or width > canvas.shape[1]:
        cropped = resize_image(image, (height, width), interpolation)[-top:, -left:]
        canvas[...] = cropped[: len(canvas), : canvas.shape[1]]
        return
    rows = canvas[top : top + height]
    resize_image(image, (height, width), interpolation, rows[:, left : left + width])
    if height < canvas.shape[0]:
        canvas[:top] = canvas[top + height :] = fill
    if width < canvas.shape[1]:
        rows[:, :left] = rows[:, left + width :] = fill


def resize_image(image: Array, size: Size, interpolation: Interpolation = "linear", out: Array | None = None) -> Array:
    """Resize `image` to `size` (height, width), for any channel count and float dtype. `out` may be a view."""
    if interpolation not in INTERPOLATIONS:
        validate_choice("interpolation", interpolation, INTERPOLATIONS)
    if out is None:
        out = np.empty(size + image.shape[2:], image.dtype)
    factor = len(image) // size[0]
    if interpolation == "linear" and factor % 2 and image.shape[:2] == (size[0] * factor, size[1] * factor):
        # At an odd factor, as from 1080p to 640, every sample is at a pixel center, and "nearest" is 3x faster.
        interpolation = "nearest" if image.dtype == np.uint8 and factor < 8 else interpolation
    if image.shape[:2] == size:
        out[...] = image
    elif image.dtype == np.float16:
        out[...] = resize_image(image.astype(np.float32), size, interpolation)
    elif image.ndim == 3 and image.shape[2] > 4:
        for start in range(0, image.shape[2], 4):
            out[..., start : start + 4] = resize_image(image[..., start : start + 4], size, interpolation)
    elif (result := cv2.resize(image, size[::-1], out, 0, 0, INTERPOLATIONS[interpolation])) is not out:
        out[...] = result.reshape(out.shape)
    return out


def validate_image(image: object) -> Array:
    """Return `image` in native byte order, or raise `OptionError` for an unsupported shape or dtype."""
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        description = f"the shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise OptionError(f"An image must be an (H, W) or (H, W, C) array with at least one pixel, not {description}.")
    if not image.dtype.isnative:
        image = image.astype(image.dtype.newbyteorder())
    if image.dtype not in _DEFAULT_FILLS:
        raise OptionError(
            f"An image must have the dtype uint8, uint16 or floats, not {image.dtype}. For masks, use Placement.masks."
        )
    return image


def resolve_fill(fill: Fill, dtype: np.dtype[Any], channels: tuple[int, ...]) -> float | Array:
    """Return the padding color for an image of `dtype` with the trailing shape `channels`."""
    if fill is None:
        return _DEFAULT_FILLS[dtype]
    values = np.asarray(fill)
    if values.dtype.kind not in "iuf" or values.shape not in ((), channels):
        raise OptionError(f"fill must be one number, or one for each of the {channels[0]} channels, not {fill!r}.")
    if dtype.kind == "u" and not ((values >= 0) & (values <= np.iinfo(dtype).max) & (values % 1 == 0)).all():
        raise OptionError(f"fill must be integers from 0 to {np.iinfo(dtype).max} for {dtype}, not {fill!r}.")
    return values.astype(dtype)


def _letterbox_pil(
    image: Image.Image, sizing: Sizing, fill: Any, center: bool, interpolation: Interpolation
) -> tuple[Image.Image, Placement]:
    if image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    # Palette indices cannot be interpolated. "nearest" preserves them, as a class mask requires.
    if image.mode == "PA" or (image.mode == "P" and interpolation != "nearest"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode == "1":
        image = image.convert("L")
    pixels = np.asarray(image)
    if image.mode == "I":  # 32-bit integers, which Pillow uses for 16-bit files too
        pixels, fill = pixels.astype(np.float64), DEFAULT_FILL_VALUE * 257 if fill is None else fill
    elif pixels.ndim == 3 and np.size(fill) != pixels.shape[2]:
        # Pillow converts the RGB fill to this mode, with opaque alpha.
        color = np.broadcast_to(resolve_fill(fill, pixels.dtype, (3,)), 3).tolist()
        fill = Image.new("RGB", (1, 1), tuple(color)).convert(image.mode).getpixel((0, 0))
    canvas, placement = letterbox_array(pixels, sizing, fill, center, interpolation)
    if image.mode == "I":
        canvas = canvas.round().astype(np.int32)
    mode = "I;16" if image.mode.startswith("I;16") else image.mode
    result = Image.frombytes(mode, canvas.shape[1::-1], canvas.data)
    if mode == "P":
        result.putpalette(image.getpalette() or [])
    return result, placement
