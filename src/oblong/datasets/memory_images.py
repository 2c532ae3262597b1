"""The images of a dataset that is not stored as image files."""

import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.problems import IMAGE_EXCLUDED, Problem
from oblong.errors import FileError
from oblong.geometry.ragged import Indices
from oblong.io.image_decoding import ImageContent, RawImage
from oblong.io.image_objects import ImageObject, convert_image_object, read_content_header

type ImageGetter = Callable[[int], ImageObject]

_SIGNATURE_BYTES = 4096


@dataclass(frozen=True, slots=True, eq=False)
class MemoryImages:
    """N images that are requested on demand.

    Attributes:
        get_image: Returns the image at an index of the caller's list, function or table.
        rows: (N,) that index for each image.
        signatures: (N,) checksum of a part of each image, with which a resumed run detects other or reordered images.
            It is 0 for an image that was not scanned.
    """

    get_image: ImageGetter
    rows: Indices
    signatures: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, indices: Indices) -> MemoryImages:
        return replace(self, rows=self.rows[indices], signatures=self.signatures[indices])

    def load_content(self, index: int) -> ImageContent:
        """Return the encoded bytes or the pixels of image `index`."""
        content = _load_row(self.get_image, int(self.rows[index]))
        return content if isinstance(content, RawImage) else bytes(content)

    def compute_content_digest(self) -> bytes:
        """Return the SHA-256 of all images. This requests each image once, and decodes no encoded bytes."""
        hasher = hashlib.sha256()
        for row in self.rows.tolist():
            content = _load_row(self.get_image, row)
            buffer = np.ascontiguousarray(content.pixels).data if isinstance(content, RawImage) else content
            hasher.update(f"{buffer.shape}{buffer.format}".encode())
            hasher.update(buffer)
        return hasher.digest()


def format_placeholder_path(row: int) -> str:
    """Return the name of the caller's image `row` in `Dataset.paths` and in messages."""
    return f"<memory>/{row}"


def scan_images(
    get_image: ImageGetter, image_count: int, sizes: NDArray[np.int64] | None
) -> tuple[MemoryImages, NDArray[np.int64], list[Problem]]:
    """Return the images, their (N, 5) `ImageHeader` rows, and a problem for each unreadable one, whose row is zero.

    With (N, 2) `sizes`, only the first image is requested. It supplies the channel count and must be readable.
    """
    headers, signatures, problems = np.zeros((image_count, 5), np.int64), np.zeros(image_count, np.int64), []
    if sizes is not None and image_count:
        headers[:] = read_content_header(_load_row(get_image, 0), format_placeholder_path(0))
        headers[:, :2] = sizes
    for row in range(image_count if sizes is None else 0):
        try:
            content = _load_row(get_image, row)
            headers[row] = read_content_header(content, format_placeholder_path(row))
            signatures[row] = _compute_signature(content)
        except FileError as error:
            problems.append(Problem.from_error(error, "unreadable image", IMAGE_EXCLUDED))
    return MemoryImages(get_image, np.arange(image_count), signatures), headers, problems


def _load_row(get_image: ImageGetter, row: int) -> memoryview | RawImage:
    try:
        image = get_image(row)
    except Exception as error:
        error.add_note(f"The dataset's image function was called with index {row}.")
        raise
    return convert_image_object(image, format_placeholder_path(row))


def _compute_signature(content: memoryview | RawImage) -> int:
    """Return the CRC-32 of the middle row of pixels, or of the end of encoded bytes, which the header scan has read."""
    if isinstance(content, RawImage):
        return zlib.crc32(content.pixels[len(content.pixels) // 2].tobytes())
    return zlib.crc32(content[-_SIGNATURE_BYTES:], len(content))
