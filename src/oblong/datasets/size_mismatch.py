"""Correction of labels whose annotation file declares another size than the image has."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.datasets.builder import DatasetBuilder
from oblong.geometry.ragged import Ragged
lazy from oblong.datasets import rle_validation


def parse_number(value: object) -> float:
    """Return an annotation file's `value` as a float, or NaN if it is not a number."""
    try:
        return float(value)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return math.nan


def fix_size_mismatches(builder: DatasetBuilder) -> None:
    """Scale or rotate the labels of images whose size differs from `builder.declared_sizes`, and report each."""
    if (declared_sizes := builder.declared_sizes) is None:
        return
    objects, actual_sizes = builder.objects, builder.sizes
    mismatched_images = np.flatnonzero(
        (declared_sizes != actual_sizes).any(axis=1) & ~np.isnan(declared_sizes).any(axis=1) & (actual_sizes[:, 0] > 0)
    )
    if not len(mismatched_images):
        return
    max_coordinates = np.zeros((len(actual_sizes), 2), np.float32)
    np.fmax.at(max_coordinates, builder.image_indices, objects.boxes[:, :1:-1])
    scale_factors, orientations = np.ones((len(actual_sizes), 2)), np.ones(len(actual_sizes), np.int64)
    for index in mismatched_images.tolist():
        declared_size, actual_size, orientation = declared_sizes[index], actual_sizes[index], builder.headers[index, 4]
        fits_declared, fits_actual = (
            (max_coordinates[index] <= declared_size + 1).all(),
            (max_coordinates[index] <= actual_size + 1).all(),
        )
        action = "The actual image size was used."
        if (declared_size[::-1] == actual_size).all():
            action = "The labels were assumed to refer to the upright image."
            if orientation > 4 and fits_declared and not fits_actual:
                orientations[index], action = (
                    orientation,
                    "The labels only fit the stored image, and were rotated upright.",
                )
        elif (declared_size > 1).all() and np.isfinite(declared_size).all() and fits_declared:
            scale = actual_size / declared_size
            if abs(scale[0] / scale[1] - 1) < 0.02 or not fits_actual:
                scale_factors[index], action = scale[::-1], "The labels were scaled to the image."
        cause = "declares {} as {:g} x {:g}, but it is {} x {}".format(
            builder.paths[index], *declared_size[::-1], *actual_size[::-1]
        )
        builder.scanner.report_problem("wrong size", builder.get_annotation_file(index), cause, action)
    is_transformed = (scale_factors != 1).any(axis=1) | (orientations > 1)
    if not is_transformed.any():
        return

    def transform_points(points: Array, images: NDArray[np.int64]) -> NDArray[np.float32]:
        points, point_orientations = points * scale_factors[images], orientations[images]
        points = np.where((point_orientations > 4)[:, None], points[:, ::-1], points)
        is_mirrored = np.stack([np.isin(point_orientations, (6, 7)), np.isin(point_orientations, (7, 8))], axis=1)
        return np.where(is_mirrored, actual_sizes[images, ::-1] - points, points).astype(np.float32)

    image_indices = builder.image_indices
    corners = transform_points(objects.boxes.reshape(-1, 2), image_indices.repeat(2)).reshape(-1, 2, 2)
    corners[orientations[image_indices] > 1] = np.sort(corners[orientations[image_indices] > 1], axis=1)
    objects = replace(objects, boxes=corners.reshape(-1, 4))
    if (points := objects.keypoints) is not None:
        points[..., :2] = transform_points(
            points[..., :2].reshape(-1, 2), image_indices.repeat(points.shape[1])
        ).reshape(len(points), -1, 2)
    if (polygons := objects.polygons) is not None:
        parts = polygons.values
        images = image_indices.repeat(np.diff(parts.offsets[polygons.offsets]))
        parts.values[is_transformed[images]] = transform_points(
            parts.values[is_transformed[images]], images[is_transformed[images]]
        )
    if objects.rles is not None:
        masks = [
            rle_validation.transform_rle(mask, orientations[index], actual_sizes[index])
            if len(mask) and is_transformed[index]
            else mask
            for mask, index in zip(objects.rles, image_indices, strict=True)
        ]
        objects = replace(objects, rles=Ragged.from_rows(masks, objects.rles.values[:0]))
    builder.objects = objects
