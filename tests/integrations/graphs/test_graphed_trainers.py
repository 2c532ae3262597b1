import random
import shutil
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from ultralytics.nn.modules import C3k2

from oblong.integrations.ultralytics.acceleration import graphed_loss
from oblong.integrations.ultralytics.acceleration.static_loss import StaticDetectionLoss
from tests.integrations.graphs.emulation import is_host_access
from tests.integrations.graphs.training import (
    TRAINERS,
    AwkwardSteps,
    assert_checkpoint_equals_stock,
    assert_graphs_used,
    assert_same_weights,
    run_training,
    write_small_dataset,
    write_small_model,
)
from tests.processes import TWO_RANK_ARGS, make_import_blocker, run_python


@pytest.fixture(scope="module")
def detect_inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("graphs")
    return write_small_model(directory), write_small_dataset(directory / "data")


@pytest.fixture(scope="module")
def eager_trainer(detect_inputs):
    return run_training(*detect_inputs, cuda_graphs=False)


def assert_fallback(trainer, reason):
    assert trainer.graph_messages[-1].startswith("oblong: Training without CUDA graphs, because")
    assert reason in trainer.graph_messages[-1] and "\n" not in trainer.graph_messages[-1]


@pytest.mark.parametrize("family", ["yolo11", "yolo26"])
@pytest.mark.parametrize("task", TRAINERS)
def test_graphed_run_ends_on_eager_weights(task, family, tmp_path, emulation):
    inputs = write_small_model(tmp_path, task, family), write_small_dataset(tmp_path / "data", task), AwkwardSteps
    graphed, eager = (run_training(*inputs, cuda_graphs=value, freeze=1, cls_pw=0.5) for value in (True, False))
    assert_graphs_used(graphed)
    assert emulation.replay_count >= (3 if task == "detect" else 2) * 8  # for each step
    assert_same_weights(graphed, eager)
    actual, expected = (trainer.read_results_csv() for trainer in (graphed, eager))
    for name in expected.keys() - {"time"}:
        assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-4), name


def test_resumed_graphed_run_ends_on_eager_weights(tmp_path, emulation):
    model, data = write_small_model(tmp_path, family="yolo26"), write_small_dataset(tmp_path / "data")
    path = tmp_path / "first_epoch.pt"
    copy_checkpoint = "on_model_save", lambda trainer: trainer.epoch or shutil.copy(trainer.last, path)
    run_training(model, data, cuda_graphs=True, callbacks=[copy_checkpoint], epochs=3)
    graphed, eager = (run_training(path, data, cuda_graphs=value, resume=True, epochs=3) for value in (True, False))
    assert_graphs_used(graphed)
    assert graphed.start_epoch == 1
    assert_same_weights(graphed, eager)


def test_nan_recovery_ends_on_eager_weights_with_plain_checkpoints(detect_inputs, tmp_path, emulation):
    def corrupt_once(trainer):
        if trainer.epoch == 1 and not hasattr(trainer, "was_corrupted"):
            trainer.was_corrupted = True
            next(trainer.model.parameters()).data.fill_(torch.nan)

    def copy_checkpoint(trainer):
        shutil.copy(trainer.last, tmp_path / f"{trainer.options.cuda_graphs}.pt")

    callbacks = [("on_train_epoch_start", corrupt_once), ("on_model_save", copy_checkpoint)]
    graphed, eager = (
        run_training(*detect_inputs, cuda_graphs=value, callbacks=callbacks, val=True) for value in (True, False)
    )
    assert_graphs_used(graphed)
    assert_same_weights(graphed, eager)
    code = f"import torch; model = torch.load({str(tmp_path / 'True.pt')!r}, weights_only=False)['ema']\n"
    run_python(
        "-c", make_import_blocker("oblong") + code + "assert all('forward' not in vars(m) for m in model.modules())"
    )


def test_out_of_memory_retry_captures_the_smaller_batch(detect_inputs, emulation):
    class FailingOnFullBatch:
        def preprocess_batch(self, batch):
            batch = super().preprocess_batch(batch)
            if len(batch["img"]) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return batch

    graphed, eager = (run_training(*detect_inputs, FailingOnFullBatch, cuda_graphs=value) for value in (True, False))
    assert ["match the eager step" in message for message in graphed.graph_messages] == [True, True]
    assert graphed.batch_size == 2
    assert_same_weights(graphed, eager)


def test_two_graphed_ranks_end_on_eager_weights(tmp_path):
    model, data = write_small_model(tmp_path, "pose", "yolo26"), write_small_dataset(tmp_path / "data", "pose")
    run_python(*TWO_RANK_ARGS, "-m", "tests.integrations.graphs.two_ranks", model, data, cwd=tmp_path)
    results = {name: [torch.load(tmp_path / f"{name}-{rank}.pt") for rank in (0, 1)] for name in ("graphed", "eager")}
    assert all(result["replay_count"] > 16 for result in results["graphed"])
    torch.testing.assert_close(results["graphed"][0]["weights"], results["graphed"][1]["weights"], rtol=0, atol=0)
    torch.testing.assert_close(results["graphed"][0]["weights"], results["eager"][0]["weights"], rtol=1e-3, atol=2e-5)


