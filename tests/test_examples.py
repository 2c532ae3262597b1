"""The examples run as scripts, and each one learns."""

import ast
import re

import numpy as np
import pytest
import torch

from tests.integrations.tiny_models import write_model_config
from tests.processes import ROOT, TWO_RANK_ARGS, make_import_blocker, run_python
from tests.synthetic_datasets import write_dataset

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 8, val=4, sizes=[(64, 96)], sides=(0.3, 0.6))


def parse_losses(process):
    return list(map(float, re.findall(r"loss (\S+)\n", process.stdout)))


def parse_map50(process):
    return ast.literal_eval(process.stdout.splitlines()[-1])["mAP50"]


@pytest.mark.parametrize(("name", "launcher"), [("torchrun_loop", TWO_RANK_ARGS), ("accelerate_loop", ())])
def test_loop_example_resumes_and_reduces_loss(name, launcher, data, tmp_path):
    first, resumed = (run_python(*launcher, EXAMPLES / f"{name}.py", data, 96, count, cwd=tmp_path) for count in (1, 4))
    assert re.findall(r"epoch (\d)", first.stdout + resumed.stdout) == ["0", "1", "2", "3"]
    assert parse_losses(resumed)[-1] < 0.9 * parse_losses(first)[0]
    assert 0 <= parse_map50(resumed) <= 1


def test_yolov3_example_reduces_loss(data, tmp_path):
    losses = parse_losses(run_python(EXAMPLES / "yolov3_loop.py", data, 96, 16, cwd=tmp_path))
    assert len(losses) == 16
    assert np.mean(losses[-3:]) < 0.9 * np.mean(losses[:3])


def test_lightning_example_reduces_loss_and_saves_loader_state(data, tmp_path):
    first, later = (run_python(EXAMPLES / "lightning_module.py", data, 96, count, cwd=tmp_path) for count in (1, 4))
    assert parse_losses(later)[-1] < 0.9 * parse_losses(first)[-1]
    assert 0 <= parse_map50(later) <= 1
    (checkpoint,) = tmp_path.glob("lightning_logs/version_1/checkpoints/*.ckpt")
    (state,) = torch.load(checkpoint, weights_only=False)["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert state["epoch"] * 2 + state["step"] == 8


def test_detr_example_trains_every_step(data, tmp_path):
    from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    initial = DetrForObjectDetection(DetrConfig(backbone_config=backbone, **small))
    initial.save_pretrained(tmp_path / "tiny")
    DetrImageProcessor().save_pretrained(tmp_path / "tiny")
    assert 0 <= parse_map50(run_python(EXAMPLES / "detr_trainer.py", data, 96, 2, tmp_path / "tiny", cwd=tmp_path)) <= 1
    trained = DetrForObjectDetection.from_pretrained(tmp_path / "detr/checkpoint-8")
    assert trained.config.id2label == {0: "red", 1: "green", 2: "blue"}
    # The box head gets a gradient only if the targets have boxes.
    assert not torch.equal(trained.bbox_predictor.layers[-1].bias, initial.bbox_predictor.layers[-1].bias)


def test_onnx_example_matches_ultralytics(tmp_path):
    from ultralytics import YOLO

    from oblong.integrations.ultralytics import DetectionTrainer
    from tests.integrations.tiny_models import QUICK_TRAIN_ARGS

    data, model = write_dataset(tmp_path / "data", 64, sides=(0.3, 0.6)), YOLO(write_model_config(tmp_path))
    settings = QUICK_TRAIN_ARGS | {"epochs": 15, "optimizer": "AdamW", "lr0": 0.005, "project": str(tmp_path)}
    model.train(trainer=DetectionTrainer, data=str(data), **settings)
    image_paths = sorted(data.parent.rglob("*.png"))[:12]
    predict_args = {
        "imgsz": (96, 128),
        "rect": False,
        "iou": 0.7,
    }  # Ultralytics' default `iou` differs between releases
    expected = np.concatenate([model.predict(path, **predict_args)[0].boxes.xyxy for path in image_paths])
    exported = model.export(format="onnx", imgsz=(96, 128), simplify=False)

    code = make_import_blocker("torch") + (EXAMPLES / "onnx_inference.py").read_text()
    lines = run_python("-c", code, exported, 96, 128, *image_paths).stdout.splitlines()
    assert len(expected) > 3
    np.testing.assert_allclose([list(map(float, line.split()[-4:])) for line in lines], expected, atol=1.5)
