import shutil
from collections import defaultdict

import torch
from ultralytics import YOLO

from oblong.integrations.ultralytics import DetectionTrainer
from oblong.integrations.ultralytics.acceleration import canvas_mixin
from tests.integrations.graphs.training import TRAIN_ARGS, write_small_model
from tests.synthetic_datasets import write_dataset


def train_and_record(model, data, directory, options=None, **args):
    """Return the trainer and the images of each epoch. The first epoch's checkpoint is copied to `directory`."""
    images = defaultdict(list)

    class Recording(DetectionTrainer.with_options(**options or {})):
        def preprocess_batch(self, batch):
            images[self.epoch].append(batch["img"].clone())
            return super().preprocess_batch(batch)

    network = YOLO(model)
    network.add_callback("on_model_save", lambda trainer: trainer.epoch or shutil.copy(trainer.last, directory))
    network.train(trainer=Recording, data=str(data), project=str(directory / "runs"), **TRAIN_ARGS | args)
    return network.trainer, images


def get_canvases(images):
    return [{tuple(batch.shape[2:]) for batch in batches} for batches in images.values()]


def test_selected_canvases_are_used_and_resumed_on_another_device(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", 16, val=2, sizes=[(32, 64), (32, 64), (64, 32), (64, 64)])
    model = write_small_model(tmp_path)
    monkeypatch.setattr(canvas_mixin, "estimate_shape_cost", lambda *_: 30_000)
    _, images = train_and_record(model, data, tmp_path, epochs=3)
    assert get_canvases(images) == [{(32, 64)}, {(32, 64)}, {(32, 64), (64, 64)}]

    monkeypatch.setattr(canvas_mixin, "estimate_shape_cost", lambda *_: 1e12)
    _, resumed_images = train_and_record(tmp_path / "last.pt", data, tmp_path, epochs=3, resume=True)
    torch.testing.assert_close(dict(resumed_images), {epoch: images[epoch] for epoch in (1, 2)})
    assert get_canvases(train_and_record(model, data, tmp_path)[1]) == [{(64, 64)}] * 2
    assert get_canvases(train_and_record(model, data, tmp_path, {"max_shapes": 2})[1]) == [{(32, 64), (64, 64)}] * 2
