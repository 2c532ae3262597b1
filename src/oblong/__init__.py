"""Rectangular training for vision models, with shuffling, mosaic and several GPUs."""

from oblong.notebook import PNG_RENDERERS
lazy from oblong.augmentation.config import Augment
lazy from oblong.augmentation.recipe import Recipe
lazy from oblong.datasets import Dataset, Problem, open_dataset, open_splits
lazy from oblong.errors import DatasetError, OblongError, OptionError
lazy from oblong.exporting.placements import read_placements
lazy from oblong.geometry.labels import Labels
lazy from oblong.geometry.letterbox import letterbox
lazy from oblong.geometry.letterbox_batch import letterbox_batch
lazy from oblong.geometry.placement import Placement
lazy from oblong.geometry.sizing import Sizing
lazy from oblong.io.image_decoding import read_image
lazy from oblong.loading.batch import Batch
lazy from oblong.loading.loader import Loader
lazy from oblong.planning.plan import Plan
lazy from oblong.planning.steps import Step
lazy from oblong.reports.average_precision import compute_map
lazy from oblong.visualization.batch_grid import render_batch_png
lazy from oblong.visualization.plan_figure import render_plan_png

__version__ = "0.1.0"

# The lambdas defer the import of Matplotlib until a notebook displays an object.
PNG_RENDERERS.update({"batch": lambda batch: render_batch_png(batch), "plan": lambda plan: render_plan_png(plan)})

__all__ = [
    "Augment",
    "Batch",
    "Dataset",
    "DatasetError",
    "Labels",
    "Loader",
    "OblongError",
    "OptionError",
    "Placement",
    "Plan",
    "Problem",
    "Recipe",
    "Sizing",
    "Step",
    "compute_map",
    "letterbox",
    "letterbox_batch",
    "open_dataset",
    "open_splits",
    "read_image",
    "read_placements",
]
