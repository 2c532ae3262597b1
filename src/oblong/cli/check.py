"""`oblong check`."""

import json
from typing import Annotated

import typer

from oblong.cli.arguments import Data, Images, SizeText, ValueRangeText, parse_size, parse_value_range
from oblong.cli.console import show_progress, stdout
from oblong.errors import DatasetError, EmptySplitError, escape_control_characters
from oblong.system import get_default_worker_count
from oblong.validation import validate_int
lazy from oblong.datasets import Problem
lazy from oblong.datasets.discovery import discover_splits
lazy from oblong.datasets.opening import read_aligned_split
lazy from oblong.datasets.pixel_checks import find_pixel_problems
lazy from oblong.reports.dataset_report import SplitReport, compare_splits, find_decoding_problems
lazy from oblong.reports.formatting import format_count


def check(
    data: Data,
    split: Annotated[str | None, typer.Option(help="The split to check.  [default: all]")] = None,
    images: Images = None,
    size: SizeText = "640",
    value_range: ValueRangeText = None,
    decode: Annotated[bool, typer.Option("--decode", help="Also decode every image, which is slower.")] = False,
    limit: Annotated[int, typer.Option(help="The maximum number of problems of one kind to print; 0 prints all.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every problem.")] = False,
) -> None:
    """List a dataset's problems, its classes, and the objects that are too small at a size.

    The exit status is 0 with no problems, 1 with some, and 2 if the dataset or one of its splits cannot be opened.

    \b
    oblong check data.yaml --size 320 --decode
    """
    training_size, limit = parse_size(size), validate_int("--limit", limit, 0)
    parsed_range = parse_value_range(value_range)
    discovered = discover_splits(data, images)
    readers = {split: discovered.get_reader(split)} if split else discovered.get_all_readers()
    reports, train_set = [], None
    for name, reader in readers.items():
        label = escape_control_characters(name)
        try:
            with show_progress(f"Scanning {label}") as update_progress:
                dataset = read_aligned_split(discovered, reader, None, update_progress)
        except DatasetError as error:
            if isinstance(error, EmptySplitError) and train_set is not None:
                action = "Training will hold out validation images." if name == "val" else "It cannot be evaluated."
                reports.append(SplitReport(name, problems=[Problem.from_error(error, "empty split", action)]))
            else:
                reports.append(SplitReport(name, error=str(error)))
            continue
        problems: list[Problem] = [] if train_set is None else compare_splits(train_set, dataset)
        if name == "train":
            train_set = dataset
        problems += find_pixel_problems(dataset, parsed_range)
        if decode:
            with show_progress(f"Decoding {label}") as update_progress:
                problems += find_decoding_problems(dataset, update_progress, get_default_worker_count())
        reports.append(SplitReport.from_dataset(name, dataset, training_size, list(dict.fromkeys(problems))))

    # A problem of an image that is in several splits is counted once.
    problem_count = len({problem for report in reports for problem in report.problems})
    errors = list(dict.fromkeys(report.error for report in reports if report.error))
    if as_json:
        splits = [report.to_json() for report in reports]
        typer.echo(
            json.dumps(
                {"source": discovered.source, "size": training_size, "problems": problem_count, "splits": splits}
            )
        )
    elif not all(report.error for report in reports):
        for report in reports:
            stdout.print(*report.to_text(training_size, limit), "", sep="\n")
        if problem_count or not errors:
            stdout.print(f"{format_count(problem_count, 'problem')}." if problem_count else "No problems.")
    if errors:
        raise DatasetError("\n".join(errors))
    if problem_count:
        raise typer.Exit(1)
