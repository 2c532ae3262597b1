"""`oblong plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from oblong.cli.arguments import BatchSize, Images, MaxShapes, SizeText, Split, Stride, parse_size
from oblong.cli.console import stderr, stdout
from oblong.cli.dataset_input import open_split
from oblong.io.files import write_atomic
lazy from oblong.datasets.size_table import is_size_table, read_size_table
lazy from oblong.planning.plan import Plan
lazy from oblong.reports.crop_advice import compute_crop_advice
lazy from oblong.reports.padding_report import PaddingReport
lazy from oblong.visualization.figures import encode_figure, get_figure_format
lazy from oblong.visualization.plan_figure import draw_plan_figure


def plan(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A dataset, or a table with width and height columns.")],
    size: SizeText = "640",
    batch_size: BatchSize = 16,
    stride: Stride = 32,
    max_shapes: MaxShapes = 8,
    split: Split = "train",
    images: Images = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what rectangular batches save on a dataset, in pixels.

    \b
    oblong plan data.yaml
    oblong plan sizes.csv --size 1280 --plot plan.png
    """
    parsed_size, figure_format = parse_size(size), plot and get_figure_format(plot)
    dataset = None if is_size_table(data) else open_split(data, split, images, plot)
    sizes = read_size_table(data) if dataset is None else dataset.sizes
    advice = None if dataset is None else compute_crop_advice(dataset, parsed_size)
    report = PaddingReport.from_plan(Plan(sizes, parsed_size, batch_size, stride=stride, max_shapes=max_shapes))
    if as_json:
        typer.echo(json.dumps(report.to_json() | {"crop_advice": advice and vars(advice)}))
    else:
        stdout.print(*report.to_text(), sep="\n")
        if advice:
            stdout.print(f"\n{advice.format_text(parsed_size, is_command=True)}")
    if plot and figure_format:
        write_atomic(plot, encode_figure(draw_plan_figure(report.plan), figure_format))
        stderr.print(f"Wrote {plot}")
