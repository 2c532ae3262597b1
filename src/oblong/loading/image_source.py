"""Decoding of images and semantic masks at training scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.errors import DatasetError
from oblong.geometry.letterbox import resize_image
from oblong.geometry.ragged import Indices
from oblong.geometry.sizing import Sizes
from oblong.io import limits
from oblong.io.files import read_bytes
from oblong.io.image_decoding import ImageContent, decode_content
from oblong.io.semantic_masks import IGNORE_INDEX, read_semantic_mask
from oblong.io.value_range import ValueRange
lazy from oblong.datasets.memory_images import MemoryImages


@dataclass(frozen=True, slots=True, eq=False)
class ImageSource:
    """Decodes N samples.

    Attributes:
        paths: Each sample's file. A sample without a semantic mask has None.
        file_sizes: (N, 2) height and width of each file.
        cached_sizes: (N, 2) height and width to which each sample is resized.
        is_reduced: Whether a JPEG may be decoded at the smallest DCT scale that is at least its cached size.
        is_semantic: Whether the files are masks of class ids.
        value_range: As in `read_image`.
        memory_images: The images if they are not files. `paths` then only names them.
    """

    paths: Sequence[Path | None]
    file_sizes: Sizes
    cached_sizes: Sizes
    channels: int
    dtype: np.dtype[np.generic]
    is_reduced: bool = False
    is_semantic: bool = False
    value_range: ValueRange | None = None
    memory_images: MemoryImages | None = None

    @property
    def byte_counts(self) -> Indices:
        """(N,) size of each decoded sample."""
        return self.cached_sizes.prod(1) * self.channels * self.dtype.itemsize

    def read_sample(self, index: int) -> Array:
        """Return sample `index` as a C-contiguous (H, W, C) array of its cached size."""
        path, (height, width) = self.paths[index], self.file_sizes[index].tolist()
        cached_height, cached_width = cached_size = tuple(self.cached_sizes[index].tolist())
        if path is None:
            return np.full((*cached_size, 1), IGNORE_INDEX, np.uint8)
        factors = (8, 4, 2) if self.is_reduced else ()
        reduce = next((n for n in factors if height >= n * cached_height and width >= n * cached_width), 1)
        if self.is_semantic:
            image = read_semantic_mask(path)[..., None]
        else:
            image = decode_content(
                self._load_content(index, path), path, self.channels, self.dtype, reduce, self.value_range
            )
        if image.shape[:2] == (height, width):
            if image.shape[:2] == cached_size:
                return image
            return resize_image(image, cached_size, "nearest" if self.is_semantic else "linear")
        if image.shape[:2] != (-(-height // reduce), -(-width // reduce)):
            raise DatasetError(
                f"{path}: the image has width {image.shape[1]} and height {image.shape[0]}, but the dataset lists "
                f"width {width} and height {height}. If the image has changed, open the dataset again."
            )
        # The last row and column of a reduced image are partial pixels. Exact factors keep it aligned with its labels.
        resized = cv2.resize(image, None, None, cached_width * reduce / width, cached_height * reduce / height)
        return np.ascontiguousarray(np.atleast_3d(resized)[:cached_height, :cached_width])

    def _load_content(self, index: int, path: Path) -> ImageContent:
        if self.memory_images is not None:
            return self.memory_images.load_content(index)
        return read_bytes(path, limits.MAX_IMAGE_BYTES)


def create_sources(
    dataset: Dataset, cached_sizes: Sizes, dtype: np.dtype[np.generic], is_reduced: bool, value_range: ValueRange | None
) -> list[ImageSource]:
    """Return the source of the images of `dataset`, then that of any semantic masks."""
    sizes, memory_images = (dataset.sizes, cached_sizes), dataset.memory_images
    sources = [
        ImageSource(dataset.paths, *sizes, dataset.channels, dtype, is_reduced, False, value_range, memory_images)
    ]
    if (paths := dataset.semantic_paths) is not None:
        sources.append(ImageSource(paths, *sizes, 1, np.dtype(np.uint8), is_semantic=True))
    return sources
