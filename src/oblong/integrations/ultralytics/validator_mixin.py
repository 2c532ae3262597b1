"""The hooks through which an Ultralytics validator reads oblong's datasets and batches."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from ultralytics.cfg import cfg2dict, get_cfg
from ultralytics.data.converter import coco80_to_coco91_class
from ultralytics.utils import LOGGER
from ultralytics.utils.checks import check_imgsz

from oblong.datasets import Dataset, open_dataset
from oblong.datasets.discovery import discover_splits
from oblong.errors import OptionError, quote_value
from oblong.geometry.labels import LabelTable
from oblong.geometry.ragged import Ragged
from oblong.integrations.ultralytics.acceleration.hooks import log_on_main_rank
from oblong.integrations.ultralytics.channels import set_channel_count
from oblong.integrations.ultralytics.crops.validation import CropValidatorMixin
from oblong.integrations.ultralytics.data_selection import (
    format_label_counts,
    open_run_splits,
    select_subset,
    summarize_splits,
)
from oblong.integrations.ultralytics.data_source import (
    build_data_config,
    get_base_directories,
    resolve_data_source,
    use_temporary_data_yaml,
)
from oblong.integrations.ultralytics.dataloader_adapter import DataLoaderAdapter
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.settings import (
    format_unclassified_settings,
    get_fixed_size,
    get_loader_settings,
)
from oblong.integrations.ultralytics.tasks import Task, ValidationLayout
from oblong.io.value_range import ValueRange
from oblong.loading.loader import Loader
from oblong.reports.formatting import format_problem_summary


@dataclass(frozen=True)
class TrainingRun:
    """The oblong run that produced a checkpoint: its options, its `data` and its `seed`."""

    options: TrainerOptions
    data: str
    seed: int


class ValidatorMixin(CropValidatorMixin):
    """Put this before an Ultralytics validator in a class's bases, and set `task_class`.

    Args:
        dataloader, save_dir, args, _callbacks: As in Ultralytics. Without `dataloader`, oblong reads `args.data`.
        run: The run that trained the model, whose validation set is used if `args.data` is its dataset.
        images: The directory of an annotation file's images.
        value_range: As in `Loader`. The default is that of `run`.
    """

    task_class: ClassVar[type[Task]]
    data: Any
    class_map: Any

    def __init__(
        self,
        dataloader: DataLoaderAdapter | None = None,
        save_dir: Path | None = None,
        args: dict[str, object] | SimpleNamespace | None = None,
        _callbacks: object = None,
        run: TrainingRun | None = None,
        images: Path | None = None,
        value_range: ValueRange | None = None,
    ) -> None:
        settings = dict(cfg2dict(args or {}))
        if settings.pop("tile", False) and dataloader is None:  # a trainer's `tile` does not apply to validation
            raise OptionError(f"{type(self).__name__} scores whole images. For tile=, remove validator=.")
        self._fixed_size = get_fixed_size(settings.get("imgsz"))
        if self._fixed_size:
            settings["imgsz"] = max(self._fixed_size)
        super().__init__(dataloader, save_dir, settings, _callbacks)
        self.run = run
        # A single pass gains nothing from a cache.
        changes = {"cache": False, **get_loader_settings(settings), **({"images": images} if images else {})}
        changes |= {} if value_range is None else {"value_range": value_range}
        self.options = (run.options if run else TrainerOptions()).merge(changes)
        self._images = images

    def __call__(self, trainer: object = None, model: object = None) -> dict[str, float]:
        if trainer is not None or self.dataloader is not None:
            return super().__call__(trainer, model)
        for warning in format_unclassified_settings(self.args):
            LOGGER.warning(f"oblong: {warning}")
        self.args.data = resolve_data_source(self.args)
        model_config = getattr(model, "yaml", {})
        self._dataset = set_channel_count(self._open_dataset(), model_config.get("channels"))
        self._keypoint_shape = model_config.get("kpt_shape")
        for line in format_problem_summary(self._dataset.problems):
            log_on_main_rank(line)
        try:
            with use_temporary_data_yaml(self.args, build_data_config({self.args.split: self._dataset})):
                return super().__call__(trainer, model)
        finally:
            if self.dataloader is not None:
                self.dataloader.close()

    def get_dataloader(self, dataset_path: object, batch_size: int) -> Any:
        """Ultralytics calls this outside training, once the model's names, stride and input size are known."""
        if self._keypoint_shape:
            self.data.setdefault("kpt_shape", self._keypoint_shape)  # a split may have no instance
        task = self.task_class(self.args, False, self.data.get("kpt_shape", [0])[0])
        split = select_subset(self._match_model_classes(self._dataset), task, self.options)
        log_on_main_rank(f"{self.args.split}: {format_label_counts(split.dataset)}")
        # For an export with a static shape, Ultralytics has set `imgsz` to that shape.
        size = get_fixed_size(self.args.imgsz) or self._fixed_size or self.args.imgsz
        size = check_imgsz(size, self.stride)
        layout = ValidationLayout(
            get_fixed_size(size) or size,
            int(self.stride),
            batch_size,
            is_rectangular=self.is_rectangular,
            group_size=batch_size,
            options=self.options,
        )
        plan = task.build_validation_plan(split.dataset.sizes, layout)
        loader = Loader(
            split.dataset,
            plan=plan,
            cache=self.options.cache,
            workers=self.options.validation_workers,
            **self.options.pixel_options,
        )
        return DataLoaderAdapter(loader, split, self.device)

    @property
    def is_rectangular(self) -> bool:
        return self.args.rect

    def init_metrics(self, model: Any) -> None:
        """Also apply the ids of a COCO JSON dataset, and select the official scoring for COCO's own file."""
        split = self.dataloader.dataset
        dataset = split.dataset
        if _is_official_coco(dataset):  # Ultralytics recognizes it by the name of its image list
            self.data = self.data | {"path": dataset.source.parents[1], self.args.split: str(Path("coco/val2017.txt"))}
        super().init_metrics(model)
        self._image_ids = dict(zip(split.im_files, dataset.image_ids or (), strict=False))
        if dataset.category_ids and not getattr(self, "is_dota", False):  # DOTA's files number the classes from 1
            # A class that the file lacks gets a negative id, which no category has.
            self.class_map = [-1 - i if id_ is None else id_ for i, id_ in enumerate(dataset.category_ids)]
            if getattr(self, "build_gdict", False):  # the ground truth that Ultralytics scores the predictions against
                self.gdict["categories"] = [{"id": category_id} for category_id in self.class_map]

    def pred_to_json(self, predictions: dict[str, Tensor], image: dict[str, Any]) -> None:
        start = len(self.jdict)
        super().pred_to_json(predictions, image)
        for record in self.jdict[start:]:
            record["image_id"] = self._image_ids.get(image["im_file"], record["image_id"])

    def _open_dataset(self) -> Dataset:
        """Return the validation set of `run` if `args.data` is its dataset, and otherwise the split `args.split`."""
        args, run, base_directories = self.args, self.run, get_base_directories()
        has_val_split = "val" in discover_splits(args.data, self._images, base_directories).splits
        if run and args.split == "val" and (args.data == run.data or not has_val_split):
            splits = open_run_splits(get_cfg(args, {"seed": run.seed}), self.options)
            if args.data == run.data or summarize_splits(splits) == run.options.dataset_summary:  # it may have moved
                log_on_main_rank(splits.note)
                return splits.val
        split = args.split
        if split == "val" and not has_val_split:
            log_on_main_rank(f"{args.data} has no validation split, so all of its images are used.")
            split = "train"
        return open_dataset(
            args.data, split, images=self._images, base_directories=base_directories, extend_classes=args.single_cls
        )

    def _match_model_classes(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the model's class ids: matched by name if the model has all names in use."""
        if self.args.single_cls or self.task_class.name == "semantic":
            return dataset
        labels, names = dataset.labels.values, list(self.names.values())
        model_ids = {name: class_id for class_id, name in enumerate(names)}
        used_names = {dataset.names[class_id] for class_id in np.unique(labels.classes)}
        new_ids = np.arange(len(dataset.names))
        if len(model_ids) == len(names) and used_names <= model_ids.keys():
            new_ids = np.array([model_ids.get(name, len(names)) for name in dataset.names], np.int64)
        elif dataset.name_source != "generated" and (unknown_names := sorted(used_names - model_ids.keys())):
            LOGGER.warning(f"oblong: classes are matched by id, since the model lacks {quote_value(unknown_names)}.")
        if new_ids[labels.classes].max(initial=0) >= len(names):
            LOGGER.warning(f"oblong: the model has {len(names)} classes, so labels of higher class ids are skipped.")
        table: LabelTable = Ragged(replace(labels, classes=new_ids[labels.classes]), dataset.labels.offsets)
        category_ids = dict(zip(new_ids.tolist(), dataset.category_ids or (), strict=False))
        return replace(
            dataset,
            labels=table.filter_values(table.values.classes < len(names)),
            names=names,
            category_ids=dataset.category_ids and list(map(category_ids.get, range(len(names)))),
        )


def _is_official_coco(dataset: Dataset) -> bool:
    """Return whether `dataset` is COCO's val2017 annotation file, with the ids that Ultralytics assumes for it."""
    if not (dataset.source and dataset.image_ids and dataset.category_ids):
        return False
    return (
        any(dataset.source.match(f"annotations/{name}_val2017.json") for name in ("instances", "person_keypoints"))
        and dataset.category_ids == coco80_to_coco91_class()[: len(dataset.category_ids)]
        and all(path.stem == f"{id_:0>12}" for path, id_ in zip(dataset.paths, dataset.image_ids, strict=True))
    )
