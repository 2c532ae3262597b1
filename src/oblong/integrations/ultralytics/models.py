"""Ultralytics' model classes, with oblong's trainers and validators as their defaults."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import ultralytics
from ultralytics.engine import trainer as trainer_module
from ultralytics.engine.model import Model
from ultralytics.utils import DEFAULT_CFG_DICT

from oblong.errors import OptionError
from oblong.geometry.sizing import Size
from oblong.integrations.ultralytics.acceleration.hooks import log_on_main_rank
from oblong.integrations.ultralytics.checkpoints import load_options
from oblong.integrations.ultralytics.crops.prediction import create_crop_predictor
from oblong.integrations.ultralytics.crops.settings import complete_crop_settings
from oblong.integrations.ultralytics.crops.tile_selection import require_tiled_inference
from oblong.integrations.ultralytics.options import TrainerOptions, list_option_names
from oblong.integrations.ultralytics.registry import TRAINERS, get_model_class
from oblong.integrations.ultralytics.scaled_prediction import create_scaling_predictor
from oblong.integrations.ultralytics.settings import Settings, get_fixed_size
from oblong.integrations.ultralytics.trainer_mixin import TrainerMixin
from oblong.integrations.ultralytics.validator_mixin import TrainingRun, ValidatorMixin
from oblong.io.value_range import ValueRange

_NEEDS_OBLONG = "needs oblong's data loading, which this model or setting does not use. Remove the option."

if TYPE_CHECKING:
    _Model = Any
else:
    _Model = object


class _ModelType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Model:
        """`ultralytics.YOLO` changes its own class for some model families, so wrap such an instance again."""
        model = super().__call__(*args, **kwargs)
        return model if isinstance(model, _ModelMixin) else _CLASSES_BY_STOCK_CLASS[type(model)](model)


class _ModelMixin(_Model, metaclass=_ModelType):
    """The methods are those of Ultralytics. `train` and `tune` also take oblong's options, and `val` `value_range`."""

    trainer: Any
    predictor: Any

    def train(self, *args: Any, **settings: Any) -> Any:
        is_finished = not self.ckpt or self.ckpt.get("optimizer") is None
        if settings.get("resume") is True and is_finished and not (settings.get("data") or settings.get("cfg")):
            # Ultralytics would start a new run on its example dataset.
            raise OptionError(
                f"resume=True needs the last.pt of an unfinished run, which {self.ckpt_path or self.cfg} is not. "
                "To fine-tune this model, remove resume and pass data=."
            )
        trainer = (args[0] if args else settings.pop("trainer", None)) or self._select_trainer_class(settings)
        trainer = self._configure_trainer(trainer, settings)
        return super().train(trainer, **settings)

    def tune(self, *args: Any, **settings: Any) -> Any:
        """Run each trial on oblong's trainer in this process. Ultralytics would start `yolo train` for it."""
        trainer_class, multi_trainer_class = self._select_trainer_class(settings), trainer_module.MultiTrainer
        trainer_class = self._configure_trainer(trainer_class, settings)

        def create_multi_trainer(_: None, *args: Any, **kwargs: Any) -> Any:
            return multi_trainer_class(trainer_class, *args, **kwargs)

        with patch.object(trainer_module, "MultiTrainer", create_multi_trainer):
            return super().tune(*args, **settings)

    def val(self, validator: Any = None, *args: Any, value_range: ValueRange | None = None, **settings: Any) -> Any:
        run, is_default = self._get_training_run(), validator is None
        if settings.get("tile"):
            require_tiled_inference(f"val(tile={settings['tile']})")
        elif is_default:
            validator = self.get_validator_factory(value_range=value_range, size=settings.get("imgsz"))
        if value_range is not None and not is_default:
            validator = partial(validator, value_range=value_range)
        if validator is None and (value_range := value_range or (run.options.value_range if run else None)):
            raise OptionError(f"value_range={value_range} {_NEEDS_OBLONG}")
        if run and run.options.crop and settings.get("tile"):
            settings.setdefault("imgsz", run.options.crop_side)
        if run and isinstance(run.options.size, tuple):
            settings.setdefault("imgsz", run.options.size)
        if run and not settings.get("data"):
            settings["data"] = run.data  # if it is missing, Ultralytics would download and use another dataset
        if settings.get("tile"):
            _require_data_yaml(settings.get("data"))
        return super().val(validator, *args, **settings)

    def predict(self, *args: Any, **settings: Any) -> Any:
        if settings.get("tile"):
            require_tiled_inference(f"predict(tile={settings['tile']})")
        if run := self._get_training_run():
            if run.options.crop and len(args) < 3 and not settings.get("predictor"):
                self._select_crop_predictor(run.options, settings)
            size = run.options.size
            if isinstance(size, tuple) and get_fixed_size(settings.setdefault("imgsz", size)) == size:
                settings.setdefault("rect", False)  # True would remove the padding
        return super().predict(*args, **settings)

    def export(self, **settings: Any) -> str:
        run = self._get_training_run()
        if run and (size := run.options.export_size or get_fixed_size(run.options.size)):
            settings.setdefault("imgsz", list(size))
        return super().export(**settings)

    def get_validator_factory(
        self, images: Path | None = None, value_range: ValueRange | None = None, size: int | Size | None = None
    ) -> Callable[..., ValidatorMixin] | None:
        """Return a `validator=` for `val`, or None if oblong has no validator for this model.

        Args:
            images: The directory of an annotation file's images.
            value_range: As in `Loader`. The default is that of the checkpoint.
            size: The `imgsz` that the user passed, which replaces the scale of crop training.
        """
        trainer_class, run = TRAINERS.get(get_model_class(self)), self._get_training_run()
        if run and run.options.crop and size:
            run = replace(run, options=replace(run.options, size=size))
        return trainer_class and partial(trainer_class.validator_class, run=run, images=images, value_range=value_range)

    def _smart_load(self, key: str) -> type:
        if (
            key == "predictor"
            and (run := self._get_training_run())
            and (trainer := TRAINERS.get(get_model_class(self)))
        ):
            predictor_class, value_range = trainer.predictor_class or super()._smart_load(key), run.options.value_range
            return create_scaling_predictor(predictor_class, value_range) if value_range else predictor_class
        return super()._smart_load(key)

    def _select_trainer_class(self, settings: Settings) -> type[TrainerMixin] | None:
        """Return oblong's trainer, or log why Ultralytics' own is used and return None."""
        model_class = get_model_class(self)
        resumed_settings = (self.ckpt or {}).get("train_args", {}) if settings.get("resume") else {}
        trainer_class, reason = TRAINERS.get(model_class), model_class.__name__
        if (
            trainer_class
            and not trainer_class.task_class.supports_crop
            and (tile := {**settings, **resumed_settings}.get("tile"))
        ):
            trainer_class, reason = None, f"tile={tile} with {reason}"
            require_tiled_inference(reason)
        if trainer_class is None:
            log_on_main_rank(f"{reason} is not accelerated, so Ultralytics' own trainer runs.")
        return trainer_class

    def _configure_trainer(self, trainer_class: Any, settings: dict[str, Any]) -> Any:
        """Add the sizes that a new run inherits from the checkpoint to `settings`, then apply `_apply_options`."""
        run = self._get_training_run()
        if not (settings.get("cfg") or settings.get("resume")):
            if trainer_class and issubclass(trainer_class, TrainerMixin):
                has_own_scale = trainer_class._option_changes.keys() & {"size", "crop"}
                complete_crop_settings(settings, run.options if run and not has_own_scale else None)
            if run and isinstance(run.options.size, tuple) and not settings.get("size"):
                settings.setdefault("imgsz", run.options.size)
        return _apply_options(trainer_class, settings)

    def _select_crop_predictor(self, options: TrainerOptions, settings: dict[str, Any]) -> None:
        """Add a predictor to `settings` that keeps the scale of training, unless the user passed `imgsz` or `tile`."""
        predictor_class = self._smart_load("predictor")
        if settings.get("tile"):
            settings.setdefault("imgsz", options.crop_side)
        else:
            scale = None if "imgsz" in settings else options.inference_scale
            predictor_class = create_crop_predictor(predictor_class, scale)
        if type(self.predictor) is not predictor_class:  # older releases would reuse it
            self.predictor = None
        settings["predictor"] = predictor_class

    def _get_training_run(self) -> TrainingRun | None:
        options, train_args = load_options(self.model), (self.ckpt or {}).get("train_args", {})
        return TrainingRun(options, train_args.get("data", ""), train_args.get("seed", 0)) if options else None


