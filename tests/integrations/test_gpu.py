import pytest
import torch
from torch.utils._pytree import tree_leaves

import oblong
from oblong.integrations.torch import Loader
from oblong.integrations.ultralytics.acceleration.static_loss import StaticDetectionLoss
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
from tests.synthetic_datasets import write_dataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_batches_arrive_whole_while_the_gpu_lags_behind(tmp_path):
    data = oblong.open_dataset(write_dataset(tmp_path, 192))
    options = {"augment": oblong.Augment(), "workers": 4}
    busy, copies = torch.rand(4096, 4096, device="cuda"), []
    for batch in Loader(data, 640, 8, device="cuda", **options):
        assert batch.images.is_cuda and batch.images.dtype == torch.uint8
        for _ in range(10):  # the copy below runs long after the loop has let go of the batch
            busy @ busy
        copies.append([leaf.clone() for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)])
    for copied, batch in zip(copies, Loader(data, 640, 8, **options), strict=True):
        expected = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
        torch.testing.assert_close(copied, expected, rtol=0, atol=0, check_device=False)


@pytest.fixture
def exact_convolutions():
    """Turn off TF32, whose rounding would hide a small error."""
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("family", ["yolo11", "yolo26"])
@pytest.mark.parametrize("task", TRAINERS)
def test_graphed_run_ends_on_eager_weights(task, family, tmp_path, exact_convolutions):
    inputs = write_small_model(tmp_path, task, family), write_small_dataset(tmp_path / "data", task), AwkwardSteps
    args = {"device": 0, "freeze": 1, "cls_pw": 0.5, "val": True}
    graphed, eager = (run_training(*inputs, cuda_graphs=value, **args) for value in (True, False))
    assert_graphs_used(graphed)
    assert_same_weights(graphed, eager, atol=2e-4)


@pytest.mark.parametrize(
    ("task", "amp", "optimizer"),
    [("detect", True, "MuSGD"), ("segment", True, "AdamW"), ("pose", "bf16", "AdamW"), ("obb", True, "AdamW")],
)
def test_graphed_mixed_precision_run_learns(task, amp, optimizer, tmp_path):
    data = write_dataset(tmp_path / "data", 96, task=task, val=40, sides=(0.3, 0.6), object_counts=[1, 2])
    args = {"device": 0, "amp": amp, "imgsz": 96, "batch": 8, "epochs": 30, "close_mosaic": 5, "hsv_s": 0.2}
    args |= {"optimizer": optimizer, "lr0": 0.005 if optimizer == "AdamW" else 0.02, "warmup_epochs": 1, "save": False}
    trainer = run_training(write_small_model(tmp_path, task), data, cuda_graphs=True, **args)
    assert_graphs_used(trainer)
    assert min(value for name, value in trainer.metrics.items() if "mAP50(" in name) > 0.4


@pytest.mark.parametrize("optimizer", ["AdamW", "MuSGD", "SGD"])
def test_graphed_step_does_not_wait_and_saves_stock_checkpoints(optimizer, tmp_path):
    def run_checked_step(trainer):
        batch = next(iter(trainer.train_loader))
        trainer.train_loader.close()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.autocast("cuda"):
                loss, _ = trainer.model(trainer.preprocess_batch(batch))
            trainer.scaler.scale(loss.sum()).backward()
            trainer.optimizer_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    inputs = write_small_model(tmp_path, family="yolo26"), write_small_dataset(tmp_path / "data")
    args = {"device": 0, "amp": True, "optimizer": optimizer, "epochs": 1}
    assert_graphs_used(
        run_training(
            *inputs,
            cuda_graphs=True,
            callbacks=[("on_train_epoch_end", run_checked_step), ("on_model_save", assert_checkpoint_equals_stock)],
            **args,
        )
    )


def test_planted_static_loss_error_falls_back(tmp_path, monkeypatch):
    compute_losses = StaticDetectionLoss.__call__
    monkeypatch.setattr(StaticDetectionLoss, "__call__", lambda *args: compute_losses(*args) * 1.02)
    inputs = write_small_model(tmp_path), write_small_dataset(tmp_path / "data")
    (message,) = run_training(*inputs, cuda_graphs=True, device=0, amp=True).graph_messages
    assert "the replayed loss differs" in message


def test_failed_capture_falls_back(tmp_path, monkeypatch):
    compute_losses = StaticDetectionLoss.__call__
    monkeypatch.setattr(StaticDetectionLoss, "__call__", lambda *args: compute_losses(*args).cpu().cuda())
    inputs = write_small_model(tmp_path), write_small_dataset(tmp_path / "data")
    (message,) = run_training(*inputs, cuda_graphs=True, device=0, amp=True).graph_messages
    assert "the capture failed" in message
