"""Polygon rasterization at any resolution.

A cell is set if its center is inside the polygon. OpenCV's `fillPoly` also sets every cell that an edge touches, which
dilates the shape by half a cell.
"""

import math

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.geometry.ragged import Indices, Polygons
from oblong.jit import compile_kernel

_MAX_INSERTION_SORT_LENGTH = 32  # a scanline with more crossings is sorted after all are collected

type DilationKernel = tuple[float, float]
"""An octagon that dilates polygons: its radius and the half width of its top edge, in pixels. (1, 0) is a diamond."""


def rasterize_masks(
    polygons: Polygons, size: tuple[int, int], stride: float = 1, dilation: DilationKernel = (0, 0)
) -> NDArray[np.uint8]:
    """Return an (N, *size) mask of 0 and 1 for each object of `polygons`. One cell covers `stride` pixels."""
    planes = np.zeros((len(polygons), *size), np.uint8)
    fill_polygons(planes, polygons, np.arange(len(polygons)), np.ones(len(polygons), np.int64), stride, dilation)
    return planes


def fill_polygons(
    planes: Array, polygons: Polygons, plane_indices: Indices, values: Indices, stride: float, dilation: DilationKernel
) -> None:
    """Fill object i of `polygons` with `values[i]` in `planes[plane_indices[i]]`, in order of i."""
    parts, object_indices = polygons.values, polygons.row_indices
    cells = parts.values.astype(np.float64) / stride
    _fill_parts(
        planes,
        cells,
        parts.offsets.copy(),
        plane_indices[object_indices],
        values[object_indices],
        dilation[0] / stride,
        dilation[1] / stride,
    )


def compute_areas(polygons: Polygons) -> NDArray[np.float64]:
    """Return the (N,) area of each object in square pixels. Overlapping parts count twice."""
    parts = polygons.values
    return np.bincount(
        polygons.row_indices, _compute_part_areas(parts.values.astype(np.float64), parts.offsets.copy()), len(polygons)
    )


@compile_kernel
def _compute_part_areas(points: Array, offsets: Array) -> Array:
    result = np.zeros(len(offsets) - 1)
    for part in range(len(result)):
        last, double_area = offsets[part + 1] - 1, 0.0
        for point in range(offsets[part], offsets[part + 1]):
            double_area += points[last, 0] * points[point, 1] - points[point, 0] * points[last, 1]
            last = point
        result[part] = abs(double_area) / 2
    return result


@compile_kernel
def _fill_parts(
    planes: Array,
    points: Array,
    offsets: Array,
    plane_indices: Array,
    values: Array,
    radius: float,
    top_half_width: float,
) -> None:
    for part in range(len(offsets) - 1):
        if offsets[part + 1] - offsets[part] >= 3:
            polygon, plane = points[offsets[part] : offsets[part + 1]], planes[plane_indices[part]]
            if radius:
                _fill_scanlines(plane, polygon, values[part], 0.5 - radius, top_half_width)
                _fill_scanlines(plane, polygon, values[part], 0.5 + radius, top_half_width)
            _fill_scanlines(plane, polygon, values[part], 0.5, radius)


@compile_kernel
def _fill_scanlines(plane: Array, polygon: Array, value: int, line_offset: float, margin: float) -> None:
    """Fill `polygon` by the even-odd rule, with each row's scanline at `line_offset` and spans widened by `margin`."""
    height, width = plane.shape
    rows = np.empty(len(polygon), np.int64)  # the first row whose scanline is not above the point
    for point in range(len(polygon)):
        rows[point] = math.ceil(min(max(polygon[point, 1] - line_offset, 0), height))
    top, bottom = rows.min(), rows.max()
    ends = np.zeros(bottom - top + 1, np.int64)
    for point in range(len(polygon)):
        for row in range(min(rows[point - 1], rows[point]), max(rows[point - 1], rows[point])):
            ends[row - top + 1] += 1
    starts = ends.cumsum()
    ends, crossings = starts.copy(), np.empty(starts[-1])
    for point in range(len(polygon)):
        upper, lower = (point - 1, point) if rows[point - 1] < rows[point] else (point, point - 1)
        (x1, y1), (x2, y2) = polygon[upper], polygon[lower]
        for row in range(rows[upper], rows[lower]):
            x, slot = x1 + (row + line_offset - y1) * (x2 - x1) / (y2 - y1), ends[row - top]
            is_short = slot - starts[row - top] < _MAX_INSERTION_SORT_LENGTH
            while is_short and slot > starts[row - top] and crossings[slot - 1] > x:
                crossings[slot] = crossings[slot - 1]
                slot -= 1
            crossings[slot] = x
            ends[row - top] += 1
    for row in range(top, bottom):
        if ends[row - top] - starts[row - top] > _MAX_INSERTION_SORT_LENGTH:
            crossings[starts[row - top] : ends[row - top]].sort()
        for pair in range(starts[row - top], ends[row - top], 2):
            left, right = crossings[pair], crossings[pair + 1]
            if right > left:
                first, last = min(max(left - margin - 0.5, 0), width), min(max(right + margin - 0.5, 0), width)
                plane[row, math.ceil(first) : math.ceil(last)] = value
