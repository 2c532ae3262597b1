"""Augmentation options, and the random flips and HSV gains that they define."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from oblong.errors import OptionError
from oblong.geometry.placement_table import Float64Array
from oblong.validation import validate_choice, validate_float

_PROBABILITY_FIELDS = ("mosaic", "mixup", "cutmix", "copy_paste", "fliplr", "flipud", "bgr")
_FRACTION_FIELDS = (*_PROBABILITY_FIELDS, "translate", "hsv_h", "hsv_s", "hsv_v")
IDENTITY_HSV_GAINS = np.array([[0.0, 1, 1, 0]])


@dataclass(frozen=True, slots=True, kw_only=True)
class Augment:
    """Training augmentation, with Ultralytics' option names and defaults.

    Attributes:
        mosaic, mixup, cutmix, fliplr, flipud, bgr: The probability of each augmentation. `fliplr` swaps classes whose
            names differ only in "left" and "right". `bgr` reverses the channel order.
        copy_paste: The fraction of the eligible instances that is pasted. It requires polygons or masks.
        copy_paste_mode: "flip" pastes from the mirrored canvas. "mixup" pastes from another canvas, with the
            probability `copy_paste`.
        scale: The scale factor is sampled from [1 - scale, 1 + scale], or from a given (minimum, maximum).
        translate: The maximum translation, as a fraction of the canvas. In the mosaic of a `Recipe`, it sets how far
            an image moves within the range that keeps its object unclipped and its tile covered.
        degrees, shear: The maximum rotation and shear angles, in degrees.
        perspective: The maximum perspective coefficient, per pixel. 0.001 is strong.
        hsv_h: The maximum hue shift, as a fraction of the hue circle.
        hsv_s, hsv_v: The maximum relative changes of saturation and value. HSV applies only to 3-channel images.
        min_visible: An instance is dropped unless more than this fraction of its box area remains visible. The
            default is 0.1, or 0.01 for an instance with a polygon.
        min_side: An instance is dropped unless both sides of its box exceed this many canvas pixels.
        max_aspect: An instance is dropped unless the ratio of its box's long side to its short side is below this.
            None keeps all.
    """

    mosaic: float = 1.0
    mixup: float = 0.0
    cutmix: float = 0.0
    copy_paste: float = 0.0
    copy_paste_mode: Literal["flip", "mixup"] = "flip"
    scale: float | tuple[float, float] = 0.5
    translate: float = 0.1
    degrees: float = 0.0
    shear: float = 0.0
    perspective: float = 0.0
    fliplr: float = 0.5
    flipud: float = 0.0
    hsv_h: float = 0.015
    hsv_s: float = 0.7
    hsv_v: float = 0.4
    bgr: float = 0.0
    min_visible: float | None = None
    min_side: float = 2.0
    max_aspect: float | None = None

    def __post_init__(self) -> None:
        limits = dict.fromkeys(_FRACTION_FIELDS, 1.0) | {"degrees": 360, "shear": 89, "perspective": 0.01}
        optional_limits = {"min_visible": 1, "max_aspect": np.inf}
        for name, max_value in {**limits, "min_side": np.inf, **optional_limits}.items():
            if (value := getattr(self, name)) is not None or name not in optional_limits:
                object.__setattr__(self, name, validate_float(name, value, 0, max_value))
        validate_choice("copy_paste_mode", self.copy_paste_mode, ("flip", "mixup"))
        if isinstance(self.scale, tuple | list):
            if len(self.scale) != 2:
                raise OptionError(f"scale must be one number or (minimum, maximum), not {self.scale!r}.")
            min_scale = validate_float("scale[0]", self.scale[0], 0.01)
            object.__setattr__(self, "scale", (min_scale, validate_float("scale[1]", self.scale[1], min_scale)))
        else:
            object.__setattr__(self, "scale", validate_float("scale", self.scale, 0, 1))

    def to_stored(self) -> dict[str, object]:
        """Return the fields under their stored keys. The keys are a file format, so never rename one."""
        return {
            "mosaic": self.mosaic,
            "mixup": self.mixup,
            "cutmix": self.cutmix,
            "copy_paste": self.copy_paste,
            "copy_paste_mode": self.copy_paste_mode,
            "scale": self.scale,
            "translate": self.translate,
            "degrees": self.degrees,
            "shear": self.shear,
            "perspective": self.perspective,
            "fliplr": self.fliplr,
            "flipud": self.flipud,
            "hsv_h": self.hsv_h,
            "hsv_s": self.hsv_s,
            "hsv_v": self.hsv_v,
            "bgr": self.bgr,
            "min_visible": self.min_visible,
            "min_side": self.min_side,
            "max_aspect": self.max_aspect,
        }

    @property
    def scale_range(self) -> tuple[float, float]:
        """The (minimum, maximum) scale factor."""
        return self.scale if isinstance(self.scale, tuple) else (max(1 - self.scale, 0.01), 1 + self.scale)

    def disable(self, field_names: Iterable[str]) -> Augment:
        """Return a copy in which the numeric fields `field_names` are 0."""
        zeros: dict[str, Any] = dict.fromkeys(field_names, 0)
        return replace(self, **zeros)

    def sample_flips(self, rng: np.random.Generator, count: int) -> NDArray[np.bool_]:
        """Return (count, 2) flags for a horizontal and a vertical flip."""
        return rng.random((count, 2)) < (self.fliplr, self.flipud)

    def sample_hsv_gains(self, rng: np.random.Generator, count: int) -> Float64Array:
        """Return (count, 4): hue shift, saturation gain, value gain, and 1 where the channel order is reversed."""
        random_values = rng.random((count, 4))
        gains = (2 * random_values - 1) * (self.hsv_h, self.hsv_s, self.hsv_v, 0.0) + IDENTITY_HSV_GAINS
        if self.bgr:
            gains[:, 3] = random_values[:, 3] < self.bgr
        return gains
