"""Arguments that several commands share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from oblong.errors import OptionError
lazy from oblong.geometry.sizing import Size, validate_size
lazy from oblong.io.value_range import ValueRange, validate_value_range

Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A data.yaml, obj.data, COCO JSON, or a dataset's directory.")
]
Images = Annotated[Path | None, typer.Option(help="The directory of an annotation file's images.")]
Split = Annotated[str, typer.Option(help="The split to read.")]
BatchSize = Annotated[int, typer.Option(help="Images in a batch.")]
Stride = Annotated[int, typer.Option(help="The sides of a canvas are multiples of this.")]
MaxShapes = Annotated[int, typer.Option(help="The maximum number of canvases.")]
SIZE_HELP = "The long side, or a fixed HEIGHTxWIDTH such as 384x640."
SizeText = Annotated[str, typer.Option(metavar="SIZE", help=SIZE_HELP)]
CropText = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Cut canvases of this size from the images, which by default keep their own size."
    ),
]
OptionalSize = Annotated[str | None, typer.Option(metavar="SIZE", help=f"{SIZE_HELP}  [default: 640]")]
ValueRangeText = Annotated[
    str | None, typer.Option(metavar="LOW,HIGH", help="The values of 16-bit images that become 0 and 255.")
]
# Options of the commands that train. None leaves the choice to the trainer.
Epochs = Annotated[int | None, typer.Option(help="[default: 100]")]
ValidationData = Annotated[Path | None, typer.Option(help="The validation dataset, if DATA does not include one.")]
UseRecipe = Annotated[bool | None, typer.Option(help="Use object-centered mosaic.  [default: recipe]")]
TrainingMaxShapes = Annotated[int | None, typer.Option(help="The maximum number of canvases.  [default: auto]")]


def parse_value_range(text: str | None) -> ValueRange | None:
    """Parse the value of `--value-range`."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"[(\[]?\s*(\d{1,9})\s*[,: -]\s*(\d{1,9})\s*[)\]]?", text.strip())):
        raise OptionError(f"--value-range must be two integers LOW,HIGH such as 0,4095, not {text!r}.")
    return validate_value_range((int(match[1]), int(match[2])))


def parse_optional_size(text: str | None, flag: str = "--size") -> int | Size | None:
    """Parse the value of `flag`, if it was passed."""
    return None if text is None else parse_size(text, flag)


def parse_size(text: str, flag: str = "--size") -> int | Size:
    """Parse the value of `flag`."""
    match = re.fullmatch(r"[(\[]?\s*(-?\d{1,9})(?:\s*[x\u00d7, ]\s*(-?\d{1,9}))?\s*[)\]]?", text.strip(), re.IGNORECASE)
    if not match:
        raise OptionError(f"{flag} must be one number such as 640, or HEIGHTxWIDTH such as 384x640, not {text!r}.")
    return validate_size((int(match[1]), int(match[2])) if match[2] else int(match[1]), flag.lstrip("-"))


def parse_settings(args: list[str] | None) -> dict[str, str]:
    """Parse `key=value` arguments into a dictionary of strings."""
    settings: dict[str, str] = {}
    for arg in args or ():
        name, equals, text = arg.partition("=")
        if not equals or not text:
            raise OptionError(f"{arg!r} is not a setting. Write it as key=value, such as mixup=0.1.")
        if name in settings:
            raise OptionError(f"{name} is given twice. Pass it once.")
        settings[name] = text
    return settings


def merge_flags(settings: dict[str, str], flags: Mapping[str, object]) -> dict[str, object]:
    """Add the flags that are not None to the key=value settings."""
    flags = {name: value for name, value in flags.items() if value is not None}
    for name in settings.keys() & flags.keys():
        raise OptionError(f"{name} is given twice. Pass it once.")
    return {**settings, **flags}
