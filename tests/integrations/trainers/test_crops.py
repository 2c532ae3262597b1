import json
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
import ultralytics
from torch.nn.modules.module import register_module_forward_pre_hook

from oblong import Loader, OptionError, open_dataset
from oblong.integrations.ultralytics import RTDETR, YOLO, DetectionTrainer
from oblong.integrations.ultralytics.crops import tile_selection
from oblong.integrations.ultralytics.crops.settings import complete_crop_settings, resolve_crop_options
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.tasks import Task
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS, write_model_config
from tests.integrations.trainers.training import TRAINERS, run_training
from tests.processes import run_python
from tests.synthetic_datasets import write_dataset

requires_tiles = pytest.mark.skipif(not tile_selection.HAS_TILED_INFERENCE, reason="needs tiled inference")
SIZES = ((256, 384), (192, 288))
TRAIN_ARGS = {name: value for name, value in QUICK_TRAIN_ARGS.items() if name != "imgsz"}
LEARNING_ARGS = {
    "epochs": 14,
    "close_mosaic": 2,
    "hsv_s": 0.2,
    "optimizer": "AdamW",
    "lr0": 0.005,
    "overlap_mask": False,
}


def train_model(directory, data, task="detect", **settings):
    model = YOLO(write_model_config(directory, task))
    model.train(data=str(data), project=str(directory), **TRAIN_ARGS | {"epochs": 1} | settings)
    return model


@pytest.fixture(scope="module")
def large_data_yaml(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("large"), 8, val=2, sizes=SIZES, sides=(0.1, 0.2))


@pytest.fixture(scope="module", params=TRAINERS)
def trained_model(request, tmp_path_factory):
    directory, task = tmp_path_factory.mktemp("crops"), request.param
    data = write_dataset(directory / "data", 40, task=task, val=14, sizes=SIZES, sides=(0.12, 0.22))
    return train_model(directory, data, task, tile=96, **LEARNING_ARGS)


@pytest.fixture
def input_sizes():
    """The (height, width) of every image batch that a model receives."""
    sizes = []

    def record_size(module, inputs):
        if isinstance(module, ultralytics.nn.modules.Conv) and module.conv.in_channels == 3:
            sizes.append(tuple(inputs[0].shape[2:]))

    with register_module_forward_pre_hook(record_size):
        yield sizes


def validate_model(model, **settings):
    metrics = model.val(plots=False, project=str(model.ckpt["train_args"]["project"]), overlap_mask=False, **settings)
    return {name: value for name, value in metrics.results_dict.items() if "mAP" in name}


def test_tile_training_learns_and_validates_whole_images(trained_model, input_sizes):
    trainer = trained_model.trainer
    assert trainer.train_loader.loader.plan.canvases == [(96, 96)] and len(trainer.train_loader.dataset) > 80
    assert 0 < trained_model.ckpt["train_results"]["val/box_loss"][-1] < 3
    metrics = validate_model(YOLO(trainer.best))
    assert set(input_sizes) >= {(288, 416), (224, 320)}
    for name, value in metrics.items():
        assert value == pytest.approx(trainer.metrics[name], abs=0.003)
        assert value > (0.15 if "95" in name else 0.4), name


def test_prediction_and_export_keep_the_source_scale(trained_model, input_sizes):
    model = YOLO(trained_model.trainer.best)
    paths = open_dataset(trained_model.trainer.args.data, "val").paths[:2]
    results = model.predict([cv2.imread(str(path)) for path in paths], verbose=False)
    assert input_sizes[-2:] == list(SIZES)
    for path, size, result in zip(paths, SIZES, results, strict=True):
        [expected] = ultralytics.YOLO(model.ckpt_path).predict(path, imgsz=max(size), verbose=False)
        assert len(result) and result.summary() == expected.summary()
    model.predict(paths[0], imgsz=192, verbose=False)
    assert input_sizes[-1] == (128, 192)
    assert model.overrides["imgsz"] == 352  # the median long side, for Ultralytics' own class
    model.export(format="onnx", simplify=False)
    assert input_sizes[-1] == (256, 352)


def test_images_beyond_the_memory_limit_use_tiles_or_fail_clearly(trained_model, input_sizes, monkeypatch):
    model, path = YOLO(trained_model.trainer.best), open_dataset(trained_model.trainer.args.data, "val").paths[0]
    monkeypatch.setattr(tile_selection, "_get_budget_bytes", lambda device: 1)
    if not tile_selection.HAS_TILED_INFERENCE:
        for call in (lambda: validate_model(model), lambda: model(path), lambda: model(path, tile=96)):
            with pytest.raises(OptionError, match="pip install -U ultralytics"):
                call()
        return
    [result], [expected] = model(path), ultralytics.YOLO(model.ckpt_path)(path, tile=96, imgsz=96)
    assert len(result) and result.summary() == expected.summary()
    input_sizes.clear()
    monkeypatch.setattr(Task, "validation_margin", 0)  # so that the windows are those of Ultralytics
    metrics = validate_model(model)
    assert max(map(max, input_sizes[2:])) == 96  # after the warm-up
    for name, value in validate_model(ultralytics.YOLO(model.ckpt_path), tile=96, imgsz=96).items():
        assert "95" not in name or metrics[name] == pytest.approx(value, abs=0.08), name


