"""The hooks through which an Ultralytics trainer reads oblong's datasets and batches."""

import json
import os
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self
from unittest.mock import patch

from ultralytics.engine import trainer as trainer_module
from ultralytics.nn.tasks import load_checkpoint, yaml_model_load
from ultralytics.utils import DEFAULT_CFG, DEFAULT_CFG_DICT, LOGGER, RANK
from ultralytics.utils.torch_utils import unwrap_model

from oblong.errors import OptionError
from oblong.geometry.sizing import round_up
from oblong.integrations.ultralytics import checkpoints, data_selection
from oblong.integrations.ultralytics.acceleration.cpu_mixin import CpuMixin
from oblong.integrations.ultralytics.acceleration.graph_mixin import GraphMixin
from oblong.integrations.ultralytics.acceleration.hooks import log_on_main_rank
from oblong.integrations.ultralytics.crops.settings import resolve_crop_options
from oblong.integrations.ultralytics.data_source import build_data_config, resolve_data_source, use_temporary_data_yaml
from oblong.integrations.ultralytics.dataloader_adapter import DataLoaderAdapter
from oblong.integrations.ultralytics.l1_loss import use_square_l1_normalization
from oblong.integrations.ultralytics.loader_mixin import LoaderMixin
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.settings import (
    Settings,
    format_unclassified_settings,
    get_fixed_size,
    get_loader_settings,
)
from oblong.integrations.ultralytics.short_runs import ShortRunMixin
from oblong.integrations.ultralytics.validator_mixin import TrainingRun, ValidatorMixin

_LAUNCH_VARIABLE = "OBLONG_LAUNCH_OPTIONS"  # the options that the ranks cannot derive from the launcher's settings
_FAMILIES_BY_HEAD_PREFIX = frozendict(RTDETR="RT-DETR", World="YOLO-World", YOLOE="YOLOE")
_MIN_STRIDE = 32  # Ultralytics rounds `imgsz` up to at least this
_USE_YOLO_CLASS = "Remove trainer=, and use `from oblong.integrations.ultralytics import YOLO`."


