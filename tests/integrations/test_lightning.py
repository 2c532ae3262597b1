"""Lightning restarts differently from each kind of checkpoint, so the test resumes from every one, twice."""

import itertools

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import oblong
from oblong.integrations.lightning import ExactResume
from oblong.integrations.torch import Loader
from tests.synthetic_datasets import write_dataset

STEP_COUNT, EPOCH_COUNT = 3, 3


class Module(LightningModule):
    def __init__(self, data):
        super().__init__()
        self.data, self.batch_indices, self.weight = data, [], torch.nn.Parameter(torch.ones(1))

    def train_dataloader(self):
        return Loader(self.data, 64, 4)

    def val_dataloader(self):
        return Loader.for_evaluation(self.data, 64, 4)

    def training_step(self, batch, _):
        self.batch_indices.append(batch.indices.tolist())
        return self.weight.square().sum()

    def validation_step(self, batch, _):
        assert len(batch.images) == len(batch.placements)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("validation", [0, 1.0])
@pytest.mark.parametrize("interval", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=["steps", "epochs"])
def test_lightning_resumes_at_next_batch_from_every_checkpoint(tmp_path, interval, validation):
    data, runs = oblong.open_dataset(write_dataset(tmp_path, 4 * STEP_COUNT)), itertools.count()
    expected = [
        step.indices.tolist() for epoch in range(EPOCH_COUNT) for step in oblong.Plan(data.sizes, 64, 4).epoch(epoch)
    ]

    def run(checkpoint, completed_steps):
        module, directory = Module(data), tmp_path / str(next(runs))
        checkpoint_callback = ModelCheckpoint(
            directory, "{step}", save_top_k=-1, auto_insert_metric_name=False, **interval
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = Trainer(
            max_epochs=EPOCH_COUNT,
            callbacks=[checkpoint_callback, ExactResume()],
            limit_val_batches=validation,
            **quiet,
        )
        trainer.fit(module, ckpt_path=checkpoint)
        assert module.batch_indices == expected[completed_steps:], checkpoint
        return sorted((int(file.stem), file) for file in directory.glob("*.ckpt"))

    for completed_steps, checkpoint in run(None, 0)[:-1]:
        for later_steps, later_checkpoint in run(checkpoint, completed_steps)[:-1][:2]:
            run(later_checkpoint, later_steps)
