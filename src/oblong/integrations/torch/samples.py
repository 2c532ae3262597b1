"""The samples of a user's dataset, letterboxed onto the canvases that a `BatchSampler` selects."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from oblong.array_types import Array
from oblong.errors import OptionError
from oblong.geometry.letterbox import Fill, Interpolation, draw_letterboxed, resolve_fill, validate_image
from oblong.geometry.placement import Placement
from oblong.geometry.sizing import Size, Sizing
from oblong.integrations.seeding import seed_global_rngs
from oblong.integrations.torch.sampler import SampleIndex
from oblong.integrations.torch.target_transforms import transform_target
from oblong.integrations.torch.tensor_batch import TensorBatch

_IMAGE_KEYS = ("image", "img", "pixel_values")
_TRANSPOSED_WARNING = (
    "An image has its planned height and width swapped, which shrinks it. Unless a transform rotated it, pass sizes as "
    "(height, width); PIL's size is (width, height)."
)


class Sample(NamedTuple):
    image: torch.Tensor
    target: Any
    dataset_index: int
    placement: Placement


class Letterboxed(torch.utils.data.Dataset[Sample]):
    """Letterboxes the samples of a map-style dataset, after the dataset's own transforms.

    A sample is an image, an (image, target) pair, or a dictionary with an `image`. An image is a PIL image, an (H, W,
    C) array or a (C, H, W) tensor. In a target, `boxes` or `bboxes` (x1, y1, x2, y2 in pixels), `keypoints`, `area` and
    masks of the image's size are transformed with the image. Other fields are unchanged.

    The global generators of Python, NumPy and torch are seeded for each sample, so transforms that use them give the
    same result with any worker count and after a restart. `fill` and `interpolation` are as in `letterbox`.
    """

    def __init__(self, dataset: Any, fill: Fill = None, interpolation: Interpolation = "linear") -> None:
        self.dataset, self.fill, self.interpolation = dataset, fill, interpolation

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        if not isinstance(index, SampleIndex):
            raise OptionError("Letterboxed takes its canvases from oblong's BatchSampler. Pass that as batch_sampler=.")
        with seed_global_rngs(index.seed), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(index.seed)
            image, target = _split_sample(self.dataset[int(index)])
        pixels = np.atleast_3d(validate_image(_convert_to_array(image)))
        source_size = (pixels.shape[0], pixels.shape[1])
        if source_size[0] <= 4 < pixels.shape[2] and source_size != index.source_size:
            raise OptionError(f"Sample {index} has the shape {pixels.shape}. Give arrays as (H, W, C), or a tensor.")
        if source_size != index.source_size == source_size[::-1]:
            warnings.warn(_TRANSPOSED_WARNING, stacklevel=1)
        placement = Placement.letterbox(source_size, _get_resized_size(source_size, index), index.canvas)
        canvas = np.empty((*index.canvas, pixels.shape[2]), pixels.dtype)
        draw_letterboxed(
            pixels, placement, canvas, resolve_fill(self.fill, pixels.dtype, pixels.shape[2:]), self.interpolation
        )
        return Sample(
            torch.from_numpy(canvas).permute(2, 0, 1), transform_target(target, placement), int(index), placement
        )


def collate(samples: Sequence[Sample]) -> TensorBatch:
    """The `collate_fn` for a `Letterboxed` dataset."""
    if not all(isinstance(sample, Sample) for sample in samples):
        raise OptionError("collate takes the samples of Letterboxed(dataset). Wrap your dataset in it.")
    images, targets, indices, placements = zip(*samples, strict=True)
    stacked = torch.utils.data.default_collate(list(images)).contiguous()
    return TensorBatch(stacked, list(targets), torch.tensor(indices), np.array(placements, object))


def _split_sample(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        if len(keys := sample.keys() & _IMAGE_KEYS) != 1:
            raise OptionError(f"A sample's dictionary needs exactly one of {_IMAGE_KEYS}, and has {list(sample)}.")
        return sample[min(keys)], {name: value for name, value in sample.items() if name not in keys}
    if isinstance(sample, tuple | list):
        return sample[0], sample[1] if len(sample) == 2 else tuple(sample[1:])
    return sample, None


def _convert_to_array(image: Any) -> Array:
    if isinstance(image, torch.Tensor):
        return np.ascontiguousarray((image.movedim(0, -1) if image.ndim == 3 else image).numpy())
    if isinstance(image, Image.Image):  # all images of a batch need the same channel count
        return np.asarray(image if image.mode == "F" or image.mode.startswith("I") else image.convert("RGB"))
    return image


def _get_resized_size(source_size: Size, index: SampleIndex) -> Size:
    """Return the planned size, or fit the image again if a transform has cropped, rotated or resized it."""
    if source_size == index.source_size:
        return index.resized_size
    box = index.resized_size if index.fit == "pad" else index.canvas
    return Sizing(box, fit=index.fit).compute_sizes(*source_size)[0]
