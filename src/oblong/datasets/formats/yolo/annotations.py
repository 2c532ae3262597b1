"""Conversion of YOLO rows to boxes, polygons and keypoints."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oblong.datasets.builder import DatasetBuilder, Mask
from oblong.datasets.formats.yolo.label_parser import read_rows
from oblong.datasets.scanner import map_chunks
from oblong.errors import FileError
from oblong.geometry.labels import Labels, Polygons, compute_polygon_boxes
from oblong.geometry.ragged import Indices, Ragged, compute_offsets
from oblong.io import limits

_MAX_NORMALIZED_COORDINATE = 2  # A normalized coordinate may exceed 1, but one above this is in pixels.


def add_yolo_labels(
    builder: DatasetBuilder, files: Sequence[str | None], keypoint_shape: tuple[int, int] | None
) -> None:
    """Fill `builder` from the label file of each image. `keypoint_shape` is the YAML's `kpt_shape`."""
    builder.has_pixel_format = False
    is_usable = builder.usable_images.tolist()
    indexed_files = [(index, file) for index, file in enumerate(files) if file and is_usable[index]]
    class_ids = {name: class_id for class_id, name in enumerate(builder.names or [])}
    if chunks := list(map_chunks(lambda chunk: read_rows(builder, chunk, class_ids), indexed_files)):
        image_indices = np.concatenate([chunk.image_indices for chunk in chunks])
        lines = np.concatenate([chunk.lines for chunk in chunks])
        builder.start_objects(
            image_indices, lambda row: (str(files[image_indices[row]]), int(lines[row]), "the object")
        )
        converter = _RowConverter(builder, Ragged.concatenate([chunk.numbers for chunk in chunks]))
        with np.errstate(all="ignore"):  # A value that overflows float32 becomes infinite, and is reported later.
            builder.set_labels(converter.convert_rows(keypoint_shape or converter.infer_keypoint_shape()))