class TrainerMixin(LoaderMixin, ShortRunMixin, GraphMixin, CpuMixin):
    """Put this before an Ultralytics trainer in a class's bases.

    Attributes:
        task_class: Selects the labels and builds the targets.
        validator_class: The validator of training and of `val`.
        predictor_class: The predictor of the trained model, if it is not Ultralytics' own.
    """

    validator_class: ClassVar[type[ValidatorMixin]]
    predictor_class: ClassVar[type | None] = None
    # A class attribute, since Ultralytics' multi-GPU launch rebuilds the trainer from its class.
    _option_changes: ClassVar[Mapping[str, object]] = frozendict()
    train_loader: DataLoaderAdapter

    @classmethod
    def with_options(cls, **options: object) -> type[Self]:
        """Return a subclass that uses `options`, which are fields of `TrainerOptions`."""
        TrainerOptions().merge(options)
        return type(cls.__name__, (cls,), {"_option_changes": {**cls._option_changes, **options}})

    def __init__(self, cfg: object = DEFAULT_CFG, overrides: Settings | None = None, _callbacks: object = None) -> None:
        overrides = {"task": self.task_class.name, **(overrides or {})}
        if overrides["task"] != self.task_class.name:
            raise OptionError(f"{type(self).__name__} cannot train task={overrides['task']!r}. {_USE_YOLO_CLASS}")
        self._tile = None if "tile" in DEFAULT_CFG_DICT else overrides.pop("tile", None)  # older releases reject it
        super().__init__(cfg, overrides, _callbacks)

    def check_resume(self, overrides: Settings) -> None:
        """Also resolve `options`, since this is the first hook in which the run's settings are final."""
        super().check_resume(overrides)
        options = TrainerOptions(recipe=self.task_class.default_recipe)
        self._resumed_inputs: dict[str, Any] = {}
        if self.resume:
            model = load_checkpoint(self.args.resume)[0]
            options = checkpoints.load_options(model) or replace(options, data_rules="stock")
            self._resumed_inputs = checkpoints.describe_model_inputs(model)
        changes = get_loader_settings(overrides)
        launch_options = json.loads(os.environ.get(_LAUNCH_VARIABLE, "{}"))
        if fixed_size := get_fixed_size(self.args.imgsz):
            changes["size"] = fixed_size
        self.options = options.merge({**changes, **self._option_changes, **launch_options})
        if not (launch_options or (self.resume and self.options.crop)):
            is_passed = "imgsz" in overrides or self.resume or self.args.imgsz != DEFAULT_CFG.imgsz
            settings = {"tile": getattr(self.args, "tile", self._tile), "imgsz": self.args.imgsz if is_passed else -1}
            self.options = resolve_crop_options(self.options, settings)
        if not (launch_options or self.resume):
            self._update_close_mosaic(overrides)
        if self.options.crop:
            if not self.task_class.supports_crop:
                raise OptionError(f"{self.task_class.model_family} cannot train on crops. Remove crop and tile.")
            self.args.imgsz = round_up(self.options.crop_side, _MIN_STRIDE)  # for AutoBatch and multi_scale
        elif (size := self.options.size) is not None:
            self.args.imgsz = max(size) if isinstance(size, tuple) else size
            # Only a warning, since a pretrained model supplies an `imgsz` that the user did not choose.
            if (fixed_size or overrides.get("imgsz", size)) not in (size, self.args.imgsz):
                LOGGER.warning(f"oblong: size={size} overrides imgsz={overrides.get('imgsz')}.")
        for warning in format_unclassified_settings(self.args):
            LOGGER.warning(f"oblong: {warning}")

    def train(self) -> None:
        launch_options = {
            name: getattr(self.options, name) for name in ("size", "crop", "source_scale", "cache", "workers")
        }
        try:
            if self.ddp:
                os.environ[_LAUNCH_VARIABLE] = json.dumps(launch_options)
            super().train()
        finally:
            os.environ.pop(_LAUNCH_VARIABLE, None)
            for name in vars(self).keys() & {"train_loader", "test_loader"}:
                getattr(self, name).close()
        if not self.ddp:
            size = self.options.export_size or self.args.imgsz
            weights = str(self.best if self.best.exists() else self.last)
            log_on_main_rank(f"To export the trained shape: YOLO({weights!r}).export(format='onnx', imgsz={size})")

    def run_callbacks(self, event: str) -> None:
        super().run_callbacks(event)
        if event == "on_train_epoch_start":
            self._start_epoch()

    def get_dataset(self) -> dict[str, object]:
        """Replace Ultralytics' dataset check, which would run the `download:` entry of the user's file."""
        args = self.args
        args.data = resolve_data_source(args)
        splits = data_selection.open_run_splits(args, self.options)
        self._splits = data_selection.select_splits(
            splits, args, self.options, self.task_class, log_on_main_rank, self._resumed_inputs.get("channels")
        )
        config = build_data_config({"train": self._splits["train"].dataset, args.split: self._splits["val"].dataset})
        summary = data_selection.summarize_splits(splits)
        previous = self._resumed_inputs | (self.options.dataset_summary or {})
        data_selection.validate_unchanged_dataset(args.data, previous, config | summary)
        self.options = replace(self.options, dataset_summary=summary)
        return config

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """Reject the model families that share a task name but need other batches or another loss."""
        head = (cfg if isinstance(cfg, Mapping) else yaml_model_load(cfg))["head"][-1][2]
        family = next((name for prefix, name in _FAMILIES_BY_HEAD_PREFIX.items() if head.startswith(prefix)), "YOLO")
        if family != self.task_class.model_family:
            raise OptionError(f"{type(self).__name__} cannot train a model of the {family} family. {_USE_YOLO_CLASS}")
        return super().get_model(cfg, weights, verbose)

    def get_validator(self) -> ValidatorMixin:
        run = TrainingRun(self.options, self.args.data, self.args.seed)
        return self.validator_class(self.test_loader, self.save_dir, copy(self.args), self.callbacks, run)

    def save_model(self) -> bool:
        checkpoints.store_options(unwrap_model(self.ema.ema), self.options)
        best, last = checkpoints.DeferredPath(self.best), checkpoints.DeferredPath(self.last)
        # With crops, `imgsz` is the canvas in training, but the size of the images for Ultralytics' own inference.
        imgsz = max(self.options.export_size or ()) if self.options.crop else self.args.imgsz
        with patch.multiple(self, best=best, last=last), patch.object(self.args, "imgsz", imgsz):
            is_saved = super().save_model()
        best.flush()  # first, since a run that resumes from last.pt assumes that its best epoch is in best.pt
        last.flush()
        return is_saved

    def final_eval(self) -> None:
        with (
            use_temporary_data_yaml(self.validator.args, self.data),
            patch.object(trainer_module, "strip_optimizer", checkpoints.strip_optimizer_atomically),
        ):
            super().final_eval()

    def _model_train(self) -> None:
        """Adjust the criterion first, since `GraphMixin` captures it in this hook."""
        model: Any = unwrap_model(self.model)
        if getattr(model, "criterion", None) is None:
            model.criterion = model.init_criterion()
        use_square_l1_normalization(model.criterion)
        super()._model_train()

    def _handle_nan_recovery(self, epoch: int) -> bool:
        """Repeat the epoch with another seed, since the same batches would diverge again."""
        if not super()._handle_nan_recovery(epoch):
            return False
        self._recovery_count += 1
        previous = self.train_loader
        previous.close()
        self.train_loader = self.get_dataloader(self.data["train"], previous.batch_size, RANK, "train")
        self.train_loader.loader.mosaic_closes_at = previous.loader.mosaic_closes_at
        return True

    def _start_epoch(self) -> None:
        self.train_loader.sampler.set_epoch(self.epoch)
        loader = self.train_loader.loader
        loader.epochs = self.epochs  # with `time=`, Ultralytics estimates it again after each epoch
        if loader.mosaic_closes_at is not None and self.epoch <= loader.mosaic_closes_at:
            loader.mosaic_closes_at = max(self.epochs - self.args.close_mosaic, self.epoch)
        if RANK <= 0 and (advice := loader.get_advice_once()):
            LOGGER.warning(f"oblong: {advice}")

    def _close_dataloader_mosaic(self) -> None:
        LOGGER.info("Closing dataloader mosaic")
        self.train_loader.loader.mosaic_closes_at = self.epoch
