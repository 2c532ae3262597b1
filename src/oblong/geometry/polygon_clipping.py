"""Numba kernels that transform boxes and polygons and clip them to the visible region."""

import numpy as np

from oblong.array_types import Array
from oblong.jit import compile_kernel

_EDGE_COUNT = 8  # four of the crop box and four of the canvas
_INFINITY = 1e30
_CLIP_TOLERANCE = 1e-4  # a vertex this far outside an edge is rounding error, and is not clipped


@compile_kernel
def transform_objects(
    boxes: Array,
    points: Array,
    part_offsets: Array,
    offsets: Array,
    placement_indices: Array,
    matrices: Array,
    crop_boxes: Array,
    height: int,
    width: int,
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the boxes, their visible fractions, and the polygons as points, part offsets and object offsets.

    A rotated or clipped box becomes the bounds of its object's clipped polygons or, without polygons, of its own
    clipped corners.
    """
    count = len(boxes)
    new_boxes, visible_fractions = np.zeros((count, 4), np.float32), np.zeros(count)
    new_points = np.empty((len(points) + 64, 2), np.float32)
    new_part_offsets, new_offsets = np.zeros(len(part_offsets), np.int64), np.zeros(count + 1, np.int64)
    edges, unclipped_box, clipped_box = np.empty((_EDGE_COUNT, 3)), np.empty(4), np.empty(4)
    corners = np.empty((4, 2))
    part_count = point_count = 0
    for row in range(count):
        matrix = matrices[placement_indices[row]]
        _set_edges(edges, matrix, crop_boxes[placement_indices[row]], height, width)
        for corner in range(4):
            corners[corner, 0], corners[corner, 1] = (
                boxes[row, 2 * ((corner + 1) // 2 % 2)],
                boxes[row, 1 + corner // 2 * 2],
            )
        clipped_corners, was_clipped = _clip_polygon(corners, edges)
        is_axis_aligned = matrix[0, 1] == 0 and matrix[1, 0] == 0 and matrix[2, 0] == 0 and matrix[2, 1] == 0
        uses_polygon_bounds = offsets[row + 1] > offsets[row] and (was_clipped or not is_axis_aligned)
        for side in range(4):
            unclipped_box[side] = clipped_box[side] = _INFINITY if side < 2 else -_INFINITY
        if not uses_polygon_bounds:
            _expand_box(unclipped_box, corners, matrix)
            _expand_box(clipped_box, clipped_corners, matrix)
        for part in range(offsets[row], offsets[row + 1] if len(clipped_corners) else 0):
            polygon = points[part_offsets[part] : part_offsets[part + 1]].astype(np.float64)
            clipped_polygon = _clip_polygon(polygon, edges)[0]
            if uses_polygon_bounds:
                _expand_box(unclipped_box, polygon, matrix)
                _expand_box(clipped_box, clipped_polygon, matrix)
            if len(clipped_polygon):
                if point_count + len(clipped_polygon) > len(new_points):
                    new_points = np.concatenate(
                        (new_points, np.empty((point_count + len(clipped_polygon), 2), np.float32))
                    )
                for x, y in clipped_polygon:
                    x, y = _project_point(matrix, x, y)
                    new_points[point_count, 0], new_points[point_count, 1] = (
                        min(max(x, 0), width),
                        min(max(y, 0), height),
                    )
                    point_count += 1
                part_count += 1
                new_part_offsets[part_count] = point_count
        new_offsets[row + 1] = part_count
        if clipped_box[2] > clipped_box[0] and clipped_box[3] > clipped_box[1]:
            for side in range(4):
                new_boxes[row, side] = min(max(clipped_box[side], 0), height if side % 2 else width)
            area = (clipped_box[2] - clipped_box[0]) * (clipped_box[3] - clipped_box[1])
            visible_fractions[row] = area / (
                (unclipped_box[2] - unclipped_box[0]) * (unclipped_box[3] - unclipped_box[1])
            )
    return new_boxes, visible_fractions, new_points[:point_count], new_part_offsets[: part_count + 1], new_offsets


@compile_kernel
def _set_edges(edges: Array, matrix: Array, crop_box: Array, height: int, width: int) -> None:
    """Write each clipping edge as (a, b, c), such that a source point is visible if a x + b y + c >= 0.

    Clipping in source coordinates also removes the points that a perspective transform puts behind the camera.
    """
    for axis in range(2):
        for term in range(3):
            coefficient = 1.0 if term == axis else 0.0
            edges[axis, term], edges[2 + axis, term] = coefficient, -coefficient
            edges[4 + axis, term] = matrix[axis, term]
            edges[6 + axis, term] = (height if axis else width) * matrix[2, term] - matrix[axis, term]
        edges[axis, 2], edges[2 + axis, 2] = -crop_box[axis], crop_box[2 + axis]


@compile_kernel
def _clip_polygon(polygon: Array, edges: Array) -> tuple[Array, bool]:
    """Return `polygon` after Sutherland-Hodgman clipping, and whether any edge clipped it."""
    was_clipped = False
    for a, b, c in edges:
        outside_count = 0
        for x, y in polygon:
            outside_count += a * x + b * y + c < -_CLIP_TOLERANCE
        if outside_count == len(polygon):
            return polygon[:0], True
        if outside_count:
            was_clipped = True
            vertices, count = np.empty((2 * len(polygon), 2)), 0
            last_x, last_y = polygon[-1]
            for x, y in polygon:
                last_distance, distance = a * last_x + b * last_y + c, a * x + b * y + c
                if (last_distance < 0) != (distance < 0):
                    fraction = last_distance / (last_distance - distance)
                    vertices[count, 0], vertices[count, 1] = (
                        last_x + fraction * (x - last_x),
                        last_y + fraction * (y - last_y),
                    )
                    count += 1
                if distance >= 0:
                    vertices[count, 0], vertices[count, 1] = x, y
                    count += 1
                last_x, last_y = x, y
            polygon = vertices[:count]
    return (_remove_spikes(polygon) if was_clipped else polygon), was_clipped


@compile_kernel
def _remove_spikes(polygon: Array) -> Array:
    """Remove the zero-width segments that clipping leaves in a concave polygon, which would enlarge its box."""
    while len(polygon) >= 3:
        count = 0
        last_x, last_y = polygon[-1]
        for index in range(len(polygon)):
            x, y = polygon[index]
            next_x, next_y = polygon[(index + 1) % len(polygon)]
            if abs((x - last_x) * (next_y - y) - (y - last_y) * (next_x - x)) > 1e-7:
                last_x, last_y = x, y
                polygon[count, 0], polygon[count, 1] = x, y
                count += 1
        if count == len(polygon):
            return polygon
        polygon = polygon[:count]
    return polygon[:0]


@compile_kernel
def _expand_box(box: Array, polygon: Array, matrix: Array) -> None:
    for x, y in polygon:
        x, y = _project_point(matrix, x, y)
        box[0], box[1], box[2], box[3] = min(box[0], x), min(box[1], y), max(box[2], x), max(box[3], y)


@compile_kernel
def _project_point(matrix: Array, x: float, y: float) -> tuple[float, float]:
    depth = max(matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2], 1e-9)
    new_x = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]
    new_y = matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]
    return new_x / depth, new_y / depth
