"""Adapts Albumentations transforms to the `transform` argument of oblong's loader."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import cv2
import numpy as np

from oblong.array_types import Array
from oblong.augmentation.coordinate_map import CoordinateMap, create_coordinate_image
from oblong.errors import MissingExtraError
from oblong.geometry.labels import Labels
from oblong.integrations.seeding import seed_global_rngs

try:
    import albumentations
except ModuleNotFoundError as error:
    raise MissingExtraError(f"Albumentations cannot be imported ({error}). Run: pip install albumentations") from error

type AlbumentationsTransform = albumentations.BasicTransform | albumentations.BaseCompose

_GLOBAL_RNG_LOCK = threading.Lock()


class Albumentations:
    """Use as `Loader(data, transform=Albumentations([A.Blur(), ...]))`.

    Spatial transforms move all labels, and must keep the canvas size. With polygons, keypoints or semantic masks,
    their borders are padded with a constant, because a reflected border would show objects that have no labels.

    Args:
        transforms: Albumentations transforms, or their `A.to_dict` forms.
        flip_index: The dataset's `flip_index`, which swaps left and right keypoints after a transform that mirrors.
    """

    def __init__(
        self, transforms: Sequence[AlbumentationsTransform | dict[str, object]], flip_index: Sequence[int] | None = None
    ) -> None:
        loaded = [albumentations.from_dict(t) if isinstance(t, dict) else t for t in transforms]
        self._transforms, self._flip_index = cast("list[AlbumentationsTransform]", loaded), flip_index or None
        self._is_spatial = bool(_list_spatial_transforms(self._transforms))
        self._thread_state = threading.local()

    def __call__(self, image: Array, labels: Labels, rng: np.random.Generator) -> tuple[Array, Labels]:
        return self.apply_with_mask(image, labels, rng, None)

    def apply_with_mask(
        self, image: Array, labels: Labels, rng: np.random.Generator, semantic_mask: Array | None
    ) -> tuple[Array, Labels]:
        """Return the transformed (H, W, C) `image` and `labels`, and update the (H, W) `semantic_mask` in place."""
        if not self._is_spatial:
            return self._run_compose(rng, {"image": image})["image"], labels
        sides = np.tile(image.shape[1::-1], 2)
        inputs = {"image": image, "bboxes": (labels.boxes / sides).clip(0, 1), "rows": np.arange(len(labels))}
        if labels.polygons is None and labels.keypoints is None and semantic_mask is None:
            result = self._run_compose(rng, inputs)
            boxes = (np.reshape(result["bboxes"], (-1, 4)) * sides).astype(np.float32)
            return result["image"], replace(labels[np.asarray(result["rows"]).astype(np.int64)], boxes=boxes)
        # Albumentations' own keypoints are approximate under distortions, and wrong for Perspective on a rectangle.
        coordinates = create_coordinate_image(image.shape[:2])
        result = self._run_compose(rng, inputs | {"mask": coordinates})
        if result["mask"] is coordinates or result["mask"].shape != coordinates.shape:  # the loader rejects a new size
            return result["image"], labels
        coordinate_map = CoordinateMap(result["mask"])
        if semantic_mask is not None:
            semantic_mask[...] = coordinate_map.warp_mask(semantic_mask)
        return result["image"], coordinate_map.transform_labels(labels, self._flip_index)

    def _run_compose(self, rng: np.random.Generator, inputs: dict[str, Array]) -> dict[str, Array]:
        # A transform stores its random parameters, so each thread has its own copy.
        pipelines, pipeline_name = vars(self._thread_state), "padded" if "mask" in inputs else "unchanged"
        if pipeline_name not in pipelines:
            pipelines[pipeline_name] = self._create_compose("mask" in inputs)
        compose, seed = pipelines[pipeline_name], int(rng.integers(2**32))
        if hasattr(compose, "set_random_seed"):
            compose.set_random_seed(seed)
            return compose(**inputs)
        with _GLOBAL_RNG_LOCK, seed_global_rngs(seed):  # release 1.4.18 uses the global generators
            return compose(**inputs)

    def _create_compose(self, has_constant_borders: bool) -> albumentations.Compose:
        transforms = copy.deepcopy(self._transforms)
        for transform in _list_spatial_transforms(transforms) if has_constant_borders else ():
            for name in ("border_mode", "pad_mode", "mode"):
                if isinstance(getattr(transform, name, None), int):
                    setattr(transform, name, cv2.BORDER_CONSTANT)
        bbox_params = albumentations.BboxParams("albumentations", label_fields=["rows"]) if self._is_spatial else None
        return albumentations.Compose(transforms, bbox_params=bbox_params)


def _list_spatial_transforms(transforms: Sequence[AlbumentationsTransform]) -> list[albumentations.DualTransform]:
    """Return the spatial transforms among `transforms`, at any depth."""
    nested = [*_list_spatial_transforms(t.transforms) for t in transforms if isinstance(t, albumentations.BaseCompose)]
    return [transform for transform in transforms if isinstance(transform, albumentations.DualTransform)] + nested
