import json
import shutil
import signal

import cv2
import numpy as np
import pytest
import tifffile
import torch
from ultralytics import YOLO
from ultralytics.data.augment import LetterBox
from ultralytics.data.utils import polygon2mask
from ultralytics.utils import DEFAULT_CFG_DICT
from ultralytics.utils.ops import resample_segments

import oblong
from oblong.integrations.ultralytics import YOLO as OblongYOLO
from oblong.integrations.ultralytics import DetectionTrainer
from oblong.integrations.ultralytics.mask_targets import build_mask_targets
from tests.datasets import samples
from tests.integrations.tiny_models import write_model_config
from tests.integrations.trainers import killed_training
from tests.integrations.trainers.training import NO_AUGMENTATION, TRAINERS, count_instances, run_training
from tests.processes import make_import_blocker, run_python
from tests.synthetic_datasets import OBJECT_COUNTS, read_files, write_dataset

requires_tile_setting = pytest.mark.skipif("tile" not in DEFAULT_CFG_DICT, reason="needs `tile` and imgsz=-1")


@pytest.mark.parametrize("task", TRAINERS)
def test_trainer_learns_and_matches_stock_validation(task, tmp_path):
    data = write_dataset(tmp_path / "data", 96, task=task, val=40, sides=(0.3, 0.6))
    original_files = read_files(data.parent)
    settings = {"epochs": 20, "close_mosaic": 3, "hsv_s": 0.2, "optimizer": "AdamW", "lr0": 0.005}
    # The synthetic objects are transparent. Neither trainer learns masks that hide one behind another.
    settings["overlap_mask"] = False
    trainer = run_training(data, tmp_path, TRAINERS[task].with_options(max_shapes=4), **settings)
    assert read_files(data.parent) == original_files
    assert trainer.train_loader.loader.recipe.tiles == {"detect": 5, "segment": 2, "pose": 2, "obb": 5}[task]
    assert len({batch["img"].shape[2:] for batch in trainer.batches}) > 1

    settings = {"data": str(data), "plots": False, "project": str(tmp_path), "overlap_mask": False}
    stock_metrics = YOLO(trainer.best).val(**settings).results_dict
    assert OblongYOLO(trainer.best).val(**settings).results_dict == pytest.approx(stock_metrics, abs=0.003)
    names = [name for name in stock_metrics if "mAP" in name]
    assert len(names) == (4 if task in ("segment", "pose") else 2)
    for name in names:
        assert trainer.metrics[name] == pytest.approx(stock_metrics[name], abs=0.003), name
        assert stock_metrics[name] > (0.15 if "95" in name else 0.4), name


def test_trainer_resamples_large_jpegs_as_prediction_does(tmp_path):
    data = write_dataset(tmp_path / "data", 4, sizes=[(600, 900)], suffix=".jpg")
    [batch] = run_training(data, tmp_path, **NO_AUGMENTATION).batches
    for path, image in zip(batch["im_file"], batch["img"], strict=True):
        expected = LetterBox(96, auto=True)(image=cv2.imread(path))[..., ::-1]
        assert np.array_equal((image * 255).round().permute(1, 2, 0), expected)


def test_trainer_applies_selection_flip_and_loader_settings(data_yaml, tmp_path):
    settings = {"fraction": 0.5, "classes": [0, 2], "single_cls": True, "cache": False, "workers": 1}
    trainer = run_training(data_yaml, tmp_path, **settings, **NO_AUGMENTATION | {"fliplr": 1})
    dataset = oblong.open_dataset(data_yaml)
    paths = list(map(str, dataset.paths))
    selected_paths = sorted(name for batch in trainer.batches for name in batch["im_file"])
    assert len(set(selected_paths)) == len(selected_paths) == 12
    assert selected_paths != paths[:12]
    assert (trainer.train_loader.num_workers, trainer.options.cache) == (1, False)
    for batch in trainer.batches:
        assert not batch["cls"].any()
        for row, name in enumerate(batch["im_file"]):
            labels, width = dataset.labels[paths.index(name)], dataset.sizes[paths.index(name), 1]
            source_centers = labels.boxes[np.isin(labels.classes, [0, 2])][:, ::2].mean(1) / width
            centers = batch["bboxes"][batch["batch_idx"] == row, 0].numpy()
            assert centers.shape == source_centers.shape
            assert ((centers - 0.5) * (source_centers - 0.5) <= 1e-4).all()  # mirrored


