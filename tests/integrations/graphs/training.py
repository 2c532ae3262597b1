"""Short training runs of small models with the blocks and heads of YOLO11 and YOLO26."""

from contextlib import contextmanager

import torch
import yaml
from ultralytics import YOLO
from ultralytics.engine.trainer import BaseTrainer

from oblong.integrations.ultralytics import DetectionTrainer, OBBTrainer, PoseTrainer, SegmentationTrainer
from tests.integrations.trainers.training import record_log
from tests.synthetic_datasets import write_dataset

TRAINERS = {"detect": DetectionTrainer, "segment": SegmentationTrainer, "pose": PoseTrainer, "obb": OBBTrainer}
HEADS = {
    "detect": ("Detect", []),
    "segment": ("Segment", [8, 16]),
    "pose": ("Pose", ["kpt_shape"]),
    "obb": ("OBB", [1]),
}
# Four steps an epoch, of which one is short. The last epoch has no mosaic, and so other canvases.
TRAIN_ARGS = {"imgsz": 64, "batch": 4, "epochs": 2, "close_mosaic": 1, "device": "cpu", "amp": False, "plots": False}
TRAIN_ARGS |= {"optimizer": "SGD", "lr0": 0.002, "warmup_epochs": 0, "val": False}


def write_small_dataset(directory, task="detect"):
    return write_dataset(directory, 14, task=task, val=2, sizes=[(48, 96), (96, 48)], sides=(0.3, 0.6))


def write_small_model(directory, task="detect", family="yolo11"):
    layers = [[-1, 1, "Conv", [channels, 3, 2]] for channels in (8, 16, 16)]
    layers += [[-1, 1, "C3k2", [32, False, 0.5]], [-1, 1, "Conv", [32, 3, 2]]]
    head, head_args = HEADS[task]
    config = {"nc": 3, "kpt_shape": [4, 3], "backbone": layers}
    if family == "yolo26":
        config |= {"end2end": True, "reg_max": 1}
        head += "" if task == "detect" else "26"
    config["head"] = [[[3, 4], 1, head, ["nc", *head_args]]]
    (path := directory / f"small-{family}-{task}.yaml").write_text(yaml.safe_dump(config))
    return str(path)


class AwkwardSteps:
    """Accumulates two batches, which Ultralytics does not do in short runs, and empties each epoch's first two."""

    def _build_train_pipeline(self):
        super()._build_train_pipeline()
        self.accumulate, self.batch_count = 2, 0

    def preprocess_batch(self, batch):
        if self.batch_count % len(self.train_loader) < 2:
            batch |= {key: batch[key][:0] for key in ("batch_idx", "cls", "bboxes", "keypoints") if key in batch}
            batch |= {key: batch[key] * 0 for key in ("masks", "sem_masks") if key in batch}
        self.batch_count += 1
        return super().preprocess_batch(batch)


@contextmanager
def record_graph_messages():
    """Yield a list that receives the log lines about CUDA graphs when the block ends."""
    messages = []
    with record_log() as lines:
        yield messages
    messages += [line for line in lines if "CUDA graphs" in line]


def run_training(model, data, *mixins, cuda_graphs, callbacks=(), **args):
    """Return the trainer after a run, with its log lines about CUDA graphs as `graph_messages`."""
    network = YOLO(model)
    for event, callback in callbacks:
        network.add_callback(event, callback)
    trainer = type("Trainer", (*mixins, TRAINERS[network.task].with_options(cuda_graphs=cuda_graphs, max_shapes=2)), {})
    with record_graph_messages() as messages:
        network.train(trainer=trainer, data=str(data), project=str(data.parent.parent / "runs"), **TRAIN_ARGS | args)
    network.trainer.graph_messages = messages
    return network.trainer


def assert_same_weights(actual_trainer, expected_trainer, atol=2e-5):
    for get_model in (lambda trainer: trainer.model, lambda trainer: trainer.ema.ema):
        actual, expected = (get_model(trainer).state_dict() for trainer in (actual_trainer, expected_trainer))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=atol)


def assert_graphs_used(trainer):
    (message,) = trainer.graph_messages
    assert "match the eager step" in message


def assert_checkpoint_equals_stock(trainer):
    """Save the trainer's present state through oblong's copies and through Ultralytics' own, and compare the files."""
    assert trainer.is_using_graphs
    checkpoints = []
    for save_model in (type(trainer).save_model, BaseTrainer.save_model):
        save_model(trainer)
        checkpoints.append(torch.load(trainer.last, "cpu", weights_only=False))
    actual, expected = checkpoints
    assert actual.keys() == expected.keys() and type(actual["optimizer"]) is dict
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    tensors = [(saved["ema"].state_dict(), saved["optimizer"]["state"]) for saved in checkpoints]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    for module, expected_module in zip(actual["ema"].modules(), expected["ema"].modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(expected_module), vars(expected_module).keys())
    assert all(parameter.dtype == torch.float32 for parameter in trainer.ema.ema.parameters())
