"""EXIF orientation, applied to image sizes and to pixels."""

import struct

from oblong.array_types import Array
from oblong.io import limits

type ImageHeader = tuple[int, int, int, int, int]
"""The upright height and width, the number of bands (without alpha) and of samples (with it), and the orientation."""


def make_header(height: int, width: int, bands: int, samples: int, orientation: int) -> ImageHeader:
    """Return the header for a stored `height` and `width`. Raise `ValueError` if they exceed the limits."""
    if (
        not 0 < height * width <= limits.MAX_IMAGE_PIXELS
        or height > limits.MAX_IMAGE_SIDE
        or width > limits.MAX_IMAGE_SIDE
    ):
        raise ValueError(
            f"its size is {width} x {height}, but an image must have from 1 to {limits.MAX_IMAGE_PIXELS:,} pixels "
            f"and no side over {limits.MAX_IMAGE_SIDE:,}"
        )
    return (
        (width, height, bands, samples, orientation)
        if orientation > 4
        else (height, width, bands, samples, orientation)
    )


def parse_exif_orientation(exif: bytes) -> int:
    """Return the orientation tag, from 1 to 8. Corrupt EXIF data gives 1, as it does in image viewers."""
    exif = exif.removeprefix(b"Exif\0\0")
    byte_order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory_offset,) = struct.unpack_from(byte_order + "I", exif, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", exif, directory_offset)
        for offset in range(directory_offset + 2, directory_offset + 2 + 12 * entry_count, 12):
            tag, field_type = struct.unpack_from(byte_order + "HH", exif, offset)
            if tag == 0x0112:
                (value,) = struct.unpack_from(byte_order + ("I" if field_type in (4, 9) else "H"), exif, offset + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def apply_exif_orientation(pixels: Array, orientation: int) -> Array:
    """Return an upright view of (H, W, ...) `pixels` that are stored with the EXIF `orientation`."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
