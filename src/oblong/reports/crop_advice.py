"""Whether a dataset's objects are too small at a size, and the `size` and `crop` at which they are not."""

from dataclasses import dataclass

import numpy as np

from oblong.datasets import Dataset
from oblong.geometry.sizing import MAX_SIDE, Size, Sizing, round_up
from oblong.reports.formatting import format_size

_MIN_SIDE = 8  # pixels; one cell of a YOLO model's finest feature map
_TARGET_SIDE, _TARGET_QUANTILE = 16, 0.1  # the advised size gives all but this fraction of the objects this side
_MIN_SMALL_FRACTION = 0.2
_MIN_GAIN = 1.5  # below this factor on the size, crops add too little detail
_MAX_CROP, _STRIDE = 640, 32


@dataclass(frozen=True)
class CropAdvice:
    """The field names are keys of the JSON of `oblong check` and `oblong plan`, so never rename one."""

    small_objects: int
    objects: int
    size: int
    crop: int

    def format_text(self, current_size: int | Size, is_command: bool) -> str:
        """Return the advice with the syntax of the command line or of Python."""
        options = f"--size {self.size} --crop {self.crop}" if is_command else f"size={self.size}, crop={self.crop}"
        return (
            f"{self.small_objects:,} of {self.objects:,} objects ({self.small_objects / self.objects:.0%}) are under "
            f"{_MIN_SIDE} pixels at size {format_size(current_size)}. To keep their detail, train with {options}"
        )


def compute_crop_advice(dataset: Dataset, size: int | Size) -> CropAdvice | None:
    """Return advice if many objects are too small at `size`, and their images have more detail than `size` keeps."""
    is_target = ~dataset.labels.values.crowd
    boxes, images = dataset.labels.values.boxes[is_target], dataset.labels.row_indices[is_target]
    if not len(boxes):
        return None
    source_sides, resized_sides = dataset.sizes.max(1), Sizing(size).compute_resized_sizes(dataset.sizes).max(1)
    relative_sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1).clip(1)) / source_sides[images]
    is_small = relative_sides * resized_sides[images] < _MIN_SIDE
    if is_small.mean() < _MIN_SMALL_FRACTION:
        return None
    required_side = _TARGET_SIDE / np.quantile(relative_sides, _TARGET_QUANTILE)
    long_side = min(required_side, np.median(source_sides[images[is_small]]), MAX_SIDE)
    if long_side < _MIN_GAIN * resized_sides.max():
        return None
    crop = min(round_up(int(resized_sides.max()), _STRIDE), _MAX_CROP)
    return CropAdvice(int(is_small.sum()), len(boxes), round_up(float(long_side), _STRIDE), crop)
