"""Letterboxing and encoding one image file, with its bit depth and channels if the format supports them."""

import io
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
lazy import tifffile
lazy from PIL import Image

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.datasets.pixel_checks import ALPHA_ONLY, find_pixel_problems
from oblong.errors import DatasetError, OptionError
from oblong.geometry.letterbox import Interpolation, letterbox_array
from oblong.geometry.placement import Placement
from oblong.geometry.sizing import Sizing
from oblong.io.image_decoding import ImageContent, decode_content, decode_raw_image
from oblong.io.semantic_masks import IGNORE_INDEX, read_semantic_mask
from oblong.io.value_range import ValueRange, convert_depth

IMAGE_FORMATS = ("jpg", "png", "webp", "bmp", "tif", "avif")
_TIFF_SUFFIXES, _ALPHA_SUFFIXES = (".tif", ".tiff"), (".webp", ".avif", ".jp2")


@dataclass(frozen=True, slots=True)
class LetterboxConfig:
    """The arguments of `letterbox` for an export. `fill` is a gray level from 0 to 255.

    With `value_range`, 16-bit images are scaled as in `read_image` and written with 8 bits.
    """

    sizing: Sizing
    interpolation: Interpolation
    fill: int
    value_range: ValueRange | None = None


def validate_export_pixels(dataset: Dataset, suffix: str | None, value_range: ValueRange | None) -> None:
    """Raise `DatasetError` if the format of `suffix` would lose the content of the images. None keeps each format."""
    keeps_all = suffix in (None, *_TIFF_SUFFIXES, ".png")
    if keeps_all and not value_range:
        return
    for problem in find_pixel_problems(dataset, value_range):
        if problem.kind != ALPHA_ONLY or not (keeps_all or suffix in _ALPHA_SUFFIXES):
            raise DatasetError(str(problem))


def encode_letterboxed_image(
    content: ImageContent, source: Path, suffix: str, config: LetterboxConfig
) -> tuple[bytes, Placement]:
    """Return `content`, the image named `source`, letterboxed in the format of `suffix`, and its placement."""
    pixels, has_alpha = decode_raw_image(content, source)
    bands, suffix = pixels.shape[2] - has_alpha, suffix.lower()
    if bands not in (1, 3) and suffix not in _TIFF_SUFFIXES:
        raise OptionError(f"{source} has {bands} channels, which only TIFF supports. Use --format tif.")
    if config.value_range:
        color = convert_depth(pixels[..., :bands], np.uint8, config.value_range)
        pixels = np.dstack([color, convert_depth(pixels[..., bands:], np.uint8)]) if has_alpha else color
    if suffix not in (*_TIFF_SUFFIXES, ".png") and (
        pixels.dtype != np.uint8 or (has_alpha and suffix not in _ALPHA_SUFFIXES)
    ):
        pixels, has_alpha = decode_content(content, source, bands, value_range=config.value_range), False
    max_value = np.iinfo(pixels.dtype).max
    padding_color = [config.fill * (max_value // 255)] * bands + [max_value] * has_alpha
    canvas, placement = letterbox_array(pixels, config.sizing, padding_color, True, config.interpolation)
    try:
        return _encode_pixels(canvas, suffix, has_alpha), placement
    except (KeyError, ValueError, OSError) as error:
        raise OptionError(f"{source} cannot be written as {suffix} ({error}). Use --format png.") from error


def encode_semantic_mask(source: Path, placement: Placement) -> bytes:
    return _encode_pixels(placement.masks(read_semantic_mask(source), fill=IGNORE_INDEX)[..., None], ".png")


def _encode_pixels(pixels: Array, suffix: str, has_alpha: bool = False) -> bytes:
    file, channels = io.BytesIO(), pixels.shape[2]
    squeezed = pixels[..., 0] if channels == 1 else pixels
    if suffix == ".png":  # Pillow does not support 16-bit color
        return cv2.imencode(suffix, squeezed if channels == 1 else pixels[..., [2, 1, 0, 3][:channels]])[1].tobytes()
    if suffix in _TIFF_SUFFIXES:
        bands = channels - has_alpha
        extra_samples = ["unassalpha"] if has_alpha else None
        photometric = "rgb" if bands == 3 else "minisblack"
        tifffile.imwrite(
            file,
            squeezed,
            photometric=photometric,
            planarconfig="contig" if channels > 1 else None,
            extrasamples=extra_samples,
            compression="zlib",
        )
    else:
        Image.fromarray(squeezed).save(file, Image.registered_extensions()[suffix], quality=95)
    return file.getvalue()
