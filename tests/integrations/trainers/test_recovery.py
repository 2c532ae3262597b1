"""Interrupted writes, NaN losses and datasets that change during a run."""

import shutil
from pathlib import Path

import pytest
import torch

import oblong
from oblong.integrations.ultralytics import DetectionTrainer
from tests.integrations.trainers.training import TrainingInterruptedError, run_training
from tests.synthetic_datasets import write_dataset


@pytest.mark.parametrize("stage", ["epoch", "final"])
def test_interrupted_write_leaves_complete_checkpoints(data_yaml, tmp_path, monkeypatch, stage):
    weights_directory, open_path, save = tmp_path / "run/weights", Path.open, torch.save

    def truncate_second_checkpoint(path, mode="r", *args, **kwargs):
        stream = open_path(path, mode, *args, **kwargs)
        if mode == "wb" and "last" in path.name and (weights_directory / "last.pt").exists():
            stream.close()
            raise TrainingInterruptedError
        return stream

    def truncate_stripped_checkpoint(checkpoint, file, **kwargs):
        if isinstance(file, str | Path):
            Path(file).write_bytes(b"PK")
            raise TrainingInterruptedError
        save(checkpoint, file, **kwargs)

    if stage == "epoch":
        monkeypatch.setattr(Path, "open", truncate_second_checkpoint)
    else:
        monkeypatch.setattr(torch, "save", truncate_stripped_checkpoint)
    run_training(data_yaml, tmp_path, name="run", epochs=2)
    assert torch.load(weights_directory / "last.pt", weights_only=False)["epoch"] == {"epoch": 0, "final": 1}[stage]


def test_nan_recovery_uses_other_batches(data_yaml, tmp_path):
    class DivergingTrainer(DetectionTrainer):
        diverging_images = None

        def preprocess_batch(self, batch):
            """Return NaN for the first batch of epoch 1, whenever it occurs."""
            batch = super().preprocess_batch(batch)
            if self.epoch == 1 and self.diverging_images is None:
                self.diverging_images = batch["img"]
            if self.diverging_images is not None and torch.equal(batch["img"], self.diverging_images):
                batch["img"] = batch["img"] * torch.nan
            return batch

    trainer = run_training(data_yaml, tmp_path, DivergingTrainer, epochs=3, close_mosaic=1)
    assert [batch["epoch"] for batch in trainer.batches] == [0] * 3 + [1] * 6 + [2] * 3
    assert trainer.loss.isfinite()


def test_resume_after_dataset_change_names_the_change(tmp_path):
    data = write_dataset(tmp_path / "data", 20)
    original_yaml = data.read_text().replace("val: images/train\n", "")
    data.write_text(original_yaml)
    checkpoint = run_training(data, tmp_path, epochs=2, interrupt=True).last

    def assert_resume_fails(cause):
        with pytest.raises(oblong.OptionError, match=f"has changed.*{cause}"):
            run_training(None, tmp_path, model=checkpoint, resume=True)

    data.write_text(original_yaml.replace("- blue\n", "- blue\n- yellow\n"))
    assert_resume_fails("yellow")
    data.write_text(original_yaml)
    added_image = shutil.copy(tmp_path / "data/images/train/0000.png", tmp_path / "data/images/train/0000-copy.png")
    assert_resume_fails("image count")
    added_image.unlink()
    moved_data = shutil.move(data.parent, tmp_path / "moved") / "data.yaml"
    assert run_training(moved_data, tmp_path, model=checkpoint, resume=True).start_epoch == 1
