"""`oblong train`."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from oblong.cli.arguments import (
    CropText,
    Epochs,
    Images,
    OptionalSize,
    TrainingMaxShapes,
    UseRecipe,
    ValidationData,
    ValueRangeText,
    merge_flags,
    parse_optional_size,
    parse_settings,
    parse_value_range,
)
from oblong.cli.console import stdout
from oblong.errors import OptionError

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="DATA [KEY=VALUE]...", help="A dataset's path or name, and Ultralytics' settings."),
]


def train(
    arguments: Arguments = None,
    model: Annotated[
        str | None, typer.Option(help="Pretrained .pt weights, or a .yaml for random weights.  [default: yolo26n.pt]")
    ] = None,
    epochs: Epochs = None,
    size: OptionalSize = None,
    crop: CropText = None,
    batch_size: Annotated[int | None, typer.Option(help="Images in a batch, over all GPUs.  [default: 16]")] = None,
    val: ValidationData = None,
    images: Images = None,
    value_range: ValueRangeText = None,
    out: Annotated[Path | None, typer.Option(help="The output directory.  [default: under runs/]")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from --out's last checkpoint, or from --model.")
    ] = False,
    recipe: UseRecipe = None,
    max_shapes: TrainingMaxShapes = None,
    cuda_graphs: Annotated[bool | None, typer.Option(help="Replay steps from CUDA graphs.  [default: off]")] = None,
) -> None:
    """Train an Ultralytics model on shuffled rectangular batches. The model determines the task.

    \b
    oblong train data.yaml --model yolov3-tiny.yaml --epochs 50 --out runs/first
    oblong train data=coco8.yaml model=yolo26n.pt epochs=10
    oblong train data.yaml --size 2048 --crop 640
    oblong train --out runs/first --resume
    oblong train annotations/train.json --model yolo11n-seg.pt --size 384x640 mixup=0.1
    """
    flags = {"model": model, "epochs": epochs, "batch": batch_size, "resume": resume or None}
    settings = parse_arguments(arguments, flags)
    if size and "imgsz" in settings:
        raise OptionError("--size and imgsz= set the same value. Remove one of them.")
    parsed_size = parse_optional_size(size)
    option_flags = {"size": parsed_size, "val": val, "images": images, "max_shapes": max_shapes, "recipe": recipe}
    option_flags["crop"] = parse_optional_size(crop, "--crop")
    options = merge_flags(
        {}, option_flags | {"cuda_graphs": cuda_graphs, "value_range": parse_value_range(value_range)}
    )
    data, model = pop_text(settings, "data"), pop_text(settings, "model")
    run_and_print(lambda runner: runner.run_training(data, model, out, settings, options))


def parse_arguments(arguments: list[str] | None, flags: Mapping[str, object]) -> dict[str, object]:
    """Return the KEY=VALUE `arguments` and the `flags` that are not None. A first argument without a key is `data`."""
    arguments = list(arguments or ())
    if arguments and (not re.match(r"\w+=", arguments[0]) or Path(arguments[0]).exists()):
        arguments[0] = f"data={arguments[0]}"
    return merge_flags(parse_settings(arguments), flags)


def pop_text(settings: dict[str, object], name: str) -> str | None:
    """Remove the entry `name` from `settings`, and return it as text, or None if there is none."""
    return str(settings.pop(name)) if name in settings else None


def run_and_print(run: Callable[[ModuleType], list[str]]) -> None:
    """Call `run` with the module `runner`, which imports torch, and print the lines that it returns to stdout."""
    # Ultralytics logs to the `sys.stdout` that it finds on import, and stdout is reserved for results.
    with redirect_stdout(sys.stderr):
        from oblong.integrations.ultralytics import runner

        lines = run(runner)
    stdout.print("\n".join(lines))
