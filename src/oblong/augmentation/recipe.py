"""The options of the object-centered mosaic, and the annealing schedule of the augmentation."""

from dataclasses import dataclass, replace

import numpy as np

from oblong.augmentation.config import Augment
from oblong.validation import validate_float, validate_int


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """A mosaic in which each tile shows one object, unclipped if it fits. The planned image gets the largest tile.

    Attributes:
        tiles: The maximum number of tiles on a canvas. There are fewer if the objects are too large to share one.
            With n objects in an average image, there are at most 50 / n, but no fewer than two.
        balance: A class with 1/n of the instances of the most frequent class has the sampling weight n ** balance.
        density: An image with n times the mean instance count has the weight n ** density as a mosaic partner.
        max_weight: The upper limit of each of those two weights, so that an outlier cannot dominate.
        small: An object with 1/n of the median side length has the sampling weight n ** small, for n in [1/3, 3].
        narrow: The fraction of the `scale` range and of the HSV ranges that is removed by the last epoch.
    """

    tiles: int = 5
    balance: float = 0.5
    density: float = 0.5
    max_weight: float = 4.0
    small: float = 0.35
    narrow: float = 0.8

    def __post_init__(self) -> None:
        object.__setattr__(self, "tiles", validate_int("tiles", self.tiles, 1, 64))
        object.__setattr__(self, "max_weight", validate_float("max_weight", self.max_weight, 1, np.inf))
        for name in ("balance", "density", "small", "narrow"):
            object.__setattr__(self, name, validate_float(name, getattr(self, name), 0, 1))

    def to_stored(self) -> dict[str, object]:
        """Return the fields under their stored keys. The keys are a file format, so never rename one."""
        return {
            "tiles": self.tiles,
            "balance": self.balance,
            "density": self.density,
            "max_weight": self.max_weight,
            "small": self.small,
            "narrow": self.narrow,
        }

    def anneal_augmentation(self, augment: Augment, progress: float) -> Augment:
        """Return `augment` at `progress`, which is 0 in the first epoch and 1 in the last."""
        min_scale, max_scale = augment.scale_range
        final_scale, fraction = min(max(1, min_scale), max_scale), self.narrow * progress
        return replace(
            augment,
            scale=(min_scale + (final_scale - min_scale) * fraction, max_scale + (final_scale - max_scale) * fraction),
            hsv_h=augment.hsv_h * (1 - fraction),
            hsv_s=augment.hsv_s * (1 - fraction),
            hsv_v=augment.hsv_v * (1 - fraction),
        )
