"""`oblong val`."""

from pathlib import Path
from typing import Annotated

import typer

from oblong.cli.arguments import SIZE_HELP, Images, ValueRangeText, parse_optional_size, parse_value_range
from oblong.cli.train import Arguments, parse_arguments, pop_text, run_and_print
from oblong.errors import OptionError


def val(
    arguments: Arguments = None,
    model: Annotated[str | None, typer.Option(help="A checkpoint or an exported model.  [required]")] = None,
    size: Annotated[str | None, typer.Option(metavar="SIZE", help=f"{SIZE_HELP}  [default: the model's]")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Images in a batch.  [default: 16]")] = None,
    split: Annotated[str | None, typer.Option(help="The split to validate on.  [default: val]")] = None,
    images: Images = None,
    value_range: ValueRangeText = None,
    out: Annotated[Path | None, typer.Option(help="The output directory.  [default: under runs/]")] = None,
) -> None:
    """Validate an Ultralytics model on a dataset in any format, or on the holdout of its training run.

    \b
    oblong val data.yaml --model runs/first/weights/best.pt
    oblong val annotations/val.json --model best.onnx save_json=True
    """
    imgsz = parse_optional_size(size)
    settings = parse_arguments(arguments, {"model": model, "imgsz": imgsz, "batch": batch_size, "split": split})
    data, model = pop_text(settings, "data"), pop_text(settings, "model")
    if not model:
        raise OptionError("--model is missing. Pass the weights to validate, such as runs/first/weights/best.pt.")
    parsed_range = parse_value_range(value_range)
    run_and_print(lambda runner: runner.run_validation(data, model, out, settings, images, parsed_range))
