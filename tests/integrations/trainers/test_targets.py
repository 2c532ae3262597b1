"""Labels and losses that depend on the canvas."""

import cv2
import numpy as np
import pytest
import torch
import yaml
from ultralytics import YOLO
from ultralytics.cfg import get_cfg

import oblong
from oblong.integrations.ultralytics import DetectionTrainer, OBBTrainer, SegmentationTrainer
from oblong.integrations.ultralytics.data_selection import select_subset
from oblong.integrations.ultralytics.options import TrainerOptions
from tests.integrations.tiny_models import write_model_config
from tests.integrations.trainers.training import NO_AUGMENTATION, run_training
from tests.synthetic_datasets import write_dataset


def write_polygon_dataset(directory, polygon, size, count):
    """Write `count` copies of a white (P, 2) `polygon` on a black image of the (height, width) `size`."""
    image = cv2.fillPoly(np.zeros((*size, 3), np.uint8), [np.rint(polygon).astype(np.int32)], (255, 255, 255))
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(count):
        cv2.imwrite(str(directory / f"images/{index}.png"), image)
        (directory / f"labels/{index}.txt").write_text("0 " + " ".join(map(str, (polygon / size[::-1]).ravel())))
    (directory / "data.yaml").write_text("train: images\nval: images\nnames: [shape]\n")
    return directory / "data.yaml"


def test_multi_scale_keeps_oriented_boxes_on_their_objects(tmp_path):
    data = write_polygon_dataset(tmp_path / "data", cv2.boxPoints(((160, 45), (70, 12), 90)), (90, 320), 24)
    batches = run_training(data, tmp_path, OBBTrainer, imgsz=320, batch=2, multi_scale=0.5, **NO_AUGMENTATION).batches
    assert len({batch["img"].shape for batch in batches}) > 3
    for batch in batches:
        height, width = batch["img"].shape[2:]
        rows, columns = (batch["img"][0, 0] > 0.7).nonzero(as_tuple=True)
        x, y, length = batch["bboxes"][0, :3] * torch.tensor([width, height, width])
        expected = [columns.float().mean() + 0.5, rows.float().mean() + 0.5, rows.max() - rows.min() + 1]
        torch.testing.assert_close(torch.stack([x, y, length]), torch.stack(expected), atol=2, rtol=0)


def test_rotated_detection_box_fits_its_polygon(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    data = write_polygon_dataset(tmp_path / "data", 48 + 20 * np.c_[np.cos(angles), np.sin(angles)], (96, 96), 16)
    for batch in run_training(data, tmp_path, degrees=45.0, **NO_AUGMENTATION).batches:
        assert (batch["bboxes"][:, 2:] * 96).numpy() == pytest.approx(40, abs=0.5)


def test_l1_loss_equals_that_of_the_square_canvas(data_yaml, tmp_path):
    config_path = tmp_path / "end-to-end.yaml"
    with open(write_model_config(tmp_path)) as file:  # noqa: PTH123
        config_path.write_text(yaml.safe_dump(yaml.safe_load(file) | {"end2end": True, "reg_max": 1}))
    trainer = run_training(data_yaml, tmp_path, model=config_path, epochs=2)
    stock_criterion = trainer.model.init_criterion()
    target, anchor, ones = torch.tensor([[[2.0, 2, 8, 8]]]), torch.tensor([[5.0, 5]]), torch.ones(1, 1, 1)

    def compute_l1_loss(head, canvas):
        distances = torch.tensor([[[4.0, 5, 3, 7]]])
        return head.bbox_loss(
            distances, target, anchor, target, ones, 1.0, ones[0].bool(), torch.tensor(canvas), ones[0]
        )[1]

    for name in ("one2many", "one2one"):
        expected = compute_l1_loss(getattr(stock_criterion, name), [96.0, 96.0])
        assert compute_l1_loss(getattr(stock_criterion, name), [32.0, 96.0]) != expected
        assert compute_l1_loss(getattr(trainer.model.criterion, name), [32.0, 96.0]) == expected
    assert YOLO(trainer.best).model.criterion is None


@pytest.mark.parametrize(
    "setting", [{"cutmix": 1.0}, {"copy_paste": 1.0}, {"copy_paste": 1.0, "copy_paste_mode": "mixup"}], ids=str
)
def test_masks_lie_on_their_objects_after_cutmix_and_copy_paste(tmp_path, setting):
    data = write_dataset(tmp_path / "data", 24, task="segment", val=2, sides=(0.15, 0.3), object_counts=[1])
    settings = NO_AUGMENTATION | {"imgsz": 192, "mask_ratio": 1, "close_mosaic": 0} | setting
    batches = run_training(data, tmp_path, SegmentationTrainer, **settings).batches
    assert sum(len(batch["cls"]) for batch in batches) > 24
    for batch in batches:
        is_masked = batch["masks"] > 0
        class_intensities = batch["img"].gather(1, batch["sem_masks"].long()[:, None])[:, 0]
        assert (class_intensities[is_masked] > 0.2).float().mean() > 0.85


def test_horizontal_flip_swaps_left_and_right_classes(tmp_path):
    data = write_polygon_dataset(tmp_path / "data", cv2.boxPoints(((30, 48), (20, 20), 0)), (96, 96), 16)
    data.write_text(data.read_text().replace("[shape]", "[left hand, right hand]"))
    batches = run_training(data, tmp_path, **NO_AUGMENTATION | {"fliplr": 0.5}).batches
    classes, centers = (torch.cat([batch[key][:, 0] for batch in batches]) for key in ("cls", "bboxes"))
    assert 0 < classes.sum() < 16
    assert torch.equal(classes == 1, centers > 0.5)


def test_dataset_without_files_gives_the_batch_dictionary_of_its_files(data_yaml):
    files = oblong.open_dataset(data_yaml)
    in_memory = oblong.Dataset.from_memory(map(oblong.read_image, files.paths), list(files.labels), files.names)
    batches = []
    for dataset in files, in_memory:
        split = select_subset(dataset, DetectionTrainer.task_class(get_cfg(), False), TrainerOptions())
        batches.append(split.convert_batch(next(iter(oblong.Loader.for_evaluation(split.dataset, 96)))))
    for name in "img", "cls", "bboxes", "batch_idx", "ori_shape", "ratio_pad":
        assert np.array_equal(batches[0][name], batches[1][name])
    assert len(set(batches[1]["im_file"])) == len(batches[1]["img"])
