"""Image size, channel count and orientation, read from the file header.

The scanner and the decoder share this module, so they agree on the orientation. JPEG and PNG, which nearly all
datasets use, are parsed directly because that is several times faster than Pillow.
"""

import importlib
import struct
import zlib
from typing import BinaryIO

lazy from PIL.ImageFile import ImageFile

from oblong.io.orientation import ImageHeader, make_header, parse_exif_orientation
lazy from oblong.io import tiff

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".jp2"),
    *(".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif", ".dng"),
)
JPEG, PNG, TIFF = b"\xff\xd8", b"\x89PNG\r\n\x1a\n", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_END = b"\xff\xd9"
PNG_TAIL_BYTES = 4096

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_STANDALONE_MARKERS = frozenset([0x00, 0x01, *range(0xD0, 0xD9)])
_HEIF_BRANDS = (b"ftyphe", b"ftypmif1", b"ftypmsf1")
_PILLOW_FORMATS = {
    "WebP": (8, (b"WEBP",)),
    "Bmp": (0, (b"BM",)),
    "Gif": (0, (b"GIF8",)),
    "Avif": (4, (b"ftypavi", b"ftypmif1", b"ftypmsf1")),
    "Jpeg2K": (0, (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")),
    "Ppm": (0, (b"P2", b"P3", b"P5", b"P6")),
}


def parse_jpeg_header(data: bytes) -> tuple[ImageHeader, int]:
    """Return the header and the offset of the scan data. Raise `IndexError` if `data` ends before that offset."""
    offset, frame_offset, orientation = 2, 0, 0
    while True:
        marker = data[offset + 1]
        if data[offset] != 0xFF or marker == 0xFF or marker in _JPEG_STANDALONE_MARKERS:
            # Decoders skip stray bytes between segments.
            offset = data.find(b"\xff", offset + 1) % (len(data) + 1)
            continue
        if marker == 0xDA:
            break
        end = offset + 2 + (data[offset + 2] << 8 | data[offset + 3])
        if marker in _JPEG_FRAME_MARKERS:
            frame_offset = offset
        elif marker == 0xE1 and not orientation and data.startswith(b"Exif\0", offset + 4):
            orientation = parse_exif_orientation(data[offset + 10 : end])
        offset = end
    if not frame_offset or data[frame_offset + 4] != 8:
        raise ValueError("it is not an 8-bit JPEG")
    height, width, component_count = struct.unpack_from(">HHB", data, frame_offset + 5)
    bands = 1 if component_count == 1 else 3
    return make_header(height, width, bands, bands, orientation or 1), offset


def parse_png_header(data: bytes, tail: bytes) -> ImageHeader:
    """Return the header. `tail` is the last `PNG_TAIL_BYTES` of the file.

    Raises:
        struct.error: `data` ends before the first IDAT chunk.
    """
    chunk_type, width, height, color_type = struct.unpack_from(">4sIIxB", data, 12)
    if chunk_type != b"IHDR":
        raise ValueError("it is not a standard PNG")
    offset, exif = 8, b""
    while chunk_type != b"IDAT":
        size, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"eXIf":
            exif = data[offset + 8 : offset + 8 + size]
        offset += size + 12
    # Some editors write EXIF after the pixel data. The CRC distinguishes the chunk from a chance match.
    if not exif and (offset := tail.rfind(b"eXIf")) >= 4:
        end = offset + 4 + int.from_bytes(tail[offset - 4 : offset])
        exif = tail[offset + 4 : end] if zlib.crc32(tail[offset:end]).to_bytes(4) == tail[end : end + 4] else b""
    bands = 3 if color_type & 2 else 1
    return make_header(height, width, bands, bands + (color_type >= 4), parse_exif_orientation(exif))


def read_other_header(file: BinaryIO) -> ImageHeader:
    """Return the header of an image in any supported format except JPEG and PNG."""
    if file.read(4) in TIFF:
        return tiff.read_header(file)
    image = open_with_pillow(file)
    bands = 1 if image.mode in ("1", "L", "LA", "I", "I;16") else 3
    samples = bands + image.mode.endswith("A")
    return make_header(image.height, image.width, bands, samples, parse_exif_orientation(image.info.get("exif", b"")))


def open_with_pillow(file: BinaryIO) -> ImageFile:
    """Open `file` with the Pillow plugin that matches its signature.

    `Image.open` is avoided: its pixel limit is global, and Ultralytics patches it to install a package on failure.
    """
    file.seek(0)
    prefix = file.read(64)
    file.seek(0)
    # AVIF and HEIC share the generic brands, and differ in the compatible brands that follow.
    if prefix.startswith(_HEIF_BRANDS, 4) and b"avi" not in prefix[: int.from_bytes(prefix[:4])]:
        try:
            return importlib.import_module("pillow_heif").HeifImageFile(file)
        except ModuleNotFoundError:
            raise ValueError('HEIC needs an extra; in the source directory, run `pip install ".[heic]"`') from None
    for name, (offset, signatures) in _PILLOW_FORMATS.items():
        if prefix.startswith(signatures, offset):
            return getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")(file)
    raise ValueError(f"no supported format has the signature {prefix[:16]!r}" if prefix else "the file is empty")
