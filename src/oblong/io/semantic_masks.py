"""Semantic masks, which hold one class id for each pixel."""

import io
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from PIL import Image, PngImagePlugin, TiffImagePlugin

from oblong.array_types import Array
from oblong.errors import FileError
from oblong.io import image_headers, limits
from oblong.io.files import decode_text, read_bytes
from oblong.io.image_decoding import decode_image, make_decode_error
from oblong.io.orientation import apply_exif_orientation

IGNORE_INDEX = 255  # The mask value of pixels that the loss ignores.


def read_semantic_mask(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """Return the class ids in the mask file `path` as an upright (H, W) array. 255 marks pixels to ignore.

    A palette image gives its indices, and a grayscale image its values. The colors of an RGB image are looked up in
    CVAT's `labelmap.txt` in the parent of its directory, or else in the Pascal VOC palette.
    """
    file_bytes = read_bytes(path, limits.MAX_IMAGE_BYTES)
    try:
        class_ids = _decode_stored_values(file_bytes)
        if class_ids.shape[2] >= 3:
            class_ids = _convert_colors_to_ids(class_ids[..., :3], Path(path).absolute().parent.parent / "labelmap.txt")
        if class_ids.max() > 255:
            raise ValueError(f"it holds the class id {class_ids.max()}, but the limit is 255")
    except FileError:
        raise
    except Exception as error:
        raise make_decode_error(path, error) from error
    return np.ascontiguousarray(class_ids[..., 0], np.uint8)


def _decode_stored_values(file_bytes: bytes) -> Array:
    """Return the stored values, without palette lookup or scaling to 8 bits."""
    file = io.BytesIO(file_bytes)
    if file_bytes.startswith(image_headers.JPEG):
        raise ValueError("JPEG compression changes class ids; save the mask as PNG")
    if file_bytes.startswith(image_headers.PNG):
        *_, orientation = image_headers.parse_png_header(file_bytes, file_bytes[-image_headers.PNG_TAIL_BYTES :])
        image: Image.Image = PngImagePlugin.PngImageFile(file)
        if image.mode == "L" and file_bytes[24] < 8:  # Pillow scales 2-bit and 4-bit values to 0 to 255.
            image = Image.fromarray(np.array(image) // (255 // (2 ** file_bytes[24] - 1)))
    elif file_bytes.startswith(image_headers.TIFF):
        image_headers.read_other_header(file)
        image, orientation = TiffImagePlugin.TiffImageFile(io.BytesIO(file_bytes)), 1
    else:
        *_, orientation = image_headers.read_other_header(file)
        image = image_headers.open_with_pillow(file)
        if image.mode not in ("P", "L", "1"):
            return decode_image(file_bytes)
    class_ids = np.array(image)
    class_ids = (class_ids != 0).astype(np.uint8) if class_ids.dtype == bool else class_ids
    if class_ids.dtype.kind == "f" or class_ids.min() < 0:
        raise ValueError("it holds negative or fractional values, which are not class ids")
    return apply_exif_orientation(np.atleast_3d(class_ids), orientation)


def _convert_colors_to_ids(pixels: Array, labelmap_path: Path) -> Array:
    palette = _make_voc_palette()
    if labelmap_path.is_file():
        entries = parse_labelmap(decode_text(read_bytes(labelmap_path, limits.MAX_CONFIG_BYTES), labelmap_path))
        colors = {palette[255]: 255} | {color: class_id for class_id, (_, color) in enumerate(entries) if color}
    elif (pixels == pixels[..., :1]).all():
        return pixels[..., :1]  # Class ids saved in three channels.
    else:
        colors = {color: class_id for class_id, color in enumerate(palette)}
    packed = pixels.astype(np.int64) @ [1 << 32, 1 << 16, 1]
    unique_codes = np.unique(packed)
    unique_colors = [(code >> 32, code >> 16 & 0xFFFF, code & 0xFFFF) for code in unique_codes.tolist()]
    if unknown_colors := [color for color in unique_colors if color not in colors]:
        raise ValueError(
            f"the color {unknown_colors[0]} matches no class; save the mask with a palette or as grayscale"
        )
    return np.array([colors[color] for color in unique_colors])[unique_codes.searchsorted(packed)][..., None]


def parse_labelmap(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """Return the name and color in each line of the form `name:red,green,blue:parts:actions`."""
    rows = [f"{line.strip()}:".split(":") for line in text.splitlines() if line.strip() and line[0] != "#"]
    return [
        (row[0], tuple(int(channel) for channel in row[1].split(",") if channel.strip().isdecimal())) for row in rows
    ]


def _make_voc_palette() -> list[tuple[int, ...]]:
    """Return the 256 VOC colors. The bits of a class id go to red, green and blue in turn, highest bit first."""
    return [
        tuple(sum((class_id >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3))
        for class_id in range(256)
    ]