class _RowConverter:
    def __init__(self, builder: DatasetBuilder, rows: Ragged[NDArray[np.float64]]) -> None:
        self.builder = builder
        self.values, self.starts, self.lengths = rows.values, rows.offsets[:-1], rows.lengths

    def get_columns(self, mask: Mask, start: int, stop: int) -> NDArray[np.float64]:
        return self.values[self.starts[mask, None] + np.arange(start, stop)]

    def report_first_row(self, mask: Mask, kind: str, cause: str, action: str) -> None:
        self.builder.report_objects(mask & (mask.cumsum() == 1), kind, cause, action)

    def infer_keypoint_shape(self) -> tuple[int, int] | None:
        """Detect keypoints by their visibility flags. Without `kpt_shape`, they would be read as polygons."""
        is_long = self.lengths > 7
        length = int(np.quantile(self.lengths[is_long], 0.5, method="lower")) if is_long.any() else 0
        if length % 3 != 2 or length > 5 + 3 * limits.MAX_KEYPOINTS:
            return None
        flags = self.get_columns(self.lengths == length, 5, length)[:, 2::3]
        if not np.isin(flags, (0, 1, 2)).all() or not ((flags == 2).any() or length % 2 == 0):
            return None
        cause = f"has {flags.shape[1]} keypoints, but no data.yaml declares kpt_shape"
        self.report_first_row(
            is_long, "no kpt_shape", cause, f"All rows were read as kpt_shape: [{flags.shape[1]}, 3]."
        )
        return flags.shape[1], 3

    def classify_rows(self, keypoint_shape: tuple[int, int] | None) -> tuple[Mask, Mask, Mask]:
        """Return masks of the rows with a box, with keypoints and with a polygon. Other rows are dropped."""
        lengths, last_values = self.lengths, self.values[self.starts + self.lengths - 1]
        # Saved predictions end with a confidence, and tracks with a track id.
        has_extra = (last_values >= 0) & ((last_values <= 1) | (last_values % 1 == 0))
        is_pose = is_polygon = np.zeros(len(lengths), bool)
        if keypoint_shape:
            pose_length = 5 + keypoint_shape[0] * keypoint_shape[1]
            has_extra &= np.isin(lengths, (6, pose_length + 1))
            is_pose = lengths - has_extra == pose_length
            expected = f"kpt_shape {list(keypoint_shape)} needs {pose_length}"
        else:
            # A polygon row of even length has lost a number, unless all polygon rows have an even length.
            is_long = lengths > 6
            has_extra &= (lengths == 6) | (is_long & (is_long.sum() > 1 and not (lengths[is_long] % 2).any()))
            is_polygon = is_long & ((lengths - has_extra) % 2 == 1)
            expected = "a box has 5, and a polygon an odd count of at least 7"
        has_box = (lengths - has_extra == 5) | is_pose
        self.builder.drop_objects(
            ~has_box & ~is_polygon, "wrong row length", lambda row: f"has {lengths[row]} numbers; {expected}"
        )
        if (has_extra := has_extra & self.builder.keep_mask).any():
            cause = f"ends with an extra number, such as a confidence ({has_extra.sum():,} rows in total)"
            self.report_first_row(has_extra, "extra column", cause, "That number was ignored.")
        return has_box, is_pose, is_polygon

    def convert_rows(self, keypoint_shape: tuple[int, int] | None) -> Labels:
        """Return one object for each row, in pixels."""
        builder, row_count = self.builder, len(self.lengths)
        has_box, is_pose, is_polygon = self.classify_rows(keypoint_shape)
        classes = self.values[self.starts]
        builder.drop_objects(
            classes % 1 != 0, "unknown class", lambda row: f"has class {classes[row]:g}, not an integer"
        )

        scales = builder.sizes[:, ::-1][builder.image_indices]
        xywh = self.get_columns(has_box, 1, 5)
        boxes, max_coordinates = np.zeros((row_count, 4), np.float32), np.zeros(row_count)
        boxes[has_box] = np.hstack([(xywh[:, :2] + half * xywh[:, 2:]) * scales[has_box] for half in (-0.5, 0.5)])
        max_coordinates[has_box] = np.maximum(np.maximum(xywh[:, 0], xywh[:, 1]), np.maximum(xywh[:, 2], xywh[:, 3]))
        polygons = keypoints = None
        if is_polygon.any():
            polygons = self.convert_polygons(is_polygon, scales)
            boxes[is_polygon] = compute_polygon_boxes(polygons)[is_polygon]
            max_coordinates[is_polygon] = (boxes[is_polygon, 2:] / scales[is_polygon]).max(axis=1)
        if keypoint_shape:
            keypoint_count, builder.keypoint_dims = keypoint_shape
            keypoints = np.zeros((row_count, keypoint_count, 3), np.float32)
            keypoints[is_pose, :, 2] = 2
            values = self.get_columns(is_pose, 5, 5 + keypoint_count * builder.keypoint_dims)
            keypoints[is_pose, :, : builder.keypoint_dims] = values.reshape(-1, *keypoint_shape)
            if builder.keypoint_dims == 2:  # Without a visibility, `0 0` marks a missing keypoint.
                keypoints[~keypoints[..., :2].any(axis=2)] = 0
            max_keypoints = np.fmax.reduce(keypoints[..., :2], (1, 2), where=keypoints[..., 2:] > 0, initial=0)
            max_coordinates = np.fmax(max_coordinates, max_keypoints)
            keypoints[..., :2] *= scales[:, None]
        self.drop_pixel_rows(max_coordinates)
        classes = np.nan_to_num(classes).clip(-1e15, 1e15).astype(np.int64)
        return Labels(boxes, classes, np.zeros(row_count, bool), keypoints, polygons)

    def convert_polygons(self, mask: Mask, scales: Indices) -> Polygons:
        vertex_counts = (self.lengths[mask] - 1) // 2
        boundaries = np.zeros(len(self.values) + 1, np.int8)
        boundaries[self.starts[mask] + 1], boundaries[self.starts[mask] + 1 + 2 * vertex_counts] = 1, -1
        points = self.values[boundaries.cumsum(dtype=np.int8)[:-1].view(bool)].reshape(-1, 2)
        points *= scales[mask].astype(np.float32).repeat(vertex_counts, axis=0)
        return Ragged(Ragged(points.astype(np.float32), compute_offsets(vertex_counts)), compute_offsets(mask))

    def drop_pixel_rows(self, max_coordinates: NDArray[np.float64]) -> None:
        """Drop the rows that are in pixels, or refuse the split if most rows are."""
        builder = self.builder
        in_pixels = (max_coordinates > _MAX_NORMALIZED_COORDINATE) & builder.keep_mask
        if in_pixels.sum() * 2 > builder.keep_mask.sum():
            file, line, _ = builder.get_origin(int(in_pixels.argmax()))
            cause = (
                f"this and most other rows ({in_pixels.sum():,} of {builder.keep_mask.sum():,}) are in pixels, but "
                "YOLO labels are normalized; divide x and width by the image width, and y and height by its height"
            )
            raise FileError(file, cause, line)
        builder.drop_objects(
            in_pixels,
            "pixel coordinates",
            lambda row: f"has the coordinate {max_coordinates[row]:g}, which is not from 0 to 1",
        )
