"""Detection of images whose content is lost when they are converted to 8-bit color channels."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
lazy from PIL import PngImagePlugin

from oblong.array_types import Array
from oblong.datasets.dataset import Dataset
from oblong.datasets.problems import Problem
from oblong.errors import DatasetError
from oblong.io import image_headers, limits
from oblong.io.files import open_regular_file
from oblong.io.image_decoding import ImageContent, RawImage, decode_raw_image, may_have_16_bits, parse_header
from oblong.io.value_range import MAX_VALUE, ValueRange, convert_depth

ALPHA_ONLY, LOW_RANGE, WRONG_RANGE = "content only in alpha", "low 16-bit range", "wrong value range"
MIN_LEVEL_COUNT = 32

_LOG = logging.getLogger("oblong")
_SAMPLE_SIZE = 32
_MAX_SAMPLE_PIXELS = 2**26  # bounds the decoding time for very large images
_OUTLIER_FRACTION = 0.001


def validate_pixel_sample(dataset: Dataset, value_range: ValueRange | None, is_8_bit_output: bool = True) -> None:
    """Raise `DatasetError` for the first result of `find_pixel_problems`. A range that the caller chose only warns."""
    for problem in find_pixel_problems(dataset, value_range, is_8_bit_output):
        if problem.kind != WRONG_RANGE:
            raise DatasetError(str(problem))
        _LOG.warning("%s", problem)


def find_pixel_problems(
    dataset: Dataset, value_range: ValueRange | None, is_8_bit_output: bool = True
) -> Iterator[Problem]:
    """Yield a problem for each sampled image with content only in alpha, and one if 16-bit data keeps too few levels.

    The sample has a fixed seed, so that all ranks and commands agree. Only images that may have 16 bits or
    transparency are decoded, and unreadable ones are skipped.

    Args:
        dataset: The images to sample.
        value_range: The range that the caller applies. If it is given, too few levels are a `WRONG_RANGE` problem.
        is_8_bit_output: False if the caller keeps all 16 bits.
    """
    histogram, pixel_count, example_path = np.zeros(MAX_VALUE + 1, np.int64), 0, None
    for index in np.random.default_rng(0).choice(len(dataset), min(len(dataset), _SAMPLE_SIZE), False).tolist():
        if pixel_count >= _MAX_SAMPLE_PIXELS:
            break
        if (image := _decode_if_suspect(dataset, index)) is None:
            continue
        pixel_count += int(dataset.sizes[index].prod())
        if problem := _check_alpha(image, dataset, index):
            yield problem
        elif image.pixels.dtype == np.uint16:
            example_path = example_path or dataset.paths[index]
            color = image.pixels[..., : min(image.pixels.shape[2] - image.has_alpha, max(dataset.channels, 3))]
            for rows in np.array_split(color, max(color.size >> 22, 1)):  # `bincount` copies its input to 64 bits
                histogram += np.bincount(rows.ravel(), minlength=len(histogram))
    values = np.flatnonzero(histogram).astype(np.uint16)
    if value_range and not len(values):
        _LOG.warning("value_range=%s applies only to 16-bit images, and the sampled images have 8 bits.", value_range)
    if not is_8_bit_output or not len(values) or _has_enough_levels(values, value_range):
        return
    cause = (
        f"the sampled 16-bit images have values from {values[0]} to {values[-1]}, which keep only "
        f"{len(_list_levels(values, value_range))} of the 256 levels of 8 bits"
    )
    if value_range:
        cause = f"with value_range={value_range}, {cause}"
    low, high = _suggest_value_range(histogram, values)
    action = f"Pass the data's range, such as value_range=({low}, {high}) or --value-range {low},{high}."
    yield Problem(WRONG_RANGE if value_range else LOW_RANGE, str(dataset.source or example_path), None, cause, action)


def find_alpha_problem(dataset: Dataset, index: int) -> Problem | None:
    """Return a problem if image `index` has content only in its alpha channel."""
    image = _decode_if_suspect(dataset, index)
    return image and _check_alpha(image, dataset, index)


def _check_alpha(image: RawImage, dataset: Dataset, index: int) -> Problem | None:
    color, alpha = image.pixels[..., :-1], image.pixels[..., -1:]
    if not image.has_alpha or dataset.channels not in (1, 3) or _is_uniform(alpha) or not _is_uniform(color):
        return None
    cause = "has content only in its alpha channel, which is dropped, so it would load as a uniform color"
    action = "Composite it onto a background color, and save it again."
    return Problem(ALPHA_ONLY, str(dataset.paths[index]), None, cause, action)


def _is_uniform(pixels: Array) -> bool:
    return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all())


def _list_levels(values: Array, value_range: ValueRange | None) -> Array:
    return np.unique(convert_depth(values, np.uint8, value_range))


def _has_enough_levels(values: Array, value_range: ValueRange | None) -> bool:
    """Few distinct `values` are accepted if they stay distinct and far apart, as in a black-and-white image."""
    levels = _list_levels(values, value_range)
    return len(levels) >= MIN_LEVEL_COUNT or (len(levels) == len(values) and np.ptp(levels) >= MIN_LEVEL_COUNT)


def _suggest_value_range(histogram: Array, values: Array) -> ValueRange:
    """Return the range of `values`, or the range without outliers if dead or saturated pixels make it too wide."""
    low, high = int(values[0]), int(values[-1])
    if low < high and not _has_enough_levels(values, (low, high)):
        fractions = histogram.cumsum() / histogram.sum()
        inner_low, inner_high = fractions.searchsorted([_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]).tolist()
        return (inner_low, inner_high) if inner_low < inner_high else (low, high)
    return (low, high) if low < high else (0, MAX_VALUE)


def _decode_if_suspect(dataset: Dataset, index: int) -> RawImage | None:
    """Return image `index` if it may have 16 bits or transparency. Return None otherwise, or if it is unreadable."""
    # The loader reports an unreadable image when it gets to it. Each header parser has its own exception types.
    with suppress(Exception):
        if dataset.memory_images is not None or not _is_jpeg_file(dataset.paths[index]):
            return _decode_suspect_content(dataset.load_image_content(index), dataset.paths[index])
    return None


def _decode_suspect_content(content: ImageContent, name: object) -> RawImage | None:
    if isinstance(content, RawImage):
        return content if content.has_alpha or content.pixels.dtype == np.uint16 else None
    _, _, bands, samples, _ = parse_header(content)
    if samples > bands or may_have_16_bits(content):
        return decode_raw_image(content, name)
    if content.startswith(image_headers.PNG):
        image = PngImagePlugin.PngImageFile(io.BytesIO(content))
        if image.mode == "P" and image.has_transparency_data:
            return RawImage(np.asarray(image.convert("RGBA")), True)
    return None


def _is_jpeg_file(path: os.PathLike[str]) -> bool:
    descriptor, _ = open_regular_file(path, limits.MAX_IMAGE_BYTES)
    try:
        return os.read(descriptor, len(image_headers.JPEG)) == image_headers.JPEG
    finally:
        os.close(descriptor)