def test_seed_determines_batches_with_default_options(data_yaml, tmp_path):
    first, same, other = (run_training(data_yaml, tmp_path, seed=seed) for seed in (1, 1, 2))
    assert all(torch.equal(a["img"], b["img"]) for a, b in zip(first.batches, same.batches, strict=True))
    assert first.batches[0]["im_file"] != other.batches[0]["im_file"]
    assert first.options.cache is True and first.train_loader.num_workers > 0
    assert first.train_loader.loader.recipe == oblong.Recipe()


def test_close_mosaic_and_multi_scale_take_effect(data_yaml, tmp_path):
    batches = run_training(data_yaml, tmp_path, epochs=3, close_mosaic=1, multi_scale=0.4).batches
    max_counts = [max(count_instances(b).max() for b in batches if b["epoch"] == epoch) for epoch in range(3)]
    assert [count > max(OBJECT_COUNTS) for count in max_counts] == [True, True, False]
    assert len({max(batch["img"].shape[2:]) for batch in batches}) > 1


def test_fixed_size_applies_to_training_and_validation(data_yaml, tmp_path):
    trainer = run_training(data_yaml, tmp_path, DetectionTrainer.with_options(size=(64, 128)))
    assert {batch["img"].shape[2:] for batch in [*trainer.batches, *trainer.test_loader]} == {(64, 128)}


def test_albumentations_transforms_are_applied(data_yaml, tmp_path):
    albumentations = pytest.importorskip("albumentations")
    for batch in run_training(data_yaml, tmp_path, augmentations=[albumentations.ToGray(p=1)]).batches:
        assert torch.equal(batch["img"][:, 0], batch["img"][:, 1])


def test_unknown_class_id_is_named(data_yaml, tmp_path):
    with pytest.raises(oblong.OptionError, match=r"classes=\[7\]"):
        run_training(data_yaml, tmp_path, classes=[7])


def test_unknown_option_is_named():
    with pytest.raises(oblong.OptionError, match="max_shape"):
        DetectionTrainer.with_options(max_shape=3)


def test_download_entry_is_not_run(data_yaml, tmp_path):
    data = shutil.copytree(data_yaml.parent, tmp_path / "data") / "data.yaml"
    script = json.dumps(f"open({str(tmp_path / 'marker')!r}, 'w')")
    data.write_text(f"path: /no/such/directory\ndownload: {script}\n{data.read_text()}")
    assert run_training(data, tmp_path).best.exists()
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("write", [samples.write_darknet, samples.write_coco, samples.write_voc])
def test_other_formats_train_without_conversion(write, tmp_path):
    trainer = run_training(write(tmp_path / "data"), tmp_path, DetectionTrainer.with_options(holdout=0.5), imgsz=128)
    assert YOLO(trainer.best).names == {0: "cat", 1: "dog"}
    validators = []
    model = OblongYOLO(trainer.best)
    model.add_callback("on_val_end", validators.append)
    model.val(plots=False, project=str(tmp_path))
    assert validators[0].dataloader.dataset.im_files == trainer.test_loader.dataset.im_files


@pytest.mark.parametrize("channels", [1, 5])
def test_declared_channel_count_is_used(channels, tmp_path):
    data = write_dataset(tmp_path / "data", 8, suffix=".tif")
    for path in data.parent.rglob("*.tif"):
        pixels = np.resize(oblong.read_image(path).transpose(2, 0, 1), (channels, *oblong.read_image(path).shape[:2]))
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="separate" if channels > 1 else None)
    data.write_text(f"channels: {channels}\n{data.read_text()}")
    assert {batch["img"].shape[1] for batch in run_training(data, tmp_path).batches} == {channels}


