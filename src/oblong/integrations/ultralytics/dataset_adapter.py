"""One split of a dataset, with the attributes and the batch dictionary that Ultralytics expects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from oblong.array_types import Array
from oblong.augmentation.canvas_labels import filter_instances
from oblong.augmentation.config import Augment
from oblong.datasets import Dataset
from oblong.geometry.boxes import convert_to_yolo_boxes
from oblong.geometry.placement_table import PlacementTable
from oblong.geometry.sizing import Size
from oblong.integrations.ultralytics.tasks import Task
from oblong.loading.batch import Batch

type BatchDict = dict[str, Any]  # Ultralytics' own type: tensors, and lists with one entry for each image


@dataclass(frozen=True, eq=False)
class DatasetAdapter:
    """Replaces Ultralytics' `YOLODataset`.

    Attributes:
        dataset: The selected images, with the label columns that `task` uses.
        task: Builds the targets of a batch.
        swaps_red_blue: Whether channels 0 and 2 are exchanged; see `needs_red_blue_swap`.
        canvas_count: The number of training canvases in an epoch, if it is not the number of images.
        loss_crop_side: If it is not 0, a batch's "crops" has a crop of each image, for the validation loss.
    """

    dataset: Dataset
    task: Task
    swaps_red_blue: bool = False
    canvas_count: int | None = None
    loss_crop_side: int = 0

    def __len__(self) -> int:
        return self.canvas_count or len(self.dataset)

    @cached_property
    def im_files(self) -> list[str]:
        return [str(path) for path in self.dataset.paths]

    @cached_property
    def labels(self) -> list[dict[str, Array | Size]]:
        table, sizes = self.dataset.labels, self.dataset.sizes
        classes = np.split(table.values.classes.astype(np.float32)[:, None], table.offsets[1:-1])
        boxes = np.split(convert_to_yolo_boxes(table.values.boxes, sizes[table.row_indices]), table.offsets[1:-1])
        rows = zip(classes, boxes, sizes.tolist(), strict=True)
        return [{"cls": cls, "bboxes": bboxes, "shape": tuple(size)} for cls, bboxes, size in rows]

    def convert_batch(self, batch: Batch) -> BatchDict:
        """Return `batch` as the dictionary of Ultralytics' losses and validators. This runs on the loader's threads."""
        if self.swaps_red_blue:
            batch.images[:, [0, 2]] = batch.images[:, [2, 0]]
        result: BatchDict = {
            **self._build_tensors(batch),
            "im_file": [self.im_files[index] for index in batch.indices.tolist()],
            "ori_shape": list(map(tuple, self.dataset.sizes[batch.indices].tolist())),
            "resized_shape": [batch.canvas] * len(batch),
        }
        if not self.task.is_training:
            matrices = [placement.matrix for placement in batch.placements if placement]
            result["ratio_pad"] = [((y[1], x[0]), (int(x[2]), int(y[2]))) for x, y, _ in matrices]
        if self.loss_crop_side:
            result["crops"] = self._build_tensors(_crop_batch(batch, self.loss_crop_side))
        return result

    def _build_tensors(self, batch: Batch) -> BatchDict:
        arrays = {"img": batch.images} | self.task.build_targets(batch)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _crop_batch(batch: Batch, side: int) -> Batch:
    """Return a crop of at most `side` pixels from each image: around its first object, or else at its center."""
    height, width = canvas = min(side, batch.canvas[0]), min(side, batch.canvas[1])
    table, rows, extent = batch.labels, np.arange(len(batch)), np.flip(batch.canvas)
    centers, has_objects = np.tile(extent / 2, (len(batch), 1)), table.lengths > 0
    centers[has_objects] = table.values.boxes[table.offsets[:-1][has_objects]].reshape(-1, 2, 2).mean(1)
    canvas_extent = np.array([width, height])
    origins = (centers - canvas_extent / 2).clip(0, extent - canvas_extent).astype(np.int64)
    matrices = np.tile(np.eye(3), (len(batch), 1, 1))
    matrices[:, :2, 2] = -origins
    placements = PlacementTable(
        rows, rows, matrices, np.hstack([origins, origins + canvas_extent], dtype=float), canvas
    )
    labels, visible_fractions = placements.transform_labels(table.values, table.row_indices, None)

    def crop_images(images: Array) -> Array:
        return np.stack(
            [image[..., y : y + height, x : x + width] for image, (x, y) in zip(images, origins, strict=True)]
        )

    return replace(
        batch,
        images=crop_images(batch.images),
        labels=filter_instances(labels, visible_fractions, table.row_indices, len(batch), Augment()),
        semantic=None if batch.semantic is None else crop_images(batch.semantic),
    )
