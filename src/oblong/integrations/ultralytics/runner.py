"""Training and validation from command-line arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultralytics.cfg import TASK2MODEL
from ultralytics.utils.torch_utils import parse_device, select_device

from oblong.errors import OptionError
from oblong.integrations.ultralytics.models import YOLO
from oblong.integrations.ultralytics.registry import get_trainer_class
from oblong.integrations.ultralytics.settings import Settings, validate_settings
from oblong.io.value_range import ValueRange
from oblong.reports.formatting import format_pixel_savings


def run_training(
    data: str | None,
    model_name: str | None,
    output_directory: Path | None,
    arguments: Settings,
    options: Mapping[str, object],
) -> list[str]:
    """Train a model, and return the lines of the run's summary.

    Args:
        data: The dataset. A resumed run defaults to its own.
        model_name: An Ultralytics .yaml or .pt file. None selects the pretrained model that `yolo train` uses.
        output_directory: The directory for weights and logs. None uses Ultralytics' default.
        arguments: Ultralytics settings, as text or as values.
        options: Fields of `TrainerOptions`. `recipe` may be True, for the task's default, or False.
    """
    settings = _prepare_settings(arguments, data, output_directory)
    if resume := settings.get("resume"):
        model_name = settings["resume"] = _find_checkpoint(resume, model_name, output_directory)
        settings.setdefault("data", None)
    elif not data:
        raise OptionError("DATA is missing. Pass the path of a dataset, or a name such as coco8.yaml.")
    elif output_directory and any(output_directory.glob("weights/*.pt")) and not settings.get("exist_ok"):
        raise OptionError(
            f"--out {output_directory} contains another run. Add --resume to continue it or exist_ok=True to overwrite "
            "it, or change --out."
        )
    elif output_directory and "," in parse_device(settings.get("device", "")) and any(output_directory.glob("*")):
        raise OptionError(f"--out {output_directory} is not empty, and a multi-GPU launch can clear it. Change --out.")
    model = load_model(model_name or TASK2MODEL.get(settings.get("task", ""), TASK2MODEL["detect"]))
    if resume and model.ckpt.get("optimizer") is None:
        raise OptionError(f"{model_name} is from a finished run. To fine-tune it, pass it as --model without --resume.")
    trainer_class = None
    if "crop" in options:  # the model's `train` combines it with `imgsz`
        settings |= {name: options[name] for name in ("crop", "size") if name in options}
    elif "size" in options:  # or it would override the `imgsz` of pretrained weights, with a warning
        settings.setdefault("imgsz", options["size"])
    if options:
        trainer_class = get_trainer_class(model)
        if "recipe" in options:
            options = {**options, "recipe": trainer_class.task_class.default_recipe if options["recipe"] else None}
        trainer_class = trainer_class.with_options(**options)
    model.train(trainer=trainer_class, **settings)
    trainer = model.trainer
    lines = _format_metrics(trainer.metrics or model.ckpt.get("train_metrics") or {})
    # Neither the launcher of a multi-GPU run nor Ultralytics' own trainer has one of oblong's loaders.
    if loader := getattr(getattr(trainer, "train_loader", None), "loader", None):
        lines.append(format_pixel_savings(loader.get_plan(0)))
    return [*lines, f"Weights: {trainer.best if trainer.best.exists() else trainer.last}"]


def run_validation(
    data: str | None,
    model_name: str,
    output_directory: Path | None,
    arguments: Settings,
    images: Path | None,
    value_range: ValueRange | None = None,
) -> list[str]:
    """Validate a model, and return a line for each metric.

    Args:
        data: The dataset. None selects the one that the model was trained on.
        model_name: A checkpoint or an exported model.
        output_directory: The directory for plots and predictions. None uses Ultralytics' default.
        arguments: Ultralytics settings, as text or as values.
        images: The directory of an annotation file's images.
        value_range: As in `Loader`. The default is that of the checkpoint.
    """
    settings = _prepare_settings(arguments, data, output_directory)
    if Path(model_name).name != model_name and not Path(model_name).exists() and "://" not in model_name:
        raise OptionError(f"--model {model_name} does not exist. Pass the path of a checkpoint or an exported model.")
    model = load_model(model_name)
    if not (data or model.overrides.get("data")):
        raise OptionError(f"DATA is missing, and {model_name} does not name a dataset. Pass the path of a dataset.")
    validator = model.get_validator_factory(images, size=settings.get("imgsz")) if images else None
    return _format_metrics(model.val(validator, value_range=value_range, **settings).results_dict)


def load_model(model_name: str) -> YOLO:
    """Return the model in the file `model_name`. Ultralytics downloads its own pretrained weights by name."""
    try:
        return YOLO(model_name)
    except Exception as error:  # Ultralytics and torch raise many exception types for an invalid name or file
        is_missing = model_name.endswith(".pt") and not Path(model_name).exists()
        config_name = f"{Path(model_name).stem}.yaml" if is_missing and "/" not in model_name else "yolo26n.yaml"
        raise OptionError(
            f"The model {model_name} cannot be loaded ({error}). Pass the path of .pt weights as --model, or "
            f"--model {config_name} to train from random weights without a download."
        ) from error


def _prepare_settings(arguments: Settings, data: str | None, output_directory: Path | None) -> dict[str, Any]:
    settings = validate_settings(arguments)
    try:
        select_device(parse_device(settings.get("device", "")), verbose=False)
    except ValueError as error:
        raise OptionError(str(error).strip()) from error
    if data:
        settings["data"] = data
    if output_directory:
        settings["save_dir"] = str(output_directory.absolute())
    return settings


def _format_metrics(metrics: Mapping[str, float]) -> list[str]:
    names = [name for name in metrics if any(word in name for word in ("mAP", "mIoU", "acc"))]
    return [f"{name.removeprefix('metrics/')}: {metrics[name]:.4f}" for name in names]


def _find_checkpoint(resume: object, model_name: str | None, output_directory: Path | None) -> str:
    """Return `resume` if it is a path, else the last.pt in `output_directory`, else `model_name`."""
    if isinstance(resume, str):
        model_name = resume
    elif output_directory and (last_path := output_directory / "weights/last.pt").exists():
        model_name = str(last_path)
    if not model_name or not model_name.endswith(".pt") or not Path(model_name).is_file():
        raise OptionError("No checkpoint to resume. Pass the run's directory as --out, or its last.pt as --model.")
    return model_name
