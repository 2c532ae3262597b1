"""Fill Numba's disk cache before oblong's side runs: compilation is paid once for an installation, not for a run."""

import numpy as np

from oblong.datasets import Dataset
from oblong.integrations.ultralytics.dataset_adapter import DatasetAdapter
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.tasks import Task
from oblong.loading.loader import Loader

_IMAGE_COUNT = 8
_IMAGE_SIZE = 96


def compile_loader_kernels(dataset: Dataset, task: Task, options: TrainerOptions) -> None:
    """Load a small batch of `dataset` with mosaic, and one without."""
    dataset = dataset.subset(np.argsort(-dataset.labels.lengths)[:_IMAGE_COUNT])
    augment = options.build_augment(task.args)
    loader = Loader(
        dataset,
        _IMAGE_SIZE,
        augment=augment,
        recipe=options.recipe,
        epochs=2,
        close_mosaic=1,
        workers=0,
        **options.pixel_options,
    )
    for epoch in range(2):
        list(loader.epoch(epoch, convert=DatasetAdapter(dataset, task).convert_batch))
