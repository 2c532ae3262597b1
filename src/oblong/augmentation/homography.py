"""The random homography of a layer: scale, rotation, shear, perspective, translation and flips."""

import math

import numpy as np
from numpy.typing import NDArray

from oblong.augmentation.config import Augment
from oblong.augmentation.layout import SamplingContext
from oblong.geometry.placement_table import Float64Array
from oblong.jit import compile_kernel


def sample_homographies(
    context: SamplingContext, augment: Augment, is_flipped: NDArray[np.bool_], is_scaled: bool
) -> Float64Array:
    """Return (L, 3, 3) homographies about the center of the canvas.

    Args:
        is_flipped: (L, 2) flags for a horizontal and a vertical flip, which are applied last.
        is_scaled: Whether the images are already scaled and translated, so that the homographies do neither.
    """
    random_values = context.rng.uniform(-1, 1, (8, len(is_flipped)))
    scale_and_translate = (1.0, 1.0, 0.0) if is_scaled else (*augment.scale_range, augment.translate)
    limits = (*scale_and_translate, augment.degrees, augment.shear, augment.perspective)
    return build_homographies(random_values, is_flipped, *context.step.canvas, *map(float, limits))


@compile_kernel
def build_homographies(
    random_values: Float64Array,
    is_flipped: NDArray[np.bool_],
    height: int,
    width: int,
    min_scale: float,
    max_scale: float,
    translate: float,
    degrees: float,
    shear: float,
    perspective: float,
) -> Float64Array:
    """Return (L, 3, 3) homographies from (8, L) `random_values` in [-1, 1] and the limits of `Augment`."""
    matrices = np.empty((len(is_flipped), 3, 3))
    for layer in range(len(matrices)):
        matrix, random = matrices[layer], random_values[:, layer]
        scale = (min_scale + max_scale) / 2 + (max_scale - min_scale) / 2 * random[0]
        cos, sin = math.cos(math.radians(degrees * random[1])), math.sin(math.radians(degrees * random[1]))
        slope_x, slope_y = math.tan(math.radians(shear * random[2])), math.tan(math.radians(shear * random[3]))
        matrix[0, 0], matrix[0, 1] = scale * (cos - slope_x * sin), scale * (sin + slope_x * cos)
        matrix[1, 0], matrix[1, 1] = scale * (slope_y * cos - sin), scale * (slope_y * sin + cos)
        matrix[2, 0], matrix[2, 1] = perspective * random[4], perspective * random[5]
        for row in range(3):  # the center of the canvas maps to the origin
            matrix[row, 2] = (row == 2) - (matrix[row, 0] * width + matrix[row, 1] * height) / 2
        for axis, side in enumerate((width, height)):
            for column in range(3):
                matrix[axis, column] += side / 2 * (1 + 2 * translate * random[6 + axis]) * matrix[2, column]
                if is_flipped[layer, axis]:
                    matrix[axis, column] = side * matrix[2, column] - matrix[axis, column]
    return matrices