def _require_data_yaml(data: object) -> None:
    """Raise an error if `data` is a local dataset in a format that Ultralytics' own validator cannot read."""
    path = Path(data) if isinstance(data, str | Path) else None
    if path and (not any(path.glob("*.yaml")) if path.is_dir() else path.suffix in (".json", ".csv", ".txt", ".data")):
        raise OptionError(
            f"val with tile uses Ultralytics' own validator, which needs a data.yaml and cannot read {data}. Remove "
            "tile: a model from crop training validates whole images without it."
        )


def _apply_options(trainer_class: Any, settings: dict[str, Any]) -> Any:
    """Remove oblong's options from `settings`, and return `trainer_class` with them. Shared names are Ultralytics'."""
    names = [name for name in list_option_names() if name in settings and name not in DEFAULT_CFG_DICT]
    if not (options := {name: settings.pop(name) for name in names}):
        return trainer_class
    if not (trainer_class and issubclass(trainer_class, TrainerMixin)):
        raise OptionError(f"{names[0]}={options[names[0]]} {_NEEDS_OBLONG}")
    return trainer_class.with_options(**options)


class YOLO(_ModelMixin, ultralytics.YOLO):
    """`ultralytics.YOLO` with oblong's trainers and validators."""


class RTDETR(_ModelMixin, ultralytics.RTDETR):
    """`ultralytics.RTDETR` with oblong's trainer and validator."""


class YOLOWorld(_ModelMixin, ultralytics.YOLOWorld):
    """`ultralytics.YOLOWorld`, which trains on Ultralytics' own trainer."""


class YOLOE(_ModelMixin, ultralytics.YOLOE):
    """`ultralytics.YOLOE`, which trains on Ultralytics' own trainer."""


_CLASSES_BY_STOCK_CLASS = frozendict({cls.__bases__[1]: cls for cls in (RTDETR, YOLOWorld, YOLOE)})
