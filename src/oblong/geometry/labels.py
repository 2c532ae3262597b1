"""Per-instance annotations in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oblong.errors import OptionError
from oblong.geometry.ragged import Polygons, Ragged, concatenate
lazy from oblong.geometry import rasterization, rle
lazy from oblong.geometry.boxes import compute_box_corners, fit_oriented_boxes

type Float32Array = NDArray[np.float32]

EMPTY_POINTS: Float32Array = np.zeros((0, 2), np.float32)
EMPTY_PARTS: Ragged[Float32Array] = Ragged.from_rows([], EMPTY_POINTS)
EMPTY_BYTES = np.zeros(0, np.uint8)


@dataclass(frozen=True, slots=True, eq=False)
class Labels:
    """The annotations of N objects, from one image or concatenated from many. `Labels.of` builds one from lists.

    Attributes:
        boxes: (N, 4) float32 `x1, y1, x2, y2` in pixels.
        classes: (N,) int64 class ids.
        crowd: (N,) bool. A crowd is a region with many objects, and is never a training target.
        keypoints: (N, K, 3) float32 `x, y, visibility`, or None. Visibility 0 means absent.
        polygons: `polygons[i][j]` is part j of object i as (P, 2) float32, or None. An object is the union of its
            parts, and may have none. An oriented box is a polygon with four corners.
        rles: `rles[i]` is the RLE mask of object i in the format of `rle.pack` (empty if it has none), or None.
        angles: (N,) float32 radians, or None. If set, an oriented box keeps its direction when it is clipped.
    """

    boxes: Float32Array
    classes: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    keypoints: Float32Array | None = None
    polygons: Polygons | None = None
    rles: Ragged[NDArray[np.uint8]] | None = None
    angles: Float32Array | None = None

    @classmethod
    def of(
        cls,
        boxes: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        *,
        crowd: ArrayLike | None = None,
        keypoints: ArrayLike | None = None,
        polygons: Sequence[Sequence[ArrayLike]] | None = None,
        masks: ArrayLike | None = None,
    ) -> Labels:
        """Build the labels of one image.

        Args:
            boxes: (N, 4) `x1, y1, x2, y2` in pixels. The default is the bounds of `masks` or `polygons`.
            classes: (N,) integer class ids. The default is 0.
            crowd: (N,) bool crowd flags. The default is False.
            keypoints: (N, K, 3) `x, y, visibility`, or (N, K, 2) with `0, 0` for a missing keypoint.
            polygons: For each object, a list of parts, each as (P, 2) points or a flat list.
            masks: (N, H, W) binary masks of the image's size.
        """
        packed_polygons = rles = keypoint_array = None
        if polygons is not None:
            parts = [
                [np.asarray(part, np.float32).reshape(-1, 2) for part in object_parts] for object_parts in polygons
            ]
            packed_polygons = Ragged.from_rows(
                [Ragged.from_rows(object_parts, EMPTY_POINTS) for object_parts in parts], EMPTY_PARTS
            )
        if masks is not None:
            rles = Ragged.from_rows([rle.pack(rle.encode(mask)) for mask in np.asarray(masks)], EMPTY_BYTES)
        if boxes is None:
            all_polygons = packed_polygons if rles is None else rle.convert_to_polygons(rles, packed_polygons)
            boxes = [] if all_polygons is None else compute_polygon_boxes(all_polygons)
        boxes = np.asarray(boxes, np.float32)
        if boxes.size and (boxes.ndim > 2 or boxes.shape[-1] != 4):
            raise OptionError(f"boxes must have the shape (N, 4), not {boxes.shape}.")
        boxes = boxes.reshape(-1, 4)
        class_ids = np.zeros(len(boxes)) if classes is None else np.asarray(classes).reshape(-1)
        if class_ids.dtype.kind not in "iuf" or not (np.isfinite(class_ids).all() and (class_ids % 1 == 0).all()):
            raise OptionError(f"classes must be integers, not {classes!r}.")
        if keypoints is not None and np.ndim(keypoints) > 1:
            keypoint_array = np.asarray(keypoints, np.float32)
            if keypoint_array.ndim != 3 or keypoint_array.shape[2] not in (2, 3):
                raise OptionError(f"keypoints must have the shape (N, K, 2) or (N, K, 3), not {keypoint_array.shape}.")
            if keypoint_array.shape[2] == 2:
                visibility = 2 * keypoint_array.any(2, keepdims=True)
                keypoint_array = np.concatenate([keypoint_array, visibility], 2, dtype=np.float32)
        is_crowd = np.zeros(len(boxes), bool) if crowd is None else np.asarray(crowd, bool).reshape(-1)
        labels = cls(boxes, class_ids.astype(np.int64), is_crowd, keypoint_array, packed_polygons, rles)
        for field, column in zip(fields(cls), labels._get_columns(), strict=True):
            if column is not None and len(column) != len(boxes):
                raise OptionError(f"There are {len(boxes)} boxes but {len(column)} entries in {field.name}.")
        return labels

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Any) -> Labels:
        """Return the objects selected by an integer, a slice, a boolean mask or an index array."""
        if isinstance(rows, int | np.integer):
            rows = [rows]
        # `take` is several times faster than indexing, and this runs under the GIL for every batch.
        is_index_array = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"
        columns: list[Any] = [
            column.take(rows, 0)
            if is_index_array and isinstance(column, np.ndarray)
            else None
            if column is None
            else column[rows]
            for column in self._get_columns()
        ]
        return Labels(*columns)

    @staticmethod
    def concatenate(parts: Sequence[Labels]) -> Labels:
        """Concatenate `parts`. A column that only some parts have is blank for the others."""
        columns: list[Any] = []
        for column in zip(*[part._get_columns() for part in parts], strict=True):
            template = next((entry for entry in column if entry is not None), None)
            if template is not None:
                pairs = zip(column, parts, strict=True)
                template = concatenate(
                    [_make_blank_column(template, len(part)) if entry is None else entry for entry, part in pairs]
                )
            columns.append(template)
        return Labels(*columns)

    def get_polygons(self) -> Polygons | None:
        """Return each object's polygons, or None. RLE masks are traced exactly along the pixel edges."""
        return self.polygons if self.rles is None else rle.convert_to_polygons(self.rles, self.polygons)

    def get_polygons_or_boxes(self) -> Polygons:
        """Return `get_polygons()`, with the box corners for an object that has no polygon."""
        polygons, rows = self.get_polygons(), np.arange(len(self) + 1)
        if polygons is not None and polygons.lengths.all():
            return polygons
        corners: Polygons = Ragged(Ragged(compute_box_corners(self.boxes).reshape(-1, 2), rows * 4), rows)
        if polygons is None:
            return corners
        return Ragged.concatenate([polygons, corners])[rows[:-1] + len(self) * (polygons.lengths == 0)]

    def masks(self, size: tuple[int, int], stride: float = 1) -> NDArray[np.uint8]:
        """Return (N, height, width) uint8 masks of 0 and 1. An object without a polygon or mask fills its box.

        Args:
            size: The (height, width) of the masks, in cells.
            stride: The side of one cell, in pixels.
        """
        return rasterization.rasterize_masks(self.get_polygons_or_boxes(), size, stride)

    def oriented_boxes(self) -> Float32Array:
        """Return (N, 5) center x, center y, long side, short side and angle of the rectangle around each object.

        The angle is that of the long side, in radians from -pi/4 up to 3pi/4, clockwise on the screen.
        """
        return fit_oriented_boxes(self.get_polygons_or_boxes(), self.angles)

    def _get_columns(self) -> tuple[Any, ...]:
        return self.boxes, self.classes, self.crowd, self.keypoints, self.polygons, self.rles, self.angles


type LabelTable = Ragged[Labels]
"""The labels of many images: `table[i]` belongs to image i, and `table.values` is their concatenation."""

EMPTY_LABELS = Labels.of()


def compute_polygon_boxes(polygons: Polygons) -> Float32Array:
    """Return the (N, 4) bounding box of each object's points, or zeros for an object without points."""
    points, offsets = polygons.values.values, polygons.values.offsets[polygons.offsets]
    has_points = offsets[1:] > offsets[:-1]
    boxes = np.zeros((len(polygons), 4), np.float32)
    boxes[has_points, :2] = np.minimum.reduceat(points, offsets[:-1][has_points])
    boxes[has_points, 2:] = np.maximum.reduceat(points, offsets[:-1][has_points])
    return boxes


def _make_blank_column(template: Any, count: int) -> Any:
    if isinstance(template, Ragged):
        return Ragged(template.values[:0], np.zeros(count + 1, np.int64))
    return np.zeros((count, *template.shape[1:]), template.dtype)