def test_step_has_no_host_read(detect_inputs, emulation):
    class HostReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if is_host_access(operator, args):
                host_reads.append(operator)
            return operator(*args, **kwargs or {})

    def run_recorded_step(trainer):
        batch = next(iter(trainer.train_loader))
        with HostReadRecorder():
            trainer.model(trainer.preprocess_batch(batch))[0].sum().backward()
            trainer.optimizer_step()
        read_counts.append(len(host_reads))

    host_reads, read_counts = [], []
    for value in (True, False):
        run_training(*detect_inputs, cuda_graphs=value, callbacks=[("on_train_epoch_end", run_recorded_step)], epochs=1)
    assert read_counts[0] == 0 < read_counts[1]


def test_batch_above_the_largest_capacity_uses_the_eager_loss(detect_inputs, eager_trainer, emulation, monkeypatch):
    monkeypatch.setattr(graphed_loss, "CAPACITIES", (4, 8, 12))
    object_counts = []

    class Counting:
        def preprocess_batch(self, batch):
            object_counts.append(len(batch["cls"]))
            return super().preprocess_batch(batch)

    graphed = run_training(*detect_inputs, Counting, cuda_graphs=True)
    assert min(object_counts) <= 12 < max(object_counts)
    assert_graphs_used(graphed)
    assert_same_weights(graphed, eager_trainer)


@pytest.mark.parametrize(
    ("plant_error", "reason"),
    [
        (lambda losses: torch.cat([losses[:1] * 1.05, losses[1:]]), "the replayed loss differs"),
        (lambda losses: 2 * losses - losses.detach(), "the replayed gradient differs"),
        (lambda losses: losses * (losses.sum().item() >= 0), "synchronizes with the host"),
    ],
)
def test_planted_static_loss_error_falls_back(plant_error, reason, detect_inputs, eager_trainer, emulation):
    compute_losses = StaticDetectionLoss.__call__
    with mock.patch.object(StaticDetectionLoss, "__call__", lambda *args: plant_error(compute_losses(*args))):
        trainer = run_training(*detect_inputs, cuda_graphs=True)
    assert_fallback(trainer, reason)
    assert_same_weights(trainer, eager_trainer, atol=0)


def test_out_of_memory_in_capture_falls_back(detect_inputs, eager_trainer, emulation):
    with mock.patch.object(torch.cuda, "graph", side_effect=torch.OutOfMemoryError("CUDA out of memory.")):
        trainer = run_training(*detect_inputs, cuda_graphs=True)
    assert_fallback(trainer, "too little memory")
    assert_same_weights(trainer, eager_trainer, atol=0)


def test_out_of_memory_in_validation_falls_back(detect_inputs, eager_trainer, emulation):
    errors = [torch.OutOfMemoryError("CUDA out of memory.")]

    def fail_once(_):
        if errors:
            raise errors.pop()

    trainer = run_training(*detect_inputs, cuda_graphs=True, callbacks=[("on_val_batch_start", fail_once)], val=True)
    assert_fallback(trainer, "too little memory left for validation")
    assert_same_weights(trainer, eager_trainer)


def test_host_randomness_falls_back(detect_inputs, emulation):
    forward = C3k2.forward
    with mock.patch.object(C3k2, "forward", lambda *args: forward(*args) * random.choice([1, 1.001])):
        assert_fallback(run_training(*detect_inputs, cuda_graphs=True, epochs=1), "random numbers on the host")


def test_layer_frozen_by_a_callback_falls_back(detect_inputs, emulation):
    callbacks = [("on_train_epoch_start", lambda trainer: trainer.model.model[1].requires_grad_(trainer.epoch == 0))]
    graphed, eager = (run_training(*detect_inputs, cuda_graphs=value, callbacks=callbacks) for value in (True, False))
    assert_fallback(graphed, "changed after the capture")
    assert_same_weights(graphed, eager)


def test_multi_scale_falls_back(detect_inputs, emulation):
    assert_fallback(run_training(*detect_inputs, cuda_graphs=True, epochs=1, multi_scale=0.1, imgsz=96), "multi_scale")
    assert emulation.replay_count == 0


@pytest.mark.parametrize(("name", "value"), [("compile", True), ("distill_model", "teacher.pt"), ("quantize", 8)])
def test_setting_with_another_step_is_an_eager_reason(name, value, eager_trainer, monkeypatch):
    assert eager_trainer.find_eager_reason() is None
    monkeypatch.setattr(eager_trainer.args, name, value)
    assert eager_trainer.find_eager_reason() == f"{name}={value} is set"


def test_cpu_falls_back_silently_unless_graphs_are_requested(detect_inputs):
    assert run_training(*detect_inputs, cuda_graphs=None, epochs=1).graph_messages == []
    assert_fallback(run_training(*detect_inputs, cuda_graphs=True, epochs=1), "the device is cpu")


@pytest.mark.parametrize("optimizer", ["AdamW", "MuSGD"])
def test_checkpoint_equals_stock(optimizer, detect_inputs, emulation):
    callbacks = [("on_model_save", assert_checkpoint_equals_stock)]
    assert_graphs_used(run_training(*detect_inputs, cuda_graphs=True, callbacks=callbacks, optimizer=optimizer))
