"""Decoding of image files to upright arrays."""

import io
import os
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
lazy import cv2
lazy import imagecodecs
lazy from PIL import JpegImagePlugin

from oblong.array_types import Array
from oblong.errors import FileError, OptionError
from oblong.io import image_headers, limits
from oblong.io.files import read_bytes
from oblong.io.orientation import ImageHeader
from oblong.io.value_range import ValueRange, convert_depth, validate_value_range
from oblong.validation import validate_choice, validate_int
lazy from oblong.io import tiff

# The values of `cv2.IMREAD_REDUCED_GRAYSCALE_n`, which combine with both the grayscale and the color flag.
_REDUCTION_FLAGS = {1: 0, 2: 16, 4: 32, 8: 64}


class RawImage(NamedTuple):
    """Upright (H, W, C) uint8 or uint16 pixels, and whether the last channel is alpha."""

    pixels: Array
    has_alpha: bool


type ImageContent = bytes | RawImage
"""The bytes of an image file, or pixels that are already decoded."""


def read_image(
    path: str | os.PathLike[str],
    *,
    channels: int = 3,
    dtype: DTypeLike = np.uint8,
    reduce: int = 1,
    value_range: ValueRange | None = None,
) -> Array:
    """Decode an image file to a C-contiguous, upright (H, W, channels) array. Color is in RGB order.

    Args:
        path: The image file.
        channels: 1 gives grayscale and 3 gives RGB from any file. Any other value must equal the file's channel count.
        dtype: uint8 or uint16. Data of the other depth is scaled by 257.
        reduce: 1, 2, 4 or 8. A JPEG is decoded at `ceil(side / reduce)`, which is faster. Other formats ignore it, and
            so does a JPEG whose orientation would move a partial last row or column to the top or the left.
        value_range: The (low, high) values of a 16-bit image that become 0 and the maximum of `dtype`, such as
            (0, 4095) for 12-bit data. Values outside it are clipped. It does not affect an 8-bit image.

    Raises:
        DatasetError: The file is missing, corrupt or not an image.
    """
    if dtype is not np.uint8 or channels != 3 or reduce not in _REDUCTION_FLAGS:
        validate_int("channels", channels, 1, limits.MAX_CHANNELS)
        validate_choice("reduce", reduce, _REDUCTION_FLAGS)
        if dtype not in (np.uint8, np.uint16, "uint8", "uint16"):
            raise OptionError(f"dtype must be uint8 or uint16, not {dtype!r}.")
    value_range = validate_value_range(value_range)
    return decode_content(read_bytes(path, limits.MAX_IMAGE_BYTES), path, channels, dtype, reduce, value_range)


def decode_content(
    content: ImageContent,
    name: object,
    channels: int,
    dtype: DTypeLike = np.uint8,
    reduce: int = 1,
    value_range: ValueRange | None = None,
) -> Array:
    """Return `content` as `read_image` returns a file. `name` identifies the image in an error."""
    try:
        pixels = content.pixels if isinstance(content, RawImage) else decode_image(content, channels, reduce)
        pixels = _convert_channels(pixels, channels)
    except Exception as error:  # Each decoding library has its own exception types.
        raise make_decode_error(name, error) from error
    return np.ascontiguousarray(convert_depth(pixels, dtype, value_range))


def decode_raw_image(content: ImageContent, name: object) -> RawImage:
    """Return `content` with its own depth and channels. `name` identifies the image in an error."""
    if isinstance(content, RawImage):
        return content
    try:
        _, _, bands, samples, _ = parse_header(content)
        pixels = decode_image(content, 4 if samples > bands else bands)
    except Exception as error:
        raise make_decode_error(name, error) from error
    return RawImage(pixels, True) if samples > bands else RawImage(_convert_channels(pixels, bands), False)


def parse_header(file_bytes: bytes) -> ImageHeader:
    """Return the header of an image file in any supported format."""
    if file_bytes.startswith(image_headers.JPEG):
        return image_headers.parse_jpeg_header(file_bytes)[0]
    if file_bytes.startswith(image_headers.PNG):
        return image_headers.parse_png_header(file_bytes, file_bytes[-image_headers.PNG_TAIL_BYTES :])
    return image_headers.read_other_header(io.BytesIO(file_bytes))


def may_have_16_bits(file_bytes: bytes) -> bool:
    """Return False if the header shows that the image decodes to 8 bits."""
    if file_bytes.startswith(image_headers.PNG):
        return file_bytes[24] == 16
    if file_bytes.startswith(image_headers.TIFF):
        return tiff.may_have_16_bits(io.BytesIO(file_bytes))
    return not (file_bytes.startswith((image_headers.JPEG, b"RIFF", b"BM", b"GIF")) or file_bytes[4:8] == b"ftyp")