@requires_tiles
def test_objects_larger_than_the_crop_are_detected(tmp_path):
    data = write_dataset(tmp_path / "data", 60, val=20, sizes=SIZES[:1], sides=(0.55, 0.8), object_counts=[1])
    model = train_model(tmp_path, data, crop=96, **LEARNING_ARGS)
    untiled_metrics = validate_model(ultralytics.YOLO(model.trainer.best))
    assert model.trainer.metrics["metrics/mAP50(B)"] > 0.5 > untiled_metrics["metrics/mAP50(B)"]


@requires_tiles
def test_semantic_crop_training_validates_on_tiles(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", 12, task="segment", val=4, sizes=SIZES)
    model = train_model(tmp_path, data, "semantic", crop=96, **LEARNING_ARGS | {"epochs": 5})
    monkeypatch.setattr(tile_selection, "_get_budget_bytes", lambda device: 1)
    tiled_miou = model.val(plots=False, project=str(tmp_path)).results_dict["metrics/mIoU"]
    assert 0.3 < tiled_miou == pytest.approx(model.trainer.metrics["metrics/mIoU"], abs=0.03)


@pytest.mark.parametrize(
    ("settings", "canvas", "resized_size"),
    [
        ({"size": 192, "crop": 64}, (64, 64), (128, 192)),
        ({"imgsz": 192, "crop": (64, 96)}, (64, 96), (128, 192)),
        ({"tile": True, "imgsz": 64}, (64, 64), SIZES[0]),
        ({"tile": 128, "imgsz": 64}, (64, 64), (128, 192)),
    ],
)
def test_settings_select_the_crop_and_fine_tuning_inherits_it(
    large_data_yaml, tmp_path, settings, canvas, resized_size
):
    model = train_model(tmp_path, large_data_yaml, **settings)
    plans = [model.trainer.train_loader.loader.plan]
    model.train(data=str(large_data_yaml), project=str(tmp_path), epochs=1, **TRAIN_ARGS)
    for plan in (*plans, model.trainer.train_loader.loader.plan):
        assert (plan.crop, tuple(plan.resized_sizes[0])) == (canvas, resized_size)


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [(DetectionTrainer, {"tile": 128}), (DetectionTrainer.with_options(crop=64), {"imgsz": 192})],
)
def test_crop_run_resumes_with_the_same_batches(large_data_yaml, tmp_path, trainer, settings):
    settings = settings | {"epochs": 3, "close_mosaic": 1}
    interrupted = run_training(large_data_yaml, tmp_path, trainer, interrupt=True, **settings)
    resumed = run_training(large_data_yaml, tmp_path, model=interrupted.last, resume=True)
    batches = [
        batch for batch in run_training(large_data_yaml, tmp_path, trainer, **settings).batches if batch["epoch"]
    ]
    assert all(torch.equal(a["img"], b["img"]) for a, b in zip(resumed.batches, batches, strict=True))


def test_two_ranks_share_the_crops_of_an_epoch(large_data_yaml, tmp_path):
    module = "tests.integrations.trainers.two_rank_training"
    run_python("-m", module, write_model_config(tmp_path), large_data_yaml, tmp_path, 48, cwd=tmp_path)
    steps = [*map(json.loads, (tmp_path / f"{rank}.jsonl").read_text().splitlines()) for rank in range(2)]
    loader = Loader(open_dataset(large_data_yaml), crop=96, source_scale=2, batch_size=8)
    expected_counts = dict(zip(map(str, loader.data.paths), loader.plan.canvas_counts, strict=True))
    assert Counter([*step[1] for step in steps if step[0] == 0]) == expected_counts
    assert {tuple(step[2]) for step in steps} == {(96, 96)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"imgsz": 640}, (160, 640, 1)),
        ({"imgsz": 128}, (None, None, 1)),
        ({"crop": 320}, (320, None, 0.25)),
        ({"crop": None}, (None, None, 1)),
        ({"source_scale": 0.5}, (160, None, 0.5)),
    ],
)
def test_fine_tuning_changes_only_the_passed_crop_setting(settings, expected):
    complete_crop_settings(settings, TrainerOptions(crop=160, source_scale=0.25))
    assert (settings.get("crop"), settings.get("size"), settings.get("source_scale", 1)) == expected


@requires_tiles
def test_tiled_validation_of_coco_json_is_rejected(tmp_path):
    with pytest.raises(OptionError, match=r"needs a data\.yaml"):
        YOLO(write_model_config(tmp_path)).val(data="annotations.json", tile=64)


def test_tile_with_crop_and_crop_with_rtdetr_are_rejected(large_data_yaml, tmp_path):
    with pytest.raises(OptionError, match="sets both size and crop"):
        resolve_crop_options(TrainerOptions(crop=64), {"tile": 64})
    with pytest.raises(OptionError, match="RT-DETR cannot train on crops"):
        RTDETR(write_model_config(tmp_path, "rtdetr")).train(data=str(large_data_yaml), project=str(tmp_path), crop=64)


def test_attention_lowers_the_whole_image_limit(monkeypatch):
    monkeypatch.setattr(tile_selection, "get_available_memory", lambda: np.inf)
    monkeypatch.setattr(tile_selection, "HAS_TILED_INFERENCE", True)
    models = [ultralytics.YOLO(name).model for name in ("yolov8n.yaml", "yolo26n.yaml")]
    selectors = [
        tile_selection.TileSelector.from_model(model, TrainerOptions(crop=640), "detect", 300) for model in models
    ]
    assert [selector.select_tile((4000, 6016)) for selector in selectors] == [None, 3072]
