"""`oblong compare`."""

import json
import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from oblong.cli.arguments import (
    Data,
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
from oblong.cli.console import stderr, stdout
from oblong.errors import OptionError


def compare(
    data: Data,
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Ultralytics' settings, for both sides.")
    ] = None,
    model: Annotated[str, typer.Option(help="An Ultralytics model: a .yaml, or .pt weights.")] = "yolo11n.yaml",
    epochs: Epochs = None,
    size: OptionalSize = None,
    batch_size: Annotated[int | None, typer.Option(help="Images in a batch.  [default: 16]")] = None,
    val: ValidationData = None,
    images: Images = None,
    value_range: ValueRangeText = None,
    recipe: UseRecipe = None,
    max_shapes: TrainingMaxShapes = None,
    stock: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting for stock only. Repeatable.")
    ] = None,
    oblong: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A trainer option or setting for oblong only.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="The training time to sample on each side.")] = 30,
    train: Annotated[bool, typer.Option("--train", help="Train both to the end, and plot mAP against time.")] = False,
    out: Annotated[Path | None, typer.Option(help="The output directory of --train.  [default: runs/compare]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Time stock Ultralytics and oblong on your data and machine, in about two minutes.

    \b
    oblong compare data.yaml --model yolo11n.pt --epochs 50
    oblong compare data.yaml --stock compile=True --stock cache=ram --json
    oblong compare data.yaml --epochs 20 --train --out runs/both
    """
    shared = merge_flags(parse_settings(settings), {"epochs": epochs, "batch": batch_size})
    flags: dict[str, object] = {"val": val, "images": images, "recipe": recipe, "max_shapes": max_shapes}
    flags["value_range"] = parse_value_range(value_range)
    options = merge_flags(parse_settings(oblong), flags | {"size": parse_optional_size(size)})
    if size and "imgsz" in shared:
        raise OptionError("imgsz is given twice. Leave one out.")
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` cleans up too
    try:
        with redirect_stdout(sys.stderr):  # Ultralytics logs to the stdout that it finds on import
            from oblong.integrations.ultralytics.comparison import compare_training, format_comparison

            comparison = compare_training(
                data,
                str(shared.pop("model", model)),
                shared,
                stock=parse_settings(stock),
                oblong=options,
                train=train,
                seconds=seconds,
                output_directory=out,
                log=stderr.print,
            )
    except KeyboardInterrupt:
        stderr.print("Interrupted. The training processes are stopped, and the scratch data is deleted.")
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    stdout.print(json.dumps(asdict(comparison), indent=2) if as_json else format_comparison(comparison))
