"""`oblong letterbox`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from oblong.cli.arguments import Images, SizeText, Stride, ValueRangeText, parse_size, parse_value_range
from oblong.cli.console import show_progress, stderr, stdout
from oblong.cli.dataset_input import open_all_splits
from oblong.errors import OptionError, escape_control_characters
from oblong.validation import validate_choice, validate_int
lazy from oblong.exporting.exporter import Exporter
lazy from oblong.exporting.images import IMAGE_FORMATS, LetterboxConfig, validate_export_pixels
lazy from oblong.exporting.output_paths import validate_outside_source
lazy from oblong.geometry.letterbox import get_sizing
lazy from oblong.reports.formatting import format_count


def letterbox(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="An image, a directory or a dataset.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory to write into.")],
    size: SizeText = "640",
    square: Annotated[bool, typer.Option("--square", help="Pad to a square, and not only to the stride.")] = False,
    stride: Stride = 32,
    fill: Annotated[int, typer.Option(help="The padding's gray level, from 0 to 255.")] = 114,
    interpolation: Annotated[
        Literal["linear", "area", "nearest"], typer.Option(case_sensitive=False, help="How to resample.")
    ] = "linear",
    upscale: Annotated[bool, typer.Option(help="Enlarge small images.")] = True,
    labels: Annotated[
        Literal["yolo", "coco"] | None,
        typer.Option(case_sensitive=False, help="[default: coco from a COCO file, else yolo]"),
    ] = None,
    task: Annotated[
        Literal["detect", "segment", "pose"] | None,
        typer.Option(case_sensitive=False, help="The YOLO row format.  [default: the most detailed in SRC]"),
    ] = None,
    image_format: Annotated[
        str | None, typer.Option("--format", help="jpg, png, webp, bmp, tif or avif.  [default: each image's own]")
    ] = None,
    split: Annotated[str | None, typer.Option(help="The split to write.  [default: all]")] = None,
    images: Images = None,
    value_range: ValueRangeText = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files in DIR. The source is never replaced.")
    ] = False,
) -> None:
    """Write images letterboxed, with their transformed labels and their placements.

    \b
    oblong letterbox photo.jpg --out boxed --square
    oblong letterbox data.yaml --out boxed --size 384x640 --labels coco
    """
    sizing = replace(get_sizing(parse_size(size), square, stride), upscale=upscale)
    if image_format:
        image_format = image_format.lower().removeprefix(".")
        validate_choice("--format", {"jpeg": "jpg", "tiff": "tif"}.get(image_format, image_format), IMAGE_FORMATS)
    config = LetterboxConfig(
        sizing, interpolation, validate_int("--fill", fill, 0, 255), parse_value_range(value_range)
    )
    splits = open_all_splits(source, split, images)
    validate_outside_source(out, source.expanduser(), splits.values())
    for dataset in splits.values():
        validate_export_pixels(dataset, image_format and f".{image_format}", config.value_range)
    is_coco_source = any(dataset.source and dataset.source.suffix.lower() == ".json" for dataset in splits.values())
    label_format = labels or ("coco" if is_coco_source and not task else "yolo")
    if task and label_format == "coco":
        raise OptionError(f"--task {task} applies only to --labels yolo, because a COCO file has every label type.")
    exporter = Exporter(splits, out, label_format, task, image_format and f".{image_format}", config)
    with show_progress("Writing") as update_progress:
        image_count = exporter.write(overwrite, update_progress)
    for note in exporter.iter_notes():
        stderr.print(escape_control_characters(note))
    stdout.print(f"Wrote {format_count(image_count, 'image')} to {out}")
