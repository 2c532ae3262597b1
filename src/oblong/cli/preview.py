"""`oblong preview`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from oblong.cli.arguments import (
    BatchSize,
    CropText,
    Data,
    Images,
    MaxShapes,
    OptionalSize,
    Split,
    Stride,
    ValueRangeText,
    parse_optional_size,
    parse_settings,
    parse_value_range,
)
from oblong.cli.console import stdout
from oblong.cli.dataset_input import open_split
from oblong.errors import OptionError
from oblong.io.files import write_atomic
from oblong.validation import validate_choice, validate_int
lazy from oblong.augmentation.config import Augment
lazy from oblong.augmentation.recipe import Recipe
lazy from oblong.loading.loader import Loader
lazy from oblong.visualization.batch_grid import draw_comparison, draw_preview
lazy from oblong.visualization.figures import encode_figure, get_figure_format


def preview(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The figure to write: .png, .jpg, .svg or .pdf.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Augmentation, such as degrees=10.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Show square and rectangular batches, without augmentation.")
    ] = False,
    augment: Annotated[bool | None, typer.Option(help="[default: augment, if the data has labels]")] = None,
    recipe: Annotated[bool, typer.Option(help="Choose the mosaic's tiles, as training a detector does.")] = True,
    batches: Annotated[int, typer.Option(help="How many batches to show.")] = 3,
    shown: Annotated[
        int, typer.Option(help="The maximum number of images from each batch.  [default: 8, or 3 with --compare]")
    ] = 0,
    size: OptionalSize = None,
    crop: CropText = None,
    batch_size: BatchSize = 16,
    stride: Stride = 32,
    max_shapes: MaxShapes = 8,
    seed: Annotated[int, typer.Option(help="Another seed shows other batches.")] = 0,
    split: Split = "train",
    images: Images = None,
    value_range: ValueRangeText = None,
) -> None:
    """Draw batches from the loader, with their labels, as the model will see them.

    \b
    oblong preview data.yaml --out batches.png degrees=10 mixup=0.2
    oblong preview data.yaml --out crops.png --size 2048 --crop 640
    oblong preview data.yaml --out padding.png --compare
    """
    parsed_size, figure_format, augment_fields = (
        parse_optional_size(size),
        get_figure_format(out),
        _parse_augment_fields(settings),
    )
    if (augment_fields or augment) and (compare or augment is False):
        raise OptionError("--compare and --no-augment cannot be combined with --augment or KEY=VALUE settings.")
    if crop and compare:
        raise OptionError("--compare shows the padding of whole images, so it cannot be combined with --crop.")
    shown = validate_int("--shown", shown, 0) or (3 if compare else 8)
    dataset = open_split(data, split, images, out)
    if augment is None:
        augment = not compare and bool(augment_fields or len(dataset.labels.values) or dataset.semantic_paths)
    if dataset.has_only_image_classes:
        augment_fields.setdefault("mosaic", 0)
    loader = Loader(
        dataset,
        parsed_size,
        batch_size,
        crop=parse_optional_size(crop, "--crop"),
        stride=stride,
        max_shapes=max_shapes,
        seed=seed,
        cache=False,
        value_range=parse_value_range(value_range),
        augment=Augment(**augment_fields) if augment else None,
        recipe=Recipe() if augment and recipe else None,
    )
    figure = (draw_comparison if compare else draw_preview)(loader, batches, shown)
    write_atomic(out, encode_figure(figure, figure_format))
    stdout.print(f"Wrote {out}")


def _parse_augment_fields(settings: list[str] | None) -> dict[str, Any]:
    augment_fields: dict[str, Any] = {}
    for name, text in parse_settings(settings).items():
        validate_choice("A setting", name, [setting.name for setting in fields(Augment)])
        try:
            augment_fields[name] = text if isinstance(getattr(Augment(), name), str) else float(text)
        except ValueError:
            raise OptionError(f"{name} must be a number such as 0.5, not {text!r}.") from None
    return augment_fields
