"""The loaders and options behind the stored files. They use only the public API, so every release can build them."""

import json
from pathlib import Path

lazy import torch
lazy import transformers

import oblong
lazy from oblong.integrations import torch as oblong_torch
lazy from oblong.integrations.transformers import Trainer

VERSION_1 = Path(__file__).with_name("version_1")

LOADERS = {
    "plain": lambda dataset: oblong.Loader(dataset, 96, 4, seed=3),
    "recipe": lambda dataset: oblong.Loader(
        dataset,
        96,
        4,
        augment=oblong.Augment(mixup=0.3, degrees=5, scale=(0.6, 1.3)),
        recipe=oblong.Recipe(tiles=3),
        epochs=4,
        close_mosaic=2,
        scales=(0.75, 1),
        repeats=[2] + [1] * (len(dataset) - 1),
    ),
    "evaluation": lambda dataset: oblong.Loader.for_evaluation(dataset, 96, 4),
    "dataset_loader": lambda dataset: oblong_torch.DatasetLoader(
        [(oblong.read_image(path), 0) for path in dataset.paths], dataset.sizes, 96, 4, fill=7
    ),
    "batch_sampler": lambda dataset: oblong_torch.BatchSampler(dataset.sizes, 96, 4, seed=5),
}

ALL_TRAINER_OPTIONS = {
    "size": (64, 128),
    "max_shapes": 3,
    "recipe": oblong.Recipe(tiles=3, balance=0.25, density=0.75, max_weight=2, small=0.5, narrow=0.4),
    "val": "/datasets/val.json",
    "images": "/datasets/images",
    "holdout": 0.2,
    "min_visible": 0.3,
    "min_side": 3,
    "max_aspect": 20,
    "cache": "disk",
    "workers": 1,
}


def read_stored_json(name):
    return json.loads((VERSION_1 / name).read_text())


def list_batch_indices(batches):
    """Return each batch's image indices. A sampler's batch is a list of indices."""
    return [[int(index) for index in (batch if isinstance(batch, list) else batch.indices)] for batch in batches]


def train_with_transformers(dataset, output_directory, checkpoint=None, seed=0):
    """Train to step 4, with a checkpoint at step 2, and return the image indices of each step."""
    step_indices = []

    class Model(torch.nn.Linear):
        def forward(self, indices):
            step_indices.append(indices.tolist())
            return {"loss": self.weight.sum()}

    loader = oblong_torch.Loader(
        dataset, 96, 4, seed=seed, augment=oblong.Augment(), convert=lambda b: {"indices": torch.tensor(b.indices)}
    )
    arguments = transformers.TrainingArguments(
        str(output_directory), max_steps=4, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    Trainer(Model(1, 1), arguments, train_dataset=loader).train(resume_from_checkpoint=checkpoint)
    return step_indices
