"""`python -m` this module with MODEL DATA PROJECT: a run that sends itself SIGKILL in its fourth epoch."""

import os
import signal
import sys

from ultralytics import YOLO

import oblong
from oblong.integrations.ultralytics import DetectionTrainer
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS

TRAINER = DetectionTrainer.with_options(size=(64, 128), recipe=oblong.Recipe(tiles=3))
SETTINGS = {"epochs": 5, "close_mosaic": 3}

if __name__ == "__main__":
    model = YOLO(sys.argv[1])
    model.add_callback("on_train_batch_end", lambda run: run.epoch == 3 and os.kill(os.getpid(), signal.SIGKILL))
    model.train(trainer=TRAINER, data=sys.argv[2], project=sys.argv[3], name="run", **SETTINGS, **QUICK_TRAIN_ARGS)
