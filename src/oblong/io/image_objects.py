"""Images that are Python objects: encoded bytes, arrays and PIL images."""

import os
import struct
from contextlib import suppress

import numpy as np
lazy from PIL import Image

from oblong.array_types import Array
from oblong.io import image_headers, limits
from oblong.io.files import read_bytes
from oblong.io.image_decoding import RawImage, decode_image, make_decode_error, parse_header
from oblong.io.orientation import ImageHeader, apply_exif_orientation, make_header, parse_exif_orientation
from oblong.io.value_range import MAX_VALUE

type ImageObject = str | os.PathLike[str] | bytes | bytearray | memoryview | Array | Image.Image

_HEADER_PREFIX_BYTES = 4096
_PIL_DIRECT_MODES = ("L", "LA", "RGB", "RGBA", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")


def convert_image_object(image: object, name: object) -> memoryview | RawImage:
    """Return the encoded bytes or the pixels of an `ImageObject`, without a copy where possible.

    Raises:
        FileError: `image` has an unsupported type, shape or dtype. `name` identifies it in the message.
    """
    if isinstance(image, str | os.PathLike):
        return memoryview(read_bytes(image, limits.MAX_IMAGE_BYTES))
    try:
        if isinstance(image, bytes | bytearray | memoryview):
            return memoryview(image).cast("B")
        if hasattr(image, "__array__"):
            return RawImage(_validate_pixels(np.asarray(image)), False)
        if isinstance(image, Image.Image):
            return convert_pil_image(image)
        raise ValueError(f"it is {type(image).__name__}; pass a path, encoded bytes, an array or a PIL image")
    except Exception as error:  # Pillow decodes on first access, and each of its plugins has its own exception types.
        raise make_decode_error(name, error) from error


def read_content_header(content: memoryview | RawImage, name: object) -> ImageHeader:
    """Return the header of `content`. A JPEG or PNG without its end marker is decoded, to detect truncation."""
    try:
        if isinstance(content, RawImage):
            height, width, samples = content.pixels.shape
            return make_header(height, width, samples - content.has_alpha, samples, 1)
        prefix, tail = bytes(content[:_HEADER_PREFIX_BYTES]), bytes(content[-image_headers.PNG_TAIL_BYTES :])
        if prefix.startswith((image_headers.JPEG, image_headers.PNG)):
            is_png = prefix.startswith(image_headers.PNG)
            if not (b"IEND" in tail if is_png else tail.endswith(image_headers.JPEG_END)):
                decode_image(bytes(content))
            with suppress(IndexError, struct.error):  # the header is longer than `prefix`
                return image_headers.parse_png_header(prefix, tail) if is_png else parse_header(prefix)
        return parse_header(bytes(content))
    except Exception as error:
        raise make_decode_error(name, error) from error


def convert_pil_image(image: Image.Image) -> RawImage:
    """Return the upright pixels of `image`, or raise `ValueError` if they do not fit uint8 or uint16."""
    if image.mode not in _PIL_DIRECT_MODES:
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    pixels = np.asarray(image)
    if image.mode == "I" and 0 <= pixels.min() <= pixels.max() <= MAX_VALUE:  # Pillow's mode for a 16-bit PGM
        pixels = pixels.astype(np.uint16)
    orientation = parse_exif_orientation(image.info.get("exif", b""))
    return RawImage(apply_exif_orientation(_validate_pixels(pixels), orientation), image.mode.endswith("A"))


def _validate_pixels(pixels: Array) -> Array:
    """Return `pixels` as (H, W, C) in native byte order, or raise `ValueError`."""
    if pixels.dtype.name not in ("uint8", "uint16"):
        raise ValueError(f"its dtype is {pixels.dtype}; convert it to uint8 or uint16")
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        raise ValueError(f"its shape is {pixels.shape}, with channels first; pass (H, W, C), using transpose(1, 2, 0)")
    if pixels.ndim not in (2, 3) or not 0 < np.atleast_3d(pixels).shape[2] <= limits.MAX_CHANNELS:
        raise ValueError(f"its shape is {pixels.shape}; pass (H, W) or (H, W, C) with C up to {limits.MAX_CHANNELS}")
    return np.atleast_3d(pixels).astype(pixels.dtype.name, copy=False)
