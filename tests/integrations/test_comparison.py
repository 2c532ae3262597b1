import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from ultralytics import YOLO
from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset

from oblong import open_splits
from oblong.integrations.ultralytics.comparison.jobs import build_job
from oblong.integrations.ultralytics.comparison.process import run_monitored
from oblong.integrations.ultralytics.comparison.records import EpochRecord, RunRecord
from oblong.integrations.ultralytics.comparison.results import Workload, summarize_run
from oblong.integrations.ultralytics.comparison.sampling import SamplingRecorder, count_phase_epochs
from oblong.integrations.ultralytics.comparison.settings import resolve_settings
from oblong.integrations.ultralytics.comparison.staging import stage_dataset
from tests.integrations.tiny_models import write_model_config
from tests.integrations.trainers.training import TRAINERS
from tests.synthetic_datasets import write_dataset

SUBSET_WORKLOAD = Workload(
    epochs=50, train_image_count=1000, val_image_count=200, staged_train_image_count=100, staged_val_image_count=20
)


def read_stock_labels(config_path, task):
    data = check_det_dataset(str(config_path))
    return YOLODataset(img_path=data["train"], data=data, task=task, augment=False).labels


@pytest.mark.parametrize("task", TRAINERS)
def test_stage_dataset_gives_stock_the_source_labels(tmp_path, task):
    source = write_dataset(tmp_path / "source", 6, task=task, val=2, object_counts=[1])
    first, second = (source.parent / f"labels/train/000{index}.txt" for index in (0, 1))
    first.write_text(first.read_text() + second.read_text())
    second.write_text("")
    splits = open_splits(source)

    staged = stage_dataset({"train": splits.train, "val": splits.val}, task, tmp_path / "staged")

    pairs = list(zip(read_stock_labels(staged, task), read_stock_labels(source, task), strict=True))
    assert [len(actual["cls"]) for actual, _ in pairs] == [2, 0, 1, 1, 1, 1]
    for actual, expected in pairs:
        assert actual["shape"] == expected["shape"]
        for key in ("cls", "bboxes", "segments", *(["keypoints"] if task == "pose" else [])):
            np.testing.assert_allclose(actual[key], expected[key], atol=1e-5)


@pytest.mark.parametrize(
    ("task", "side", "close_mosaic", "expected_closed"),
    [
        ("pose", "stock", 10, [False, False, True, True]),
        ("obb", "oblong", 10, [False, False, True, True]),
        ("detect", "oblong", 0, [False, False, False]),
        ("detect", "stock", 1000, [True, True, True]),
    ],
)
def test_sampling_recorder_without_budget_samples_each_phase(tmp_path, task, side, close_mosaic, expected_closed):
    model, recorder = YOLO(write_model_config(tmp_path, task)), SamplingRecorder(0, False)
    start_time = time.perf_counter()
    closing_epochs, capture_end_times = [], []

    class Trainer(TRAINERS[task] if side == "oblong" else model.task_map[task]["trainer"]):
        def _close_dataloader_mosaic(self):
            closing_epochs.append(self.epoch)
            super()._close_dataloader_mosaic()

        def _model_train(self):
            super()._model_train()
            if self.epoch == 0:  # where graphs are captured
                capture_end_times.append(time.perf_counter())

    for event, callback in recorder.get_callbacks().items():
        model.add_callback(event, callback)
    data = write_dataset(tmp_path / "data", 24, task=task, val=4)
    settings = {"imgsz": 64, "batch": 4, "epochs": 300, "plots": False, "device": "cpu", "project": tmp_path}
    model.train(trainer=Trainer, data=str(data), close_mosaic=close_mosaic, **settings)
    record = recorder.build_record(model.trainer)

    epochs = record.epochs
    assert record.setup_seconds > capture_end_times[0] - start_time
    assert [epoch.is_mosaic_closed for epoch in epochs] == expected_closed
    assert closing_epochs == [index for index, is_closed in enumerate(expected_closed) if is_closed][:1]
    assert [epoch.step_count for epoch in epochs] == [1, 2, 1, 2][: len(epochs)]
    assert all(epoch.image_count == 4 * epoch.step_count for epoch in epochs)
    assert sum(epoch.validation_seconds is not None for epoch in epochs) == 2
    assert model.trainer.epochs == 300


def test_summarize_run_recovers_known_costs():
    """100 images a second with mosaic and 200 without; validation takes 0.5 s plus 0.05 s an image."""
    mosaic = EpochRecord(is_mosaic_closed=False, is_warmup=False, step_count=10, image_count=100, training_seconds=1)
    closed = replace(mosaic, is_mosaic_closed=True, training_seconds=0.5)
    first_use = {"first_use_step_count": 1, "first_use_image_count": 10, "first_use_seconds": 5.1}
    epochs = [
        replace(mosaic, is_warmup=True, training_seconds=1 + 2, is_checkpoint_timed=False),
        replace(mosaic, training_seconds=1 + 5, validation_seconds=1.5 + 3, checkpoint_seconds=0.2, **first_use),
        replace(closed, is_warmup=True, training_seconds=0.5 + 1, is_checkpoint_timed=False),
        replace(closed, validation_seconds=1.5, validation_batch_seconds=1, checkpoint_seconds=0.2, end_seconds=30),
    ]
    counts = {"batch_size": 10, "train_image_count": 100, "val_image_count": 20, "peak_gpu_bytes": None}
    record = RunRecord(
        device="", validates_each_epoch=True, setup_seconds=4, total_seconds=32, epochs=epochs, metrics={}, **counts
    )

    result = summarize_run(record, SUBSET_WORKLOAD, count_phase_epochs(50, 10), 0)

    assert [phase.images_per_second for phase in result.phases] == pytest.approx([100, 200])
    assert result.startup_seconds == pytest.approx(4 + 2 + 5 + 1 + 3)
    assert result.validation_seconds == pytest.approx(0.5 + 0.05 * 200)
    assert result.total_seconds == pytest.approx(15 + 40 * 10 + 10 * 5 + 50 * (10.5 + 0.2) + (2 + 9))


def test_build_job_for_subset_keeps_step_count_and_cached_fraction(tmp_path):
    settings = resolve_settings({"epochs": "50", "fraction": "0.5"}, {}, {"cache": 10**9, "size": (96, 160)})

    phase_epochs = count_phase_epochs(SUBSET_WORKLOAD.epochs, settings.args.close_mosaic)
    stock, oblong = (
        build_job(side, "m", settings, SUBSET_WORKLOAD, phase_epochs, 1, tmp_path) for side in ("stock", "oblong")
    )

    assert stock.settings == oblong.settings == {"epochs": 500, "close_mosaic": 100, "imgsz": 160}
    assert stock.options is None
    assert {name: oblong.options[name] for name in oblong.option_names} == {"cache": 10**8, "size": (96, 160)}


def test_run_monitored_counts_and_kills_descendants(tmp_path):
    grandchild = "import time; block = b'x' * 200_000_000; print(flush=True); time.sleep(600)"
    child = (
        "import os, subprocess, sys, time\n"
        f"worker = subprocess.Popen([sys.executable, '-c', {grandchild!r}], stdout=subprocess.PIPE)\n"
        "print(worker.pid, flush=True); worker.stdout.readline(); time.sleep(2); os._exit(3)"
    )

    status, peak_bytes = run_monitored([sys.executable, "-c", child], {}, tmp_path / "log")

    assert status == 3
    assert 2e8 < peak_bytes < 3e8
    pid = int((tmp_path / "log").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
