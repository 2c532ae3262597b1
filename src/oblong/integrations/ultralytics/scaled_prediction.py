"""Prediction on 16-bit images with the `value_range` of training. Ultralytics would keep only their high byte."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL import Image
from ultralytics.data.loaders import LoadImagesAndVideos, LoadPilAndNumpy, autocast_list

from oblong.array_types import Array
from oblong.integrations.ultralytics.channels import detect_red_blue_swap
from oblong.io import limits
from oblong.io.files import read_bytes
from oblong.io.image_decoding import decode_content, may_have_16_bits
from oblong.io.image_objects import convert_pil_image
from oblong.io.value_range import ValueRange, convert_depth

if TYPE_CHECKING:
    _Predictor = Any
else:
    _Predictor = object


@cache
def create_scaling_predictor(predictor_class: type, value_range: ValueRange) -> type:
    """Return a subclass of an Ultralytics `predictor_class` that applies `value_range` to 16-bit sources."""
    return type(predictor_class.__name__, (_ScalingMixin, predictor_class), {"value_range": value_range})


class _ScalingMixin(_Predictor):
    value_range: ClassVar[ValueRange]
    dataset: Any

    def setup_source(self, source: object, *args: Any, **kwargs: Any) -> None:
        """Scale arrays and PIL images before Ultralytics converts them, and read files again after it has."""
        items = [source] if isinstance(source, np.ndarray | Image.Image) else source
        if isinstance(items, list | tuple):
            source = [self._scale_object(item) for item in items]
        super().setup_source(source, *args, **kwargs)
        dataset = self.dataset
        if type(dataset) is LoadImagesAndVideos:
            self.dataset = _ScalingFileLoader(dataset, self.value_range)
        elif isinstance(dataset, LoadPilAndNumpy) and isinstance(source, list):
            dataset.im0 = [
                _scale_file(item, image, self.value_range) if isinstance(item, str | Path) else image
                for item, image in zip(source, dataset.im0, strict=True)
            ]

    def _scale_object(self, item: Any) -> object:
        if isinstance(item, str | Path) and Path(item).is_file():
            return item
        [image] = autocast_list([item])  # downloads a URL
        if isinstance(image, np.ndarray) and image.dtype == np.uint16:
            return convert_depth(image, np.uint8, self.value_range)
        if isinstance(image, Image.Image) and image.mode.startswith("I"):
            scaled = Image.fromarray(convert_depth(convert_pil_image(image).pixels, np.uint8, self.value_range)[..., 0])
            vars(scaled)["filename"] = getattr(image, "filename", "")  # names the result
            return scaled
        return image


class _ScalingFileLoader(LoadImagesAndVideos):
    def __init__(self, loader: LoadImagesAndVideos, value_range: ValueRange) -> None:
        """Take over the state of `loader`, which has resolved its files already."""
        vars(self).update(vars(loader))
        self.value_range = value_range

    def __next__(self) -> tuple[list[str], list[Array], list[str]]:
        paths, images, descriptions = super().__next__()
        images = [  # a video frame and a PDF page have no image file
            _scale_file(path, image, self.value_range) if self.mode == "image" and Path(path).is_file() else image
            for path, image in zip(paths, images, strict=True)
        ]
        return paths, images, descriptions


def _scale_file(path: str | Path, image: Array, value_range: ValueRange) -> Array:
    """Return `image`, which Ultralytics read from `path`, or the scaled pixels in its channel order for 16 bits."""
    file_bytes, channels = read_bytes(path, limits.MAX_IMAGE_BYTES), image.shape[2]
    if not may_have_16_bits(file_bytes):
        return image
    pixels = decode_content(file_bytes, path, channels, value_range=value_range)
    if channels == 3 or (channels > 3 and detect_red_blue_swap(Path(path), channels)):
        pixels[..., [0, 2]] = pixels[..., [2, 0]]
    return pixels
