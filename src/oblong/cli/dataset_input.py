"""Opening a dataset for a command, with a progress bar and its problems on stderr."""

from contextlib import suppress
from pathlib import Path

from oblong.cli.console import show_progress, stderr
from oblong.errors import DatasetError, EmptySplitError, OptionError
lazy from oblong.datasets import Dataset, open_dataset
lazy from oblong.datasets.class_alignment import align_class_ids
lazy from oblong.datasets.discovery import discover_splits
lazy from oblong.datasets.opening import read_aligned_split, read_split
lazy from oblong.reports.formatting import format_problem_summary


def open_split(source: Path, split: str, images: Path | None, figure_path: Path | None) -> Dataset:
    """Open one split of `source`. `figure_path`, which the command will write, must not be a file of any split."""
    with show_progress("Scanning") as update_progress:
        dataset = open_dataset(source, split, images=images, progress=update_progress)
    if figure_path and figure_path.exists():
        datasets = [dataset]
        for reader in discover_splits(source, images).get_all_readers().values():
            with suppress(DatasetError):
                datasets.append(read_split(reader))
        paths = (path for other in datasets for path in (*other.paths, *(other.semantic_paths or ())))
        if any(path and path.name == figure_path.name and figure_path.samefile(path) for path in paths):
            raise OptionError(f"{figure_path} is one of the dataset's own files. Choose another output path.")
    print_problems(dataset)
    return dataset


def open_all_splits(source: Path, split: str | None, images: Path | None) -> dict[str, Dataset]:
    """Open every split of `source`, or only `split`, with the same class ids."""
    discovered = discover_splits(source, images)
    readers = {split: discovered.get_reader(split)} if split else discovered.get_all_readers()
    if discovered.is_single_split and not split:
        readers = {name: reader for name, reader in readers.items() if reader == discovered.main}
    datasets: dict[str, Dataset] = {}
    for name, reader in readers.items():
        try:
            with show_progress(f"Scanning {name}") as update_progress:
                dataset = read_aligned_split(discovered, reader, None, update_progress)
        except DatasetError as error:
            if not datasets or not (name == "test" or isinstance(error, EmptySplitError)):
                raise
            stderr.print(f"The {name} split is skipped: {error}")  # a data.yaml often declares one that does not exist
            continue
        print_problems(dataset)
        for first_name in list(datasets)[:1]:
            datasets[first_name], dataset = align_class_ids(datasets[first_name], dataset)
        datasets[name] = dataset
    return datasets


def print_problems(dataset: Dataset) -> None:
    for line in format_problem_summary(dataset.problems):
        stderr.print(line)
