"""oblong's batches against those of Ultralytics' own trainers, with all randomness off."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
import ultralytics
import yaml
from ultralytics.cfg import get_cfg
from ultralytics.utils import DEFAULT_CFG_DICT
from ultralytics.utils.ops import xywhr2xyxyxyxy

import oblong
from oblong.integrations.ultralytics import settings
from oblong.integrations.ultralytics.mask_targets import has_per_instance_validation_masks
from oblong.integrations.ultralytics.registry import get_trainer_class
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS, write_model_config
from tests.integrations.trainers.training import NO_AUGMENTATION
from tests.synthetic_datasets import write_dataset

RECTANGLES = ((54, 96), (96, 72), (96, 96), (64, 96))  # no resampling at imgsz=96, so the pixels must be equal
SQUARES = ((96, 96),)


def load_both_sides(data, directory, head, mode, **overrides):
    """Return the stock and oblong trainers, each with `samples`: the targets of `mode` by file name."""
    model = (ultralytics.RTDETR if head == "rtdetr" else ultralytics.YOLO)(write_model_config(directory, head))
    overrides = QUICK_TRAIN_ARGS | NO_AUGMENTATION | {"data": str(data), "project": str(directory)} | overrides
    overrides["augmentations"] = []  # disables the rare blurs that stock applies if Albumentations is installed
    oblong_class = get_trainer_class(model).with_options(**({"size": (96, 96)} if mode == "train" else {}))
    trainers = []
    for trainer_class in (model.task_map[model.task]["trainer"], oblong_class):
        trainer = trainer_class(overrides=overrides | {"model": model.cfg, "task": model.task})
        trainer.setup_model()
        trainer.stride = 32
        batches = trainer.get_dataloader(trainer.data[mode], 16, -1, mode)
        trainer.samples = {name: sample for batch in batches for name, sample in split_batch(batch, mode)}
        trainers.append(trainer)
    return trainers


def split_batch(batch, mode):
    """Yield the file name and the targets of each image, with its instances in a canonical order."""
    for index, name in enumerate(batch["im_file"]):
        sample = {key: batch[key][index] for key in ("img", "semantic_mask", "sem_masks") if key in batch}
        if mode == "val":
            gain, padding = batch["ratio_pad"][index]
            sample["geometry"] = torch.tensor([*batch["ori_shape"][index], *gain, *padding], dtype=torch.float32)
        if "cls" in batch:
            (rows,) = (batch["batch_idx"] == index).nonzero(as_tuple=True)
            order = (batch["cls"][rows].flatten() + batch["bboxes"][rows, 0].flatten()).argsort()
            sample |= {key: batch[key][rows[order]] for key in ("cls", "bboxes", "keypoints") if key in batch}
        if "masks" in batch:
            is_index_map = mode == "train" or not has_per_instance_validation_masks()
            sample["masks"] = (
                batch["masks"][index] == order[:, None, None] + 1 if is_index_map else batch["masks"][rows[order]] > 0
            )
            sample["sem_masks"] = (sample["sem_masks"] + 1) * sample["masks"].any(0)  # the loss ignores the background
        yield name, sample


def move_vertices_off_pixel_borders(label_directory):
    """Stock truncates each vertex to an integer, so on a pixel border a rounding error moves a whole edge."""
    for path in label_directory.rglob("*.txt"):
        rows = [line.split() for line in path.read_text().splitlines()]
        path.write_text(
            "".join(f"{row[0]} {' '.join(str(float(v) * 0.99 + 0.0013) for v in row[1:])}\n" for row in rows)
        )


def assert_same_samples(actual, expected, max_mask_error=0):
    assert actual.keys() == expected.keys()
    mismatch_counts, cell_counts = {}, {}
    for name, expected_sample in expected.items():
        assert actual[name].keys() == expected_sample.keys()
        for key, expected_value in expected_sample.items():
            value = actual[name][key]
            if not expected_value.numel():
                assert not value.numel()
            elif "mask" in key:
                assert value.shape == expected_value.shape
                mismatch_counts[key] = mismatch_counts.get(key, 0) + (value != expected_value).sum()
                cell_counts[key] = cell_counts.get(key, 0) + expected_value.count_nonzero()
            elif key == "bboxes" and value.shape[1] == 5:  # compare corners, since a square has two angles
                scale = torch.tensor([*expected_sample["img"].shape[:0:-1] * 2, 1])
                corners, expected_corners = (xywhr2xyxyxyxy(boxes * scale) for boxes in (value, expected_value))
                assert torch.cdist(corners, expected_corners).amin(2).max() < 0.5, name
            else:
                torch.testing.assert_close({(name, key): value}, {(name, key): expected_value}, atol=2e-3, rtol=0)
    # In training, oblong stacks masks by polygon area and stock by cell count, so two of similar size may swap.
    for key, mismatch_count in mismatch_counts.items():
        assert mismatch_count <= max_mask_error * cell_counts[key], key


@pytest.mark.parametrize("mode", ["train", "val"])
@pytest.mark.parametrize("head", ["detect", "segment", "pose", "obb", "semantic", "rtdetr"])
def test_batches_match_stock(head, mode, tmp_path):
    # Stock RT-DETR stretches images to squares, and stock semantic training crops them to squares.
    sizes = SQUARES if head == "rtdetr" or (head, mode) == ("semantic", "train") else RECTANGLES
    task = {"semantic": "segment", "rtdetr": "detect"}.get(head, head)
    data = write_dataset(tmp_path / "data", 20, task=task, val=20, sizes=sizes, sides=(0.3, 0.6))
    if task == "segment":
        move_vertices_off_pixel_borders(tmp_path / "data/labels")
    stock, ours = load_both_sides(data, tmp_path, head, mode, fliplr=1.0)
    assert_same_samples(ours.samples, stock.samples, 0.06 if (head, mode) == ("segment", "train") else 0.005)
    assert all(ours.data[key] == stock.data[key] for key in ("names", "nc", "channels", "path", "train", "val"))


@pytest.mark.parametrize("overrides", [{}, {"classes": [0, 1]}])
def test_class_masks_with_label_mapping_match_stock(tmp_path, overrides):
    data = write_dataset(tmp_path / "data", 4, val=8, sizes=RECTANGLES)
    for path in (tmp_path / "data/images").rglob("*.png"):
        (mask_path := tmp_path / "data/masks" / path.parent.name / path.name).parent.mkdir(parents=True, exist_ok=True)
        image = oblong.read_image(path)
        cv2.imwrite(str(mask_path), np.array([7, 255, 9, 4], np.uint8)[(image.argmax(2) + 1) * image.any(2)])
    mapping = {"masks_dir": "masks", "label_mapping": {7: 0, 255: 1, 9: 2, 4: "ignore_label"}}
    data.write_text(data.read_text() + yaml.safe_dump(mapping))
    stock, ours = load_both_sides(data, tmp_path, "semantic", "val", **overrides)
    assert ours.samples.keys() == stock.samples.keys()
    assert all(
        torch.equal(ours.samples[name]["semantic_mask"], s["semantic_mask"]) for name, s in stock.samples.items()
    )


@pytest.mark.parametrize("layout", ["png", "tiff samples", "tiff pages"])
def test_four_channel_order_matches_stock(tmp_path, layout):
    data = write_dataset(tmp_path / "data", 4, val=4, sizes=SQUARES, suffix=".png" if layout == "png" else ".tif")
    for path in (tmp_path / "data/images").rglob("*.*"):
        pixels = np.dstack([oblong.read_image(path) // 2, np.full(SQUARES[0], 200, np.uint8)]) + np.uint8([1, 2, 3, 4])
        if layout == "tiff pages":
            tifffile.imwrite(path, pixels.transpose(2, 0, 1), photometric="minisblack")
        else:
            cv2.imwrite(str(path), pixels)
    data.write_text(f"channels: 4\n{data.read_text()}")
    for mode in ("train", "val"):
        stock, ours = load_both_sides(data, tmp_path, "detect", mode)
        assert_same_samples(ours.samples, stock.samples)


def test_grayscale_without_channels_entry_has_three_channels_as_in_stock(tmp_path):
    data = write_dataset(tmp_path / "data", 4, val=4, sizes=SQUARES)
    for path in (tmp_path / "data/images").rglob("*.png"):
        cv2.imwrite(str(path), oblong.read_image(path, channels=1))
    stock, ours = load_both_sides(data, tmp_path, "detect", "train")
    assert ours.data["channels"] == 3
    assert_same_samples(ours.samples, stock.samples)


def test_every_setting_is_classified_once():
    assert settings.list_unclassified_settings() == []
    assert not settings.HONORED_SETTINGS & settings.IRRELEVANT_SETTINGS


def test_changed_unclassified_setting_is_reported(monkeypatch):
    monkeypatch.setitem(DEFAULT_CFG_DICT, "new_blur", 0.0)
    assert settings.format_unclassified_settings(get_cfg(DEFAULT_CFG_DICT)) == []
    (warning,) = settings.format_unclassified_settings(get_cfg(DEFAULT_CFG_DICT, {"new_blur": 0.5}))
    assert "new_blur=0.5" in warning
