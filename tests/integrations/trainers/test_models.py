"""`from oblong.integrations.ultralytics import YOLO`, from training to export."""

import copy
import shutil

import numpy as np
import onnx
import pytest
import ultralytics
from ultralytics.utils import DEFAULT_CFG_DICT

import oblong
from oblong.integrations.ultralytics import (
    RTDETR,
    YOLO,
    DetectionTrainer,
    RTDETRTrainer,
    SemanticSegmentationTrainer,
    checkpoints,
)
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS, write_model_config
from tests.integrations.trainers.training import TrainingInterruptedError, interrupt_training, record_log, run_training
from tests.synthetic_datasets import write_dataset

WIDE_IMAGE = np.zeros((60, 300, 3), np.uint8)


def record_batch_sizes(model):
    """Return the set that receives the (height, width) of each validation batch of `model`."""
    sizes = set()
    model.add_callback("on_val_end", lambda validator: sizes.update(b["img"].shape[2:] for b in validator.dataloader))
    return sizes


def get_prediction_size(model, **settings):
    model.predict(WIDE_IMAGE, **settings)
    return model.predictor.preprocess([WIDE_IMAGE]).shape[2:]


def get_onnx_input_size(model):
    dimensions = onnx.load(model.export(format="onnx", simplify=False)).graph.input[0].type.tensor_type.shape.dim
    return tuple(dimension.dim_value for dimension in dimensions[2:])


def test_fixed_imgsz_persists_through_resume_val_predict_and_export(data_yaml, tmp_path):
    model = YOLO(write_model_config(tmp_path))
    model.add_callback("on_model_save", interrupt_training)
    settings = QUICK_TRAIN_ARGS | {"imgsz": (96, 160), "epochs": 2, "rect": True}
    with pytest.raises(TrainingInterruptedError):
        model.train(data=str(data_yaml), project=str(tmp_path), **settings)
    assert model.trainer.train_loader.loader.plan.canvases == [(96, 160)]

    resumed = YOLO(model.trainer.last)
    with record_log() as log:
        resumed.train(resume=True)
    assert resumed.trainer.start_epoch == 1
    assert {batch["img"].shape[2:] for batch in resumed.trainer.train_loader} == {(96, 160)}
    assert log[-1].endswith("export(format='onnx', imgsz=(96, 160))")

    for model in (resumed, YOLO(resumed.trainer.best)):
        sizes = record_batch_sizes(model)
        model.val(plots=False, project=str(tmp_path))
        assert sizes == {(96, 160)}
        assert get_prediction_size(model) == (96, 160)
    assert get_prediction_size(model, imgsz=320) == (64, 320)
    assert get_onnx_input_size(model) == (96, 160)


def test_val_uses_the_holdout_of_the_run_after_the_dataset_moved(tmp_path):
    data = write_dataset(tmp_path / "data", 30)
    data.write_text(data.read_text().replace("val: images/train\n", ""))
    trainer = run_training(data, tmp_path, DetectionTrainer.with_options(holdout=0.3), seed=3)
    expected_names = [path.name for path in trainer.test_loader.dataset.dataset.paths]
    model, validators = YOLO(trainer.best), []
    model.add_callback("on_val_end", validators.append)
    model.val(plots=False, project=str(tmp_path))
    model.val(data=shutil.move(data.parent, tmp_path / "moved") / "data.yaml", plots=False, project=str(tmp_path))
    assert [[path.name for path in v.dataloader.dataset.dataset.paths] for v in validators] == [expected_names] * 2
    with pytest.raises(oblong.DatasetError, match="does not exist"):
        model.val(plots=False, project=str(tmp_path))


def test_tune_runs_trials_on_oblongs_trainer(data_yaml, tmp_path):
    with record_log() as log:
        YOLO(write_model_config(tmp_path)).tune(
            data=str(data_yaml), iterations=2, epochs=1, project=str(tmp_path), **QUICK_TRAIN_ARGS | {"imgsz": (64, 96)}
        )
    assert sum(line.endswith("imgsz=(64, 96))") for line in log) == 2
    assert (tmp_path / "tune/best_hyperparameters.yaml").exists()


def test_rtdetr_trains_validates_predicts_and_exports_on_rectangles(tmp_path):
    data = write_dataset(tmp_path / "data", 48, val=16, sizes=[(64, 128)], sides=(0.4, 0.7), object_counts=[1, 2])
    model = RTDETR(write_model_config(tmp_path, "rtdetr"))
    settings = QUICK_TRAIN_ARGS | {"imgsz": 128, "epochs": 25, "mosaic": 0, "optimizer": "AdamW", "lr0": 0.005}
    model.train(data=str(data), project=str(tmp_path), **settings)
    assert isinstance(model.trainer, RTDETRTrainer)
    assert model.trainer.train_loader.loader.plan.canvases == [(64, 128)]
    name = "metrics/mAP50(B)"
    assert type(YOLO(model.trainer.best)) is RTDETR
    sizes = record_batch_sizes(model)
    assert model.val(plots=False, project=str(tmp_path)).results_dict[name] == model.trainer.metrics[name] > 0.1
    assert sizes == {(64, 128)}
    assert get_prediction_size(model) == (32, 128)
    assert get_onnx_input_size(model) == (64, 128)
    square_settings = {"data": str(data), "plots": False, "project": str(tmp_path)}
    stock_map = ultralytics.RTDETR(model.trainer.best).val(**square_settings).results_dict[name]
    assert model.val(rect=False, **square_settings).results_dict[name] == pytest.approx(stock_map, abs=0.003)


