"""For each Ultralytics task: the labels that it requires, its batch targets and its validation plan."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from oblong.array_types import Array
from oblong.augmentation.recipe import Recipe
from oblong.datasets import Dataset
from oblong.errors import DatasetError
from oblong.geometry.boxes import convert_to_yolo_boxes
from oblong.geometry.labels import Labels, LabelTable
from oblong.geometry.ragged import Ragged
from oblong.geometry.sizing import Fit, Size, Sizes, Sizing, SourceSizing
from oblong.integrations.ultralytics.mask_targets import build_mask_targets
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.loading.batch import Batch
from oblong.planning.plan import EvaluationPlan

PADDING_VALUE = 114 / 255  # the padding color in Ultralytics' preprocessed images
_TWO_TILE_RECIPE = Recipe(tiles=2)  # with more tiles, mask and keypoint mAP fall below stock's; see docs/accuracy.md


@dataclass(frozen=True)
class ValidationLayout:
    """The settings that determine the canvases of a validation.

    Attributes:
        size: The long side in pixels, or a fixed (height, width).
        stride: The model's stride.
        batch_size: The number of images in a batch of one rank.
        world_size: The number of ranks.
        is_rectangular: False puts all images on squares of the long side `size`, as `rect=False` does.
        group_size: The `batch` of the `yolo val` call to reproduce, since its batches determine its canvases.
        options: The options of the model's training. With `crop`, they can replace `size`, and they shrink the batch.
    """

    size: int | Size
    stride: int
    batch_size: int
    world_size: int = 1
    is_rectangular: bool = True
    group_size: int = 16
    options: TrainerOptions = field(default_factory=TrainerOptions)


@dataclass(frozen=True)
class Task:
    """Box detection on one split. The other tasks subclass it.

    Attributes:
        args: The run's Ultralytics settings.
        is_training: Whether the split is the training set.
        keypoint_count: The number of keypoints of an instance, or 0.
        rules_version: 1 selects the training labels of oblong 0.1.0.
    """

    name: ClassVar[str] = "detect"
    model_family: ClassVar[str] = "YOLO"
    default_recipe: ClassVar[Recipe | None] = Recipe()
    fixed_size_fit: ClassVar[Fit] = "pad"  # how the model's predictor fits an image to a fixed (height, width)
    supports_crop: ClassVar[bool] = True
    has_short_run_defaults: ClassVar[bool] = True  # see short_runs.py; False where their effect is unmeasured
    validation_margin: ClassVar[float] = 0.5  # what `yolo val` adds to each side of a canvas, in strides

    args: SimpleNamespace
    is_training: bool
    keypoint_count: int = 0
    rules_version: int = 2

    def select_labels(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with `classes` and `single_cls` applied, and with only the labels that the task uses."""
        args, labels = self.args, dataset.labels.values
        is_kept = ~labels.crowd
        if args.classes is not None:
            is_kept &= np.isin(labels.classes, args.classes)
        table = dataset.labels.filter_values(is_kept)
        if self.is_training and not len(table.values):
            raise DatasetError(
                f"{dataset.source}: the training set has no labeled instance with classes={args.classes} and "
                f"fraction={args.fraction}. Add labels, or change these settings."
            )
        labels = self.select_columns(table.values, dataset) if len(table.values) else table.values
        if args.single_cls:
            labels = replace(labels, classes=np.zeros_like(labels.classes))
            dataset = replace(dataset, names=["item"], category_ids=None)
        return replace(dataset, labels=Ragged(labels, table.offsets), semantic_paths=None)

    def select_columns(self, labels: Labels, dataset: Dataset) -> Labels:
        """Return the columns of the non-empty `labels` that the task uses, or raise an error that names `dataset`."""
        # These augmentations use an instance's polygon: to fit a tight box after a rotation, or to cut it out.
        settings = ("degrees", "shear", "perspective", "copy_paste", "augmentations")
        if self.is_training and self.rules_version > 1 and any(getattr(self.args, name, None) for name in settings):
            return replace(labels, keypoints=None)
        return Labels(labels.boxes, labels.classes, labels.crowd)

    def build_targets(self, batch: Batch) -> dict[str, Array]:
        """Return the label arrays of Ultralytics' batch dictionary."""
        return _build_box_targets(batch.labels, batch.canvas)

    def build_validation_plan(self, sizes: Sizes, layout: ValidationLayout) -> EvaluationPlan:
        """Return a plan that gives images of the (N, 2) `sizes` their canvases of `yolo val`."""
        sizing, canvases = self._compute_validation_canvases(sizes, layout)
        batch_size = layout.batch_size
        if layout.options.crop:  # no more pixels than a batch of crops
            batch_size = min(
                max(batch_size * layout.options.crop_side**2 // int(canvases.prod(1).max()), 1), batch_size
            )
        return EvaluationPlan(sizes, sizing, batch_size, layout.world_size, canvases)

    def _compute_validation_canvases(self, sizes: Sizes, layout: ValidationLayout) -> tuple[Sizing, Sizes]:
        size, stride = layout.size, layout.stride
        if scale := layout.options.inference_scale:
            sizing = SourceSizing(stride=stride, factor=scale, is_aligned=True)
            cell_counts = np.ceil(sizing.compute_resized_sizes(sizes) / stride + self.validation_margin)
            return sizing, cell_counts.astype(np.int64) * stride
        if isinstance(size, tuple):
            return Sizing(size, stride, fit=self.fixed_size_fit), np.full_like(sizes, size)
        canvases = np.full_like(sizes, size)
        if layout.is_rectangular:
            ratios = sizes[:, 0] / sizes[:, 1]
            order = ratios.argsort()
            starts = np.arange(0, len(sizes), layout.group_size)
            min_ratios, max_ratios = (extreme.reduceat(ratios[order], starts) for extreme in (np.minimum, np.maximum))
            fractions = np.minimum(np.column_stack([max_ratios, 1 / min_ratios]), 1)
            group_canvases = np.ceil(fractions * size / stride + self.validation_margin) * stride
            canvases[order] = group_canvases[np.arange(len(sizes)) // layout.group_size]
        return _CeilSizing(size, stride), canvases

    def select_export_size(self, sizes: Sizes, size: int | Size, stride: int) -> Size | None:
        """Return the (height, width) to export a model at that trained on `sizes` at `size`, or None for a square."""
        return size if isinstance(size, tuple) else None


class SegmentationTask(Task):
    name = "segment"
    has_short_run_defaults = False
    default_recipe = _TWO_TILE_RECIPE

    def select_columns(self, labels: Labels, dataset: Dataset) -> Labels:
        return require_polygons(labels, dataset, self.name, len(labels))

    def build_targets(self, batch: Batch) -> dict[str, Array]:
        labels, masks, class_maps = build_mask_targets(
            batch.labels, batch.canvas, self.args.mask_ratio, self.args.overlap_mask, self.is_training
        )
        return _build_box_targets(labels, batch.canvas) | {"masks": masks, "sem_masks": class_maps}


class PoseTask(Task):
    name = "pose"
    has_short_run_defaults = False
    default_recipe = _TWO_TILE_RECIPE

    def select_columns(self, labels: Labels, dataset: Dataset) -> Labels:
        if labels.keypoints is None:
            raise DatasetError(f"{dataset.source}: task='pose' needs keypoints, but found none. Use a detection model.")
        return replace(super().select_columns(labels, dataset), keypoints=labels.keypoints)

    def build_targets(self, batch: Batch) -> dict[str, Array]:
        labels = batch.labels.values
        keypoints = labels.keypoints if len(labels) else np.zeros((0, self.keypoint_count, 3), np.float32)
        return super().build_targets(batch) | {"keypoints": keypoints / np.array([*batch.canvas[::-1], 1], np.float32)}


class OBBTask(Task):
    name = "obb"
    has_short_run_defaults = False

    def select_columns(self, labels: Labels, dataset: Dataset) -> Labels:
        labels = require_polygons(labels, dataset, self.name, 1)
        return replace(labels, angles=labels.oriented_boxes()[:, 4]) if self.is_training else labels

    def build_targets(self, batch: Batch) -> dict[str, Array]:
        scale = np.array([*batch.canvas[::-1] * 2, 1], np.float32)
        return super().build_targets(batch) | {"bboxes": batch.labels.values.oriented_boxes() / scale}


class _CeilSizing(Sizing):
    """Ultralytics' datasets round the short side up, whereas its predictor rounds to the nearest integer."""

    def compute_sizes(self, height: Array, width: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        factor = self.size / np.maximum(height, width)
        resized = np.minimum(np.ceil(height * factor), self.size), np.minimum(np.ceil(width * factor), self.size)
        return resized, super().compute_sizes(height, width)[1]


def _build_box_targets(labels: LabelTable, canvas: Size) -> dict[str, Array]:
    return {
        "batch_idx": labels.row_indices.astype(np.float32),
        "cls": labels.values.classes.astype(np.float32)[:, None],
        "bboxes": convert_to_yolo_boxes(labels.values.boxes, canvas),
    }


def require_polygons(labels: Labels, dataset: Dataset, task_name: str, min_count: int) -> Labels:
    """Return `labels` without keypoints, if at least `min_count` instances have a polygon or an RLE mask."""
    count = np.count_nonzero(sum(column.lengths for column in (labels.polygons, labels.rles) if column is not None))
    if count < min_count:
        raise DatasetError(
            f"{dataset.source}: task={task_name!r} needs polygons or masks, but {len(labels) - count} of {len(labels)} "
            "instances have only a box. Add their polygons, or use a detection model."
        )
    return replace(labels, keypoints=None)
