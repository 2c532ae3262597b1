"""The checks on images and objects that all formats share."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.datasets.box_formats import BOX_FIELDS, find_contradicting_format
from oblong.datasets.builder import UNKNOWN_IMAGE, DatasetBuilder, Mask
from oblong.datasets.rle_validation import drop_invalid_rles
from oblong.datasets.size_mismatch import fix_size_mismatches
from oblong.errors import FileError
from oblong.geometry.labels import Labels, LabelTable
from oblong.geometry.ragged import Ragged, compute_offsets
from oblong.io import limits

_BOX_SAMPLE_SIZE = 10_000


def validate_contents(builder: DatasetBuilder) -> LabelTable:
    """Drop the invalid images and objects of `builder`, and return the objects of each image with clipped boxes.

    Raises:
        DatasetError: No image or no label is usable, or most labels are invalid.
    """
    if builder.names is not None and len(builder.names) > limits.MAX_CLASSES:
        cause = f"has {len(builder.names):,} classes, but the limit is {limits.MAX_CLASSES:,}"
        raise FileError(builder.source or "The dataset", cause)
    if builder.has_pixel_format:
        _validate_box_format(builder)
    _sort_corners(builder)
    if builder.has_pixel_format:
        _drop_normalized_boxes(builder)
    fix_size_mismatches(builder)
    drop_invalid_rles(builder)
    builder.channels = _resolve_channels(builder)
    if not builder.usable_images.any():
        raise builder.make_error("has no usable image")
    objects = _validate_objects(builder)
    _validate_semantic_masks(builder)

    rows = np.flatnonzero(builder.keep_mask)
    if (invalid_count := len(builder.invalid_image_indices)) > max(len(rows), 20):
        raise builder.make_error(f"has {invalid_count:,} invalid labels and only {len(rows):,} valid ones")
    if builder.requires_labels and not len(rows) and not any(builder.semantic_paths):
        raise builder.make_error("has no label that is usable")
    object_counts = np.bincount(builder.image_indices[rows], minlength=len(builder.paths))
    # An image that lost all of its objects would train them as background.
    for index in sorted(set(builder.invalid_image_indices) - {UNKNOWN_IMAGE}):
        if builder.headers[index, 0] and not object_counts[index]:
            builder.exclude_image(index, "no usable label", FileError(builder.paths[index], "has only invalid labels"))

    if len(rows) < len(objects) or (np.diff(builder.image_indices) < 0).any():
        objects = objects[rows[builder.image_indices[rows].argsort(kind="stable")]]
    if builder.names is None:
        class_ids = (
            objects.classes if builder.image_classes is None else np.append(objects.classes, builder.image_classes)
        )
        builder.names, builder.name_source = list(map(str, range(class_ids.max(initial=-1) + 1))), "generated"
    return Ragged(objects, compute_offsets(object_counts))


def _validate_box_format(builder: DatasetBuilder) -> None:
    """Refuse a split whose boxes fit their images only in another format. Correcting each box would hide that."""
    is_usable = builder.keep_mask & builder.usable_images[builder.image_indices]
    rows = np.flatnonzero(is_usable)[:: len(is_usable) // _BOX_SAMPLE_SIZE + 1]
    rows = rows[np.isfinite(builder.objects.boxes[rows]).all(axis=1)]
    boxes, image_indices = builder.objects.boxes[rows].astype(np.float64), builder.image_indices[rows]
    if builder.box_format == "xywh":
        boxes[:, 2:] -= boxes[:, :2]
    sizes = builder.sizes[image_indices].astype(np.float64)
    if builder.declared_sizes is not None:  # The boxes may refer to either size.
        sizes = np.fmax(sizes, builder.declared_sizes[image_indices])
    if actual_format := find_contradicting_format(boxes, sizes, builder.box_format):
        cause = (
            f"must have boxes as [{BOX_FIELDS[builder.box_format]}], but many of them are then inverted or extend "
            f"beyond their image. They fit as [{BOX_FIELDS[actual_format]}]; convert them"
        )
        raise FileError(builder.source or "The dataset", cause)


def _sort_corners(builder: DatasetBuilder) -> None:
    """Reorder the corners of boxes that were drawn from right to left or from bottom to top."""
    boxes = builder.objects.boxes
    if (is_swapped := (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])).any():
        builder.report_objects(
            is_swapped,
            "swapped corners",
            lambda row: f"has a negative side: {_format_corners(boxes[row])}",
            "They were put in order.",
        )
        sorted_boxes = np.hstack([np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])])
        builder.objects = replace(builder.objects, boxes=sorted_boxes)


def _drop_normalized_boxes(builder: DatasetBuilder) -> None:
    """Drop the boxes that are fractions of the image size, or refuse the split if most boxes are."""
    boxes = builder.objects.boxes
    # A normalized center plus a normalized side reaches 1.5.
    is_normalized = (boxes[:, 2] <= 1.5) & (boxes[:, 3] <= 1.5) & builder.keep_mask
    rows = np.flatnonzero(is_normalized)
    is_large_image = builder.sizes[builder.image_indices[rows]].max(axis=1) > 16
    is_normalized[rows] = is_large_image & (boxes[rows] >= -0.5).all(axis=1) & ~_is_empty(boxes[rows])
    if is_normalized.sum() * 2 > builder.keep_mask.sum() and (boxes[is_normalized] % 1).any():
        file, line, subject = builder.get_origin(row := int(is_normalized.argmax()))
        cause = f"{subject} and most others are normalized, but boxes must be in pixels: {_format_corners(boxes[row])}"
        raise FileError(file, f"{cause}; multiply x by the image width and y by its height", line)
    if (boxes[is_normalized] % 1).any():
        builder.drop_objects(
            is_normalized, "normalized coordinates", lambda row: f"is not in pixels: {_format_corners(boxes[row])}"
        )


def _resolve_channels(builder: DatasetBuilder) -> int:
    """Return the channel count of the split, and exclude or report the images that do not match it."""
    bands, samples = builder.headers[:, 2], builder.headers[:, 3]
    channels = builder.channels or int(np.bincount(bands[bands > 0], minlength=1).argmax())
    if builder.channels is None and channels == 1 and bands.max() > 1:
        channels = 3
    if channels not in (1, 3):
        for index in np.flatnonzero((samples > 0) & (samples != channels)).tolist():
            cause = f"has {samples[index]} channels, but the dataset has {channels}"
            builder.exclude_image(index, "wrong channels", FileError(builder.paths[index], cause))
    elif builder.channels is None:
        for index in np.flatnonzero((bands == 2) | (bands > 3)).tolist():
            cause = f"has {bands[index]} channels, but the dataset has {channels}"
            builder.scanner.report_problem("wrong channels", builder.paths[index], cause, "The first ones are used.")
    return channels


def _validate_semantic_masks(builder: DatasetBuilder) -> None:
    """Remove the masks that are unreadable or differ in size from their images."""
    mask_paths, action = builder.semantic_paths, "The image has no mask."
    indices = [index for index, path in enumerate(mask_paths) if path and builder.headers[index, 0]]
    mask_sizes = builder.scanner.read_headers([mask_paths[index] for index in indices], action)[:, :2]
    for row in np.flatnonzero((mask_sizes != builder.sizes[indices]).any(axis=1)):
        index = indices[row]
        if mask_sizes[row, 0]:
            (height, width), (image_height, image_width) = mask_sizes[row], builder.sizes[index]
            cause = f"the mask is {width} x {height}, but its image is {image_width} x {image_height}"
            builder.scanner.report_problem("wrong size", mask_paths[index], cause, action)
        mask_paths[index] = ""


def _validate_objects(builder: DatasetBuilder) -> Labels:
    """Drop the invalid objects with vectorized checks, and return all objects with clipped boxes."""
    objects, boxes, classes = builder.objects, builder.objects.boxes, builder.objects.classes
    builder.skip_objects(~builder.usable_images[builder.image_indices])
    class_count = limits.MAX_CLASSES if builder.names is None else len(builder.names)
    builder.drop_objects(~_is_finite(objects), "not a number", "has a coordinate that is not a finite number")
    builder.drop_objects(
        (classes < 0) | (classes >= class_count),
        "unknown class",
        lambda row: f"has class {classes[row]}, but class ids range from 0 to {class_count - 1}",
    )
    max_corners = builder.headers[:, [1, 0, 1, 0]].astype(np.float32)[builder.image_indices]
    clipped_boxes = boxes.clip(0, max_corners)

    def format_location(row: int) -> str:
        return f"the image of {max_corners[row, 0]:.0f} x {max_corners[row, 1]:.0f}: {_format_corners(boxes[row])}"

    builder.drop_objects(
        _is_empty(boxes), "empty box", lambda row: f"has no width or no height: {_format_corners(boxes[row])}"
    )
    builder.drop_objects(
        _is_empty(clipped_boxes), "box outside the image", lambda row: f"is outside {format_location(row)}"
    )
    # The tolerance covers coordinates that were rounded to a few decimals.
    with np.errstate(invalid="ignore"):
        is_clipped = _has_any_column(np.abs(clipped_boxes - boxes) > 0.02 + 1e-4 * max_corners)
    builder.report_objects(
        is_clipped, "box over the edge", lambda row: f"extends beyond {format_location(row)}", "It was clipped."
    )
    is_duplicate = _find_duplicate_objects(builder)
    builder.report_objects(is_duplicate, "repeated object", "duplicates an earlier one", "It counts once.")
    builder.skip_objects(is_duplicate)
    return replace(objects, boxes=clipped_boxes, keypoints=_mark_missing_keypoints(objects.keypoints))


def _find_duplicate_objects(builder: DatasetBuilder) -> Mask:
    """Return the objects that equal an earlier one of their image. Only rows with equal hashes are compared."""
    objects, image_indices = builder.objects, builder.image_indices
    box_words = np.ascontiguousarray(objects.boxes).view(np.int64)
    hashes = (image_indices * 1_000_003 + objects.classes) * 6364136223846793005 + box_words[:, 0]
    hashes = hashes * 1442695040888963407 + box_words[:, 1]
    sorted_hashes = np.sort(hashes)
    is_candidate = np.isin(hashes, sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    is_duplicate, seen_keys = np.zeros(len(hashes), bool), set()
    for row in np.flatnonzero(is_candidate & builder.keep_mask).tolist():
        polygons = [] if objects.polygons is None else objects.polygons[row]
        columns = (image_indices, objects.classes, objects.boxes, objects.crowd, objects.keypoints, objects.rles)
        key = (*[column[row].tobytes() for column in columns if column is not None], *map(bytes, polygons))
        is_duplicate[row] = key in seen_keys
        seen_keys.add(key)
    return is_duplicate


def _has_any_column(mask: Mask) -> Mask:
    """Return `mask.any(axis=1)` for an (N, 4) mask, many times faster."""
    return np.ascontiguousarray(mask).view(np.uint32)[:, 0] != 0


def _is_empty(boxes: Array) -> Mask:
    return (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])


def _format_corners(box: Array) -> str:
    return "its corners are ({:g}, {:g}) and ({:g}, {:g})".format(*box.tolist())


def _is_finite(objects: Labels) -> Mask:
    is_finite = ~_has_any_column(~np.isfinite(objects.boxes))
    if objects.polygons is not None and not (finite_values := np.isfinite(objects.polygons.values.values)).all():
        part_indices = objects.polygons.values.row_indices[~finite_values.all(axis=1)]
        is_finite[objects.polygons.row_indices[part_indices]] = False
    return is_finite


def _mark_missing_keypoints(keypoints: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    """Set the visibility to 0 where a value is negative or NaN, which is how tools mark a missing keypoint."""
    if keypoints is None:
        return None
    keypoints = np.where(np.isfinite(keypoints).all(axis=2, keepdims=True), keypoints, np.float32(0))
    keypoints[..., 2][(keypoints < 0).any(axis=2)] = 0
    return keypoints