def test_semantic_model_learns_and_matches_stock_validation(tmp_path):
    sizes = [(54, 96), (96, 72)]
    data = write_dataset(tmp_path / "data", 48, task="segment", val=16, sizes=sizes, sides=(0.5, 0.8))
    model = YOLO(write_model_config(tmp_path, "semantic"))
    settings = QUICK_TRAIN_ARGS | {"epochs": 8, "close_mosaic": 2, "optimizer": "AdamW", "lr0": 0.01, "cls_pw": 0.5}
    model.train(data=str(data), project=str(tmp_path), **settings | {"plots": True})
    assert isinstance(model.trainer, SemanticSegmentationTrainer)
    assert list(model.names.values()) == ["red", "green", "blue", "background"]
    settings = {"data": str(data), "plots": False, "project": str(tmp_path)}
    stock_miou = ultralytics.YOLO(model.trainer.best).val(**settings).results_dict["metrics/mIoU"]
    assert stock_miou > 0.35
    assert model.trainer.metrics["metrics/mIoU"] == pytest.approx(stock_miou, abs=0.003)
    assert model.val(save_json=True, **settings).results_dict["metrics/mIoU"] == pytest.approx(stock_miou, abs=0.003)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("yolo11n-cls.yaml", {}, "ClassificationModel"),
        ("yolov8n-worldv2.yaml", {}, "WorldModel"),
        ("yoloe-11n.yaml", {}, "YOLOEModel"),
        *([("rtdetr-l.yaml", {"tile": True}, "tile=True")] if "tile" in DEFAULT_CFG_DICT else []),
    ],
)
def test_other_models_use_the_stock_trainer_with_one_log_line(name, settings, reason, monkeypatch):
    def interrupt_construction(trainer, *args, **kwargs):
        raise TrainingInterruptedError(type(trainer).__module__)

    model = copy.deepcopy(YOLO(name))
    monkeypatch.setattr(ultralytics.engine.trainer.BaseTrainer, "__init__", interrupt_construction)
    with record_log() as log, pytest.raises(TrainingInterruptedError, match=r"^ultralytics\."):
        model.train(data="data", **settings)
    assert [reason in line for line in log if line.startswith("oblong:")] == [True]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("yolo11n-cls.yaml", "classify"),
        ("yolov8n-worldv2.yaml", "YOLO-World"),
        ("yoloe-11n.yaml", "YOLOE"),
        (None, "RT-DETR"),
    ],
)
def test_other_models_are_rejected_by_name_under_trainer_argument(name, family, data_yaml, tmp_path):
    model = ultralytics.YOLO(name) if name else ultralytics.RTDETR(write_model_config(tmp_path, "rtdetr"))
    with pytest.raises(oblong.OptionError, match=family):
        model.train(trainer=DetectionTrainer, data=str(data_yaml), project=str(tmp_path), device="cpu")


def test_finished_fixed_shape_checkpoint_is_fine_tuned_but_not_resumed(data_yaml, tmp_path):
    settings = QUICK_TRAIN_ARGS | {"data": str(data_yaml), "project": str(tmp_path), "epochs": 1}
    del settings["imgsz"]
    model = YOLO(write_model_config(tmp_path))
    model.train(imgsz=(64, 96), **settings)
    model = YOLO(model.trainer.last)
    with pytest.raises(oblong.OptionError, match="unfinished run"):
        model.train(resume=True)
    model.train(recipe=None, min_side=3, **settings)
    loader = model.trainer.train_loader.loader
    assert (list(loader.plan.canvases), loader.recipe, loader.augment.min_side) == ([(64, 96)], None, 3)

    renamed_yaml = data_yaml.with_name("renamed.yaml")
    renamed_yaml.write_text(data_yaml.read_text().replace("green", "lime"))
    with record_log() as log:
        model.val(data=str(renamed_yaml), plots=False, project=str(tmp_path))
    renamed_yaml.unlink()
    assert any("matched by id" in line and "lime" in line for line in log)


def test_best_checkpoint_is_written_before_last(data_yaml, tmp_path, monkeypatch):
    names = []
    monkeypatch.setattr(checkpoints, "write_atomic", lambda path, content: names.append(path.name))
    run_training(data_yaml, tmp_path, interrupt=True)
    assert names == ["best.pt", "last.pt"]