def test_checkpoint_predicts_and_exports_without_oblong(data_yaml, tmp_path):
    weights = run_training(data_yaml, tmp_path).best
    code = f"""
import numpy, ultralytics
model = ultralytics.YOLO({str(weights)!r})
assert model.predict(numpy.zeros((60, 90, 3), "uint8"))[0].orig_shape == (60, 90)
model.export(format="onnx", simplify=False)
"""
    run_python("-c", make_import_blocker("oblong") + code)
    assert weights.with_suffix(".onnx").exists()


def test_killed_run_resumes_with_its_options_and_closed_mosaic(data_yaml, tmp_path):
    result = run_python("-m", killed_training.__name__, write_model_config(tmp_path), data_yaml, tmp_path, check=False)
    assert result.returncode == -signal.SIGKILL
    resumed = run_training(data_yaml, tmp_path, model=tmp_path / "run/weights/last.pt", resume=True)
    uninterrupted = run_training(data_yaml, tmp_path, killed_training.TRAINER, **killed_training.SETTINGS)
    expected_batches = [batch for batch in uninterrupted.batches if batch["epoch"] >= 3]
    assert all(torch.equal(a["img"], b["img"]) for a, b in zip(resumed.batches, expected_batches, strict=True))
    assert max(count_instances(batch).max() for batch in resumed.batches) <= max(OBJECT_COUNTS)
    assert resumed.options.recipe == oblong.Recipe(tiles=3)


def test_two_rank_launch_shards_images_and_allows_a_rank_without_validation_images(tmp_path):
    data_yaml = write_dataset(tmp_path / "data", 24, val=1)
    module = "tests.integrations.trainers.two_rank_training"
    run_python("-m", module, write_model_config(tmp_path), data_yaml, tmp_path, cwd=tmp_path)
    logs = [list(map(json.loads, (tmp_path / f"{rank}.jsonl").read_text().splitlines())) for rank in range(2)]
    for epoch in range(2):
        names = [name for log in logs for step in log if step[0] == epoch for name in step[1]]
        assert sorted(names) == list(map(str, oblong.open_dataset(data_yaml).paths))
    assert [step[2:] for step in logs[0]] == [step[2:] for step in logs[1]]
    assert (len({tuple(step[2]) for step in logs[0]}), logs[0][0][3]) == (2, 8)
    assert (tmp_path / "run/weights/best.pt").exists()


@pytest.mark.parametrize("overlap_mask", [True, False])
@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_training_masks_match_stock_rasterization(tmp_path, ratio, overlap_mask):
    dataset = oblong.open_dataset(write_dataset(tmp_path, 48, task="segment"))
    mismatch_count = cell_count = 0
    for batch in oblong.Loader(dataset, 96, 8, augment=oblong.Augment(mosaic=0, degrees=30, translate=0, scale=0.1)):
        labels, masks, _ = build_mask_targets(batch.labels, batch.canvas, ratio, overlap_mask, is_training=True)
        polygons = [resample_segments([parts[0]]) for parts in labels.values.polygons]
        expected = np.array([polygon2mask(batch.canvas, polygon, downsample_ratio=ratio) for polygon in polygons])
        if overlap_mask:
            instance_ids = np.arange(1, len(expected) + 1) - labels.offsets[labels.row_indices]
            groups = np.split(expected * instance_ids[:, None, None], labels.offsets[1:-1])
            expected = np.array([group.max(0, initial=0) for group in groups])
        mismatch_count += (masks != expected).sum()
        cell_count += np.count_nonzero(expected)
    assert mismatch_count < 0.015 * cell_count


@requires_tile_setting
def test_automatic_imgsz_is_used(tmp_path):
    data = write_dataset(tmp_path / "data", 2, sizes=[(400, 800)], sides=(0.02, 0.04))
    trainer = run_training(data, tmp_path, imgsz=-1)
    assert trainer.batches[0]["img"].shape[2:] == (416, 800)
