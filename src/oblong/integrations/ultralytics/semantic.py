"""Semantic segmentation, from class masks or from polygons."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from torch import Tensor, as_tensor
from ultralytics.data.utils import polygons2masks_overlap
from ultralytics.models.yolo import semantic

from oblong.array_types import Array
from oblong.datasets import Dataset
from oblong.errors import DatasetError, OptionError
from oblong.integrations.ultralytics.dataset_adapter import BatchDict
from oblong.integrations.ultralytics.tasks import Task, require_polygons
from oblong.integrations.ultralytics.trainer_mixin import TrainerMixin
from oblong.integrations.ultralytics.validator_mixin import ValidatorMixin
from oblong.io.files import get_cache_directory, write_atomic
from oblong.io.semantic_masks import IGNORE_INDEX, read_semantic_mask
from oblong.loading.batch import Batch
from oblong.planning.resume_state import compute_digest

_IDENTITY = np.arange(256, dtype=np.uint8)


class SemanticTask(Task):
    """Masks that polygons, `label_mapping` or `classes` define are written to oblong's cache directory once.

    They must exist before rendering, since afterwards the padding could not be told from a stored value of 255.
    """

    name = "semantic"
    has_short_run_defaults = False
    default_recipe = None  # a recipe selects tiles around instances
    validation_margin = 0

    def select_labels(self, dataset: Dataset) -> Dataset:
        if self.args.single_cls:
            raise OptionError("task='semantic' does not support single_cls=True. Use a dataset with one class.")
        if dataset.semantic_paths is None:
            return self._rasterize_polygons(dataset)
        dataset = dataset.subset([path is not None for path in dataset.semantic_paths])
        if not dataset.names:
            raise DatasetError(f"{dataset.source}: task='semantic' needs class names. Add `names:` to a data.yaml.")
        paths = _list_mask_paths(dataset)
        lookup = self._build_class_filter(len(dataset.names))[_build_mapping_lookup(dataset.settings)]
        if not np.array_equal(lookup, _IDENTITY):
            stamps = [f"{path} {(stat := path.stat()).st_size} {stat.st_ctime_ns} {stat.st_mtime_ns}" for path in paths]
            keys = [compute_digest(os.fsencode(stamp), lookup) for stamp in stamps]
            dataset = replace(
                dataset, semantic_paths=_cache_masks(keys, lambda i: lookup[read_semantic_mask(paths[i])])
            )
        return dataset

    def build_targets(self, batch: Batch) -> dict[str, Array]:
        assert batch.semantic is not None
        return {"semantic_mask": batch.semantic.astype(np.int32)}

    def _rasterize_polygons(self, dataset: Dataset) -> Dataset:
        """As in Ultralytics, one class is 1 on a background of 0, and several classes get a last class "background"."""
        table, is_binary = dataset.labels, len(dataset.names) == 1
        require_polygons(table.values, dataset, self.name, max(len(table.values), self.is_training))
        if len(dataset.names) >= IGNORE_INDEX:
            raise DatasetError(f"{dataset.source}: task='semantic' supports 254 classes, but got {len(dataset.names)}.")
        background_id = 0 if is_binary else len(dataset.names)
        lookup = self._build_class_filter(len(dataset.names))
        lookup[background_id] = background_id

        def list_parts(index: int) -> tuple[list[Array], Array]:
            labels = table[index]
            polygons = labels.get_polygons_or_boxes()
            return list(polygons.values), lookup[labels.classes.repeat(polygons.lengths) + is_binary]

        def compute_key(index: int) -> str:
            parts, class_ids = list_parts(index)
            lengths = np.array([background_id, *dataset.sizes[index], *map(len, parts)])
            return compute_digest(lengths, class_ids, *parts)

        def rasterize(index: int) -> Array:
            parts, class_ids = list_parts(index)
            if not parts:
                return np.full(dataset.sizes[index], background_id, np.uint8)
            part_map, order = polygons2masks_overlap(tuple(dataset.sizes[index]), parts)
            return np.append(background_id, class_ids[order]).astype(np.uint8)[part_map]

        paths = _cache_masks(list(map(compute_key, range(len(dataset)))), rasterize)
        names = dataset.names if is_binary else [*dataset.names, "background"]
        return replace(dataset, semantic_paths=paths, names=names, category_ids=None)

    def _build_class_filter(self, class_count: int) -> Array:
        """Return the (256,) lookup table that ignores the classes outside the setting `classes`."""
        if self.args.classes is None or class_count == 1:
            return _IDENTITY.copy()
        return np.where(np.isin(_IDENTITY, self.args.classes), _IDENTITY, IGNORE_INDEX).astype(np.uint8)


class SemanticSegmentationValidator(ValidatorMixin, semantic.SemanticSegmentationValidator):
    task_class = SemanticTask

    def save_pred_masks(self, predictions: Tensor, batch: BatchDict) -> None:
        """Write the ids that the dataset has before its `label_mapping`."""
        inverse = _IDENTITY.copy()
        for source_id, class_id in _parse_label_mapping(self.data).items():
            inverse[class_id] = source_id % 256
        super().save_pred_masks(as_tensor(inverse)[predictions.long().cpu()], batch)


class SemanticSegmentationTrainer(TrainerMixin, semantic.SemanticSegmentationTrainer):
    task_class = SemanticTask
    validator_class = SemanticSegmentationValidator

    def get_class_counts(self, max_masks: int | None = None) -> Array:
        """Return the pixel count of each class, in at most `max_masks` evenly spaced training masks."""
        paths, class_count = _list_mask_paths(self.train_loader.dataset.dataset), self.data["nc"]
        indices = np.linspace(0, len(paths) - 1, min(max_masks or len(paths), len(paths))).astype(int)
        counts = np.zeros(256, np.float32)
        for index in indices:
            counts += np.bincount(read_semantic_mask(paths[index]).ravel(), minlength=256)
        return counts[1:2] if class_count == 1 else counts[:class_count]


def _list_mask_paths(dataset: Dataset) -> list[Path]:
    return [path for path in dataset.semantic_paths or () if path]


def _parse_label_mapping(settings: Mapping[str, object]) -> dict[int, int]:
    mapping = settings.get("label_mapping") or {}
    if isinstance(mapping, dict):
        mapping = {key: IGNORE_INDEX if value in (None, "ignore_label") else value for key, value in mapping.items()}
        if all(isinstance(key, int) and value in range(256) for key, value in mapping.items()):
            return mapping
    raise DatasetError(f"label_mapping must map integers to 0 to 255 or to ignore_label, but is {mapping!r}.")


def _build_mapping_lookup(settings: Mapping[str, object]) -> Array:
    mapping = _parse_label_mapping(settings)
    return np.array([mapping.get(value, value) for value in range(256)], np.uint8)


def _cache_masks(keys: list[str], build_mask: Callable[[int], Array]) -> list[Path]:
    """Return a PNG file for each of `keys`. A missing one is written from `build_mask(index)`."""
    paths = [get_cache_directory() / "class_masks" / f"{key}.png" for key in keys]
    missing_indices = {path: index for index, path in enumerate(paths) if not path.exists()}

    def write_mask(index: int) -> None:
        write_atomic(paths[index], cv2.imencode(".png", build_mask(index))[1].tobytes())

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_mask, missing_indices.values()))
    return paths
