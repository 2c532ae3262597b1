import io

import cv2
import numpy as np
import pytest
from PIL import Image

import oblong
from oblong.visualization.figures import encode_figure
from oblong.visualization.overlays import get_class_color
from oblong.visualization.plan_figure import draw_plan_figure
from tests.datasets import samples
from tests.synthetic_datasets import COLORS, write_dataset


def read_pixels(file):
    return np.asarray(Image.open(file).convert("RGB"))


def compute_match_fraction(pixels, points, color):
    """Return the fraction of x, y `points` that are within 2 pixels of `color` (0..1). Labels may overlap."""
    has_color = (np.abs(pixels / 255 - color) < 0.15).all(-1)
    columns, rows = points.astype(int).T
    return cv2.dilate(has_color.view(np.uint8), np.ones((5, 5)))[rows, columns].mean()


def find_color_bounds(pixels, color):
    """Return the x1, y1, x2, y2 of the pixels that have `color`."""
    rows, columns = np.nonzero((pixels == color).all(-1))
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_preview_draws_labels_over_loader_pixels(command, tmp_path, task):
    data = write_dataset(tmp_path / "data", 1, task=task, sizes=[(150, 200)], object_counts=[3], seed=3)
    command("preview", data, "--out", tmp_path / "out.png", "--size=200", "--no-augment")
    (batch,) = oblong.Loader(oblong.open_dataset(data), 200)
    pixels, labels = read_pixels(tmp_path / "out.png"), batch.labels[0]
    pixels = pixels[35:]  # without the title
    left, top, right, _ = find_color_bounds(pixels, (114, 114, 114))
    scale = (right - left) / batch.canvas[1]
    expected = cv2.resize(batch.images[0].transpose(1, 2, 0), None, None, scale, scale, cv2.INTER_NEAREST_EXACT)
    thumbnail = pixels[top : top + len(expected), left:right]
    assert (thumbnail == expected).all(-1).mean() > 0.8
    for class_id, (polygon,) in zip(labels.classes, labels.get_polygons_or_boxes(), strict=True):
        edge_points = np.linspace(polygon, np.roll(polygon, 1, 0), 20).reshape(-1, 2) * scale
        assert compute_match_fraction(thumbnail, edge_points, get_class_color(class_id)) > 0.4
    for index, points in enumerate(labels.keypoints.swapaxes(0, 1) if task == "pose" else ()):
        assert compute_match_fraction(thumbnail, points[:, :2] * scale, get_class_color(index)) > 0.6


def test_preview_passes_text_setting_to_augment(command, tmp_path):
    args = ["preview", write_dataset(tmp_path / "data", 2, task="segment"), "--out", tmp_path / "out.png", "--size=64"]
    command(*args, "copy_paste=1", "copy_paste_mode=mixup")
    assert "'flip', 'mixup'" in command(*args, "copy_paste_mode=other", status=2).err


def test_preview_class_names_stay_literal(command, tmp_path):
    data = samples.write_yolo(tmp_path)
    data.write_text("train: images/train\nnames: ['$\\frac{a$', '<script>\u732b']\n")
    command("preview", data, "--out", tmp_path / "out.svg", "--compare")
    assert "<script>" not in (tmp_path / "out.svg").read_text()


def test_preview_never_replaces_dataset_image(command, tmp_path):
    data = write_dataset(tmp_path, 2, val=2)
    for split in ("train", "val"):
        assert "own files" in command("preview", data, "--out", tmp_path / f"images/{split}/0000.png", status=2).err


def test_batch_displays_its_pixels_in_notebook(tmp_path):
    dataset = oblong.open_dataset(write_dataset(tmp_path, 1, sizes=[(64, 96)], object_counts=[1]))
    (batch,) = oblong.Loader(dataset, 96)
    pixels = read_pixels(io.BytesIO(batch._repr_png_()))
    box = find_color_bounds(pixels, COLORS[batch.labels[0].classes[0]]).reshape(2, 2)
    expected_sides = np.ptp(batch.labels[0].boxes.reshape(2, 2), axis=0) * 800 / 96
    np.testing.assert_allclose(np.ptp(box, axis=0), expected_sides, atol=6)


@pytest.mark.parametrize("build_plan", [oblong.Plan, oblong.Plan.for_evaluation])
def test_plan_displays_its_canvases_and_padding_in_notebook(build_plan):
    plan = build_plan([(360, 640)] * 32 + [(640, 480)] * 32)
    figure = draw_plan_figure(plan)
    assert plan._repr_png_() == encode_figure(figure)
    assert {text.get_text() for text in figure.axes[0].texts} == {"384x640", "640x480"}
    points = {line.get_label().split(":")[0]: line.get_xydata()[0] for line in figure.axes[1].lines}
    assert points["this plan"] == pytest.approx([2, 1 - (360 + 480) / (384 + 480)])
    assert points["square"] == pytest.approx([1, 1 - (360 + 480) / (640 + 640)])
