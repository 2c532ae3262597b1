"""Callbacks that time a training call. They synchronize the device only at the boundaries of a measurement."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from ultralytics.utils.torch_utils import get_cpu_info

from oblong.integrations.ultralytics.comparison.records import EpochRecord, RunRecord

type Trainer = Any  # Ultralytics sets most attributes of a trainer dynamically


class Recorder:
    """Records each epoch of one training call, which starts when this object is created.

    Each method named `on_*` is the Ultralytics callback of that name.
    """

    def __init__(self) -> None:
        self.epochs: list[EpochRecord] = []
        self._epoch: EpochRecord | None = None
        self._device = torch.device("cpu")
        self._seen_shapes: set[tuple[int, ...]] = set()
        self._is_batch_pending = False
        self._batch_image_count = 0
        self._first_use_start: float | None = None
        self._setup_seconds = 0.0
        self._call_start = self._interval_start = self._validation_batch_start = time.perf_counter()

    def get_callbacks(self) -> dict[str, Callable[..., None]]:
        return {name: getattr(self, name) for name in dir(self) if name.startswith("on_")}

    def build_record(self, trainer: Trainer) -> RunRecord:
        """Return the measurements. Call this as soon as `YOLO.train` returns."""
        is_cuda = self._device.type == "cuda"
        total_seconds = self._read_clock() - self._call_start
        device_name = get_cpu_info() if self._device.type == "cpu" else str(self._device)
        return RunRecord(
            device=torch.cuda.get_device_name(self._device) if is_cuda else device_name,
            batch_size=int(trainer.batch_size),
            train_image_count=len(trainer.train_loader.dataset),
            val_image_count=len(trainer.test_loader.dataset),
            validates_each_epoch=bool(trainer.args.val),
            setup_seconds=self._setup_seconds,
            total_seconds=total_seconds,
            epochs=self.epochs,
            metrics=_get_map_metrics(trainer),
            peak_gpu_bytes=torch.cuda.max_memory_reserved(self._device) if is_cuda else None,
        )

    def on_pretrain_routine_end(self, trainer: Trainer) -> None:
        self._device = trainer.device
        # Callbacks do not receive the batch. An eager CPU step has no significant cost for a new shape.
        tracks_shapes = self._device.type != "cpu" or bool(trainer.args.compile)
        trainer.preprocess_batch = partial(self._observe_batch, trainer.preprocess_batch, tracks_shapes)

    def on_train_epoch_start(self, trainer: Trainer) -> None:
        self._epoch = self._create_epoch_record(trainer)

    def on_train_batch_start(self, trainer: Trainer) -> None:
        assert self._epoch is not None
        # Setup ends at the first step, so it includes graph capture and any attempt that ran out of memory.
        if not self.epochs and not self._epoch.step_count:
            self._end_interval()
            self._setup_seconds = self._interval_start - self._call_start
        self._is_batch_pending = True
        self._first_use_start = None

    def on_train_batch_end(self, trainer: Trainer) -> None:
        assert self._epoch is not None
        self._epoch.step_count += 1
        self._epoch.image_count += self._batch_image_count
        if self._first_use_start is not None:
            self._epoch.first_use_seconds += self._read_clock() - self._first_use_start
            self._epoch.first_use_step_count += 1
            self._epoch.first_use_image_count += self._batch_image_count

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        assert self._epoch is not None
        self._epoch.training_seconds = self._end_interval()
        self._epoch.is_complete = self._epoch.step_count == len(trainer.train_loader)

    def on_val_start(self, validator: object) -> None:
        self._validation_batch_start = time.perf_counter()

    def on_val_batch_end(self, validator: object) -> None:
        if self._epoch is not None:  # the validator has synchronized the device for its own profile
            self._epoch.validation_batch_seconds = time.perf_counter() - self._validation_batch_start

    def on_val_end(self, validator: object) -> None:
        if self._epoch is not None and self._epoch.training_seconds:
            self._epoch.validation_seconds = self._end_interval()

    def on_fit_epoch_end(self, trainer: Trainer) -> None:
        if self._epoch is None:  # the final evaluation runs this callback too
            return
        self._epoch.checkpoint_seconds = self._end_interval()
        self._epoch.end_seconds = self._interval_start - self._call_start
        if self._epoch.validation_seconds is not None:
            self._epoch.metrics = _get_map_metrics(trainer)
        self.epochs.append(self._epoch)
        self._epoch = None

    def _create_epoch_record(self, trainer: Trainer) -> EpochRecord:
        is_closed = trainer.epoch >= trainer.epochs - trainer.args.close_mosaic
        is_warmup = not self.epochs or self.epochs[-1].is_mosaic_closed != is_closed
        return EpochRecord(is_mosaic_closed=is_closed, is_warmup=is_warmup)

    def _observe_batch(
        self, preprocess: Callable[..., dict[str, torch.Tensor]], tracks_shapes: bool, batch: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        # Only the training loop's call counts. Another call may run inside a graph capture, which forbids a sync.
        is_training_step, self._is_batch_pending = self._is_batch_pending, False
        batch = preprocess(batch)
        if is_training_step:
            self._batch_image_count = len(batch["img"])
            shape = tuple(batch["img"].shape) if tracks_shapes else ()
            if shape not in self._seen_shapes:
                self._seen_shapes.add(shape)
                self._first_use_start = self._read_clock()
        return batch

    def _end_interval(self) -> float:
        """Return the seconds since the previous call, so that consecutive intervals cover the whole run."""
        start, self._interval_start = self._interval_start, self._read_clock()
        return self._interval_start - start

    def _read_clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        elif self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def _get_map_metrics(trainer: Trainer) -> dict[str, float]:
    return {name.removeprefix("metrics/"): float(value) for name, value in trainer.metrics.items() if "mAP" in name}