def make_decode_error(path: object, error: Exception) -> FileError:
    """Convert a decoder's `error` to a `FileError` for `path`."""
    cause = "its header is truncated" if isinstance(error, IndexError | struct.error) else str(error).strip()
    return FileError(path, f"cannot be read as an image: {cause or type(error).__name__}")


def decode_image(file_bytes: bytes, channels: int | None = None, reduce: int = 1) -> Array:
    """Return upright (H, W, C) pixels at the file's depth. `channels` is a hint that a decoder may ignore."""
    if file_bytes.startswith(image_headers.JPEG):
        return _decode_jpeg(file_bytes, channels, reduce)
    if file_bytes.startswith(image_headers.TIFF):
        return tiff.decode_pixels(io.BytesIO(file_bytes))
    *_, samples, orientation = parse_header(file_bytes)
    keep_alpha = channels == 4 and samples in (2, 4)
    # OpenCV ignores the rotation of an AVIF, and leaves the colors of a 16-bit BMP below their full range.
    if (
        file_bytes.startswith(b"ftyp", 4)
        or file_bytes.startswith(b"GIF")
        or (file_bytes[:2], file_bytes[28:30]) == (b"BM", b"\x10\0")
    ):
        image = image_headers.open_with_pillow(io.BytesIO(file_bytes))
        pixels = np.array(image.convert("RGBA" if keep_alpha else "RGB"))
    elif keep_alpha:
        pixels = _decode_with_opencv(file_bytes, cv2.IMREAD_UNCHANGED)[..., [2, 1, 0, 3]]
    else:
        pixels = _decode_with_opencv(file_bytes, _get_opencv_flags(channels) | cv2.IMREAD_ANYDEPTH)
    return _orient_with_opencv(pixels, orientation)


def _decode_jpeg(file_bytes: bytes, channels: int | None, reduce: int) -> Array:
    (height, width, _, _, orientation), _ = image_headers.parse_jpeg_header(file_bytes)
    if (orientation in (3, 4, 7, 8) and height % reduce) or (orientation in (2, 3, 6, 7) and width % reduce):
        reduce = 1
    if channels == 3 and reduce == 1 and file_bytes.endswith(image_headers.JPEG_END):
        # The same pixels as OpenCV's in 10% less time. It rejects CMYK, and would not notice a truncated file.
        with suppress(imagecodecs.Jpeg8Error):
            return _orient_with_opencv(imagecodecs.jpeg8_decode(file_bytes, outcolorspace="RGB"), orientation)
    flags = _get_opencv_flags(channels) | _REDUCTION_FLAGS[reduce]
    try:
        pixels = _decode_with_opencv(file_bytes, flags)
    except ValueError:
        pixels = _decode_with_opencv(_append_end_marker(file_bytes), flags)
    return _orient_with_opencv(pixels, orientation)


def _append_end_marker(file_bytes: bytes) -> bytes:
    """Repair a JPEG that lacks only its end marker. If scan data is missing too, the filler changes the pixels."""
    file_bytes = file_bytes.removesuffix(b"\xff")
    first_pixels, second_pixels = (
        JpegImagePlugin.JpegImageFile(io.BytesIO(file_bytes + filler * 64 + image_headers.JPEG_END)).tobytes()
        for filler in (b"\x00", b"\xb5")
    )
    if first_pixels != second_pixels:
        raise ValueError("its pixel data is truncated")
    return file_bytes + image_headers.JPEG_END


def _get_opencv_flags(channels: int | None) -> int:
    return (cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR_RGB) | cv2.IMREAD_IGNORE_ORIENTATION


def _decode_with_opencv(file_bytes: bytes, flags: int) -> Array:
    pixels = cv2.imdecode(np.frombuffer(file_bytes, np.uint8), flags)
    if pixels is None:
        raise ValueError("its pixel data is corrupt or truncated")
    return pixels


def _orient_with_opencv(pixels: Array, orientation: int) -> Array:
    """Apply `orientation` to at most four channels, which OpenCV copies several times faster than NumPy."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if orientation not in (1, 5):
        pixels = cv2.flip(pixels, {2: 1, 3: -1, 0: 0}[orientation % 4])
    return pixels if pixels.ndim == 3 else pixels[..., None]


def _convert_channels(pixels: Array, channels: int) -> Array:
    actual_channels = pixels.shape[2]
    if actual_channels == channels:
        return pixels
    if channels not in (1, 3):
        raise ValueError(f"it has {actual_channels} channels, but channels={channels}")
    if actual_channels < 3:
        return pixels[..., :1].repeat(channels, axis=2)
    color = np.ascontiguousarray(pixels[..., :3])
    return color if channels == 3 else cv2.cvtColor(color, cv2.COLOR_RGB2GRAY)[..., None]
