"""Short training runs that record their batches."""

import contextlib
import logging
from logging.handlers import BufferingHandler

import torch
from ultralytics import YOLO

from oblong.integrations.ultralytics import DetectionTrainer, OBBTrainer, PoseTrainer, SegmentationTrainer
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS, write_model_config

TRAINERS = {"detect": DetectionTrainer, "segment": SegmentationTrainer, "pose": PoseTrainer, "obb": OBBTrainer}
NO_AUGMENTATION = dict.fromkeys(("mosaic", "scale", "translate", "hsv_h", "hsv_s", "hsv_v", "fliplr"), 0.0)


class BatchRecorder:
    """A trainer mixin that appends each preprocessed training batch, with its epoch, to `batches`."""

    def preprocess_batch(self, batch):
        batch = super().preprocess_batch(batch)
        vars(self).setdefault("batches", []).append(batch | {"epoch": self.epoch})
        return batch


class TrainingInterruptedError(Exception):
    pass


def run_training(data, directory, trainer=DetectionTrainer, model=None, interrupt=False, **settings):
    """Return the trainer after a run. With `interrupt`, the run stops after its first checkpoint."""
    network = YOLO(model or write_model_config(directory, trainer.task_class.name))
    if interrupt:
        network.add_callback("on_model_save", interrupt_training)
    recording_trainer = type(trainer.__name__, (BatchRecorder, trainer), {})
    settings = QUICK_TRAIN_ARGS | {"epochs": 1, "data": data and str(data), "project": str(directory)} | settings
    with contextlib.suppress(TrainingInterruptedError):
        network.train(trainer=recording_trainer, **settings)
    return network.trainer


def interrupt_training(trainer):
    raise TrainingInterruptedError


@contextlib.contextmanager
def record_log():
    """Yield a list that receives Ultralytics' log lines when the block ends."""
    handler, logger, lines = BufferingHandler(100_000), logging.getLogger("ultralytics"), []
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        lines += [record.getMessage() for record in handler.buffer]


def count_instances(batch):
    """Return the number of instances in each image of `batch`."""
    return torch.bincount(batch["batch_idx"].long(), minlength=len(batch["img"]))
