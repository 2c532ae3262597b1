"""Dataset readers. Every format fills one flat table, and nothing is written to a dataset's directory."""

lazy from oblong.datasets.dataset import Dataset
lazy from oblong.datasets.opening import open_dataset
lazy from oblong.datasets.problems import Problem
lazy from oblong.datasets.splits import Splits, open_splits

__all__ = [
    "Dataset",
    "Problem",
    "Splits",
    "open_dataset",
    "open_splits",
]
