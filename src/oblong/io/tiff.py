"""TIFF, the only supported format with arbitrary channel counts and sample types."""

import math
from typing import BinaryIO

import numpy as np
lazy import tifffile
lazy from PIL import TiffImagePlugin

from oblong.array_types import Array
from oblong.io import limits
from oblong.io.orientation import ImageHeader, apply_exif_orientation, make_header

_GRAY, _RGB = 1, 2  # Photometric interpretations.
_PREMULTIPLIED, _ALPHA = 1, 2  # ExtraSamples values.


def read_header(file: BinaryIO) -> ImageHeader:
    """Return the header of the TIFF image in `file`."""
    file.seek(0)
    with tifffile.TiffFile(file, name="image.tif") as tiff_file:
        return _read_layout(tiff_file)[0]


def decode_pixels(file: BinaryIO) -> Array:
    """Return the upright (H, W, samples) pixels of `file` as uint8 or uint16."""
    with tifffile.TiffFile(file, name="image.tif") as tiff_file:
        (_, _, bands, _, orientation), page_count, channel_axis = _read_layout(tiff_file)
        first_page = tiff_file.pages.first
        if not _has_direct_samples(first_page):
            file.seek(0)
            image = TiffImagePlugin.TiffImageFile(file)  # Pillow applies the orientation itself.
            return np.atleast_3d(np.array(image.convert("L" if bands == 1 else "RGB")))
        if page_count > 1:
            pixels = np.moveaxis(tiff_file.asarray(range(page_count), maxworkers=1), channel_axis, -1)
        else:
            planes = first_page.asarray(squeeze=False, maxworkers=1)[:, 0]
            pixels = np.moveaxis(planes, 0, -1).reshape(first_page.imagelength, first_page.imagewidth, -1)
        return apply_exif_orientation(_convert_to_unsigned(pixels, first_page.bitspersample), orientation)


def may_have_16_bits(file: BinaryIO) -> bool:
    """Return False if `decode_pixels` gives uint8 for `file`."""
    with tifffile.TiffFile(file, name="image.tif") as tiff_file:
        return _has_direct_samples(page := tiff_file.pages.first) and page.dtype != np.uint8


def _has_direct_samples(page: tifffile.TiffPage) -> bool:
    """Return whether the stored samples are the pixel values. Pillow converts other pages to 8 bits."""
    return page.photometric in (_GRAY, _RGB) and page.bitspersample >= 8 and page.extrasamples != (_PREMULTIPLIED,)


def _read_layout(tiff_file: tifffile.TiffFile) -> tuple[ImageHeader, int, int]:
    """Return the header, the number of pages in the image, and the channel axis of the stacked pages."""
    first_page = tiff_file.pages.first
    if first_page.is_dng or first_page.photometric > 8:
        raise ValueError("camera raw files are not supported; convert it to a JPEG or a plain TIFF")
    orientation = int(first_page.tags.valueof("Orientation", 1))
    orientation = orientation if 1 <= orientation <= 8 else 1
    shape, page_count, channel_axis = [1, first_page.imagelength, first_page.imagewidth], 1, 0
    if not _has_direct_samples(first_page):
        bands = samples = 1 if first_page.photometric <= _GRAY else 3
    elif first_page.samplesperpixel > 1:
        samples = first_page.samplesperpixel
        bands = samples - (samples in (2, 4) and first_page.extrasamples == (_ALPHA,))
    else:
        # Grayscale pages of equal size are channels. Pages of other sizes are previews or separate images.
        array_shape = tiff_file.shaped_metadata[0]["shape"] if tiff_file.shaped_metadata else []
        if len(array_shape) == 3 and array_shape[2] < min(array_shape[:2]):
            # By default, tifffile writes an (H, W, C) array as H pages of W x C.
            shape[0], channel_axis = array_shape[0], 2
        elif all(page.shape == first_page.shape for page in tiff_file.pages[: limits.MAX_CHANNELS + 1]):
            shape[0] = len(tiff_file.pages)
        page_count = shape[0]
        bands = samples = shape[channel_axis]
    if samples > limits.MAX_CHANNELS:
        raise ValueError(f"it has {samples} channels, but the limit is {limits.MAX_CHANNELS}")
    del shape[channel_axis]
    if math.prod(shape) * samples > 4 * limits.MAX_IMAGE_PIXELS:
        raise ValueError(f"it has more than {4 * limits.MAX_IMAGE_PIXELS:,} values in all channels, which is the limit")
    if any(
        start + size > tiff_file.filehandle.size
        for start, size in zip(first_page.dataoffsets, first_page.databytecounts, strict=False)
    ):
        raise ValueError("its pixel data is truncated")
    return make_header(shape[0], shape[1], bands, samples, orientation), page_count, channel_axis


def _convert_to_unsigned(pixels: Array, bit_depth: int) -> Array:
    if pixels.dtype.kind == "u" and bit_depth in (8, 16):
        return pixels
    max_value = 1 if pixels.dtype.kind == "f" else 2 ** min(bit_depth, 16) - 1
    if not 0 <= pixels.min() <= pixels.max() <= max_value:
        raise ValueError(
            f"its {pixels.dtype} values range from {pixels.min()} to {pixels.max()}, outside 0 to {max_value}; "
            "rescale it to 8 or 16 bits"
        )
    return np.rint(pixels.astype(np.float32) * (65535 / max_value)).astype(np.uint16)
