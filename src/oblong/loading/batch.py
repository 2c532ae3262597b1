"""The batch that a loader yields."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from oblong.array_types import Array
from oblong.geometry.boxes import convert_to_yolo_boxes
from oblong.geometry.labels import LabelTable
from oblong.geometry.placement import Placement
from oblong.geometry.placement_table import PlacementTable
from oblong.geometry.ragged import Indices
from oblong.geometry.sizing import Size, Sizes
from oblong.notebook import PNG_RENDERERS


@dataclass(eq=False, repr=False)
class Batch:
    """B images with one canvas size. The caller may keep and modify all of it.

    Attributes:
        images: (B, C, H, W), RGB.
        indices: (B,) dataset index of each planned image.
        labels: `labels[k]` is the `Labels` of image k in canvas pixels. `labels.values` concatenates all of them.
        semantic: (B, H, W) class ids, with 255 for ignored pixels, or None if the dataset has no semantic masks.
        names: The name of each class id.
        image_classes: (B,) class id of each planned image, or None if the dataset has none.
    """

    images: Array
    indices: Indices
    labels: LabelTable
    semantic: NDArray[np.uint8] | None
    names: list[str]
    image_classes: Indices | None = None
    _placement_table: PlacementTable = field(kw_only=True)
    _source_sizes: Sizes = field(kw_only=True)
    _is_mixed: NDArray[np.bool_] = field(kw_only=True)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def canvas(self) -> Size:
        """The (height, width) of the images."""
        return self.images.shape[2], self.images.shape[3]

    @cached_property
    def placements(self) -> list[Placement | None]:
        """The transform from each source image to its canvas, or None where several images were mixed."""
        table, sizes = self._placement_table, self._source_sizes.tolist()
        matrices = table.matrices[table.layers.searchsorted(np.arange(len(sizes)))]
        return [
            None if is_mixed else Placement.from_matrix(matrix, size, self.canvas)
            for matrix, size, is_mixed in zip(matrices, sizes, self._is_mixed[: len(sizes)].tolist(), strict=True)
        ]

    def yolo_targets(self) -> NDArray[np.float32]:
        """Return (N, 6): batch row, class id, and normalized center x, center y, width and height, without crowds."""
        instances = self.labels.values
        targets = np.empty((len(instances), 6), np.float32)
        targets[:, 0], targets[:, 1] = self.labels.row_indices, instances.classes
        targets[:, 2:] = convert_to_yolo_boxes(instances.boxes, self.canvas)
        return targets[~instances.crowd]

    def _repr_png_(self) -> bytes:
        return PNG_RENDERERS["batch"](self)

    def __repr__(self) -> str:
        return f"<Batch: {len(self)} images of {self.canvas[0]} x {self.canvas[1]}, {len(self.labels.values)} objects>"
