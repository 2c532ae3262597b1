import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import oblong
from oblong.exporting import coco
from tests.datasets import samples
from tests.synthetic_datasets import read_files, write_dataset


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_export_yolo_opens_in_ultralytics_and_maps_back(command, tmp_path, task):
    from ultralytics.data import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    source, output_directory = (
        oblong.open_dataset(write_dataset(tmp_path / "data", 6, task=task, val=2)),
        tmp_path / "out",
    )
    command("letterbox", source.source, "--out", output_directory, "--size=200")
    config, placements = (
        check_det_dataset(str(output_directory / "data.yaml")),
        oblong.read_placements(output_directory),
    )
    ultralytics_labels = YOLODataset(config["train"], data=config, task=task).labels
    for entry, path, labels in zip(ultralytics_labels, source.paths, source.labels, strict=True):
        inverse, sides = placements[f"images/train/{path.name}"].inverse, entry["shape"][::-1]
        assert np.array_equal(Image.open(entry["im_file"]), oblong.letterbox(oblong.read_image(path), 200)[0])
        center, size = entry["bboxes"][:, :2] * sides, entry["bboxes"][:, 2:] * sides
        np.testing.assert_allclose(
            inverse.boxes(np.hstack([center - size / 2, center + size / 2])), labels.boxes, atol=0.01
        )
        if task == "pose":
            points = entry["keypoints"] * [*sides, 1]
            np.testing.assert_allclose(inverse.points(points), labels.keypoints, atol=0.01)
        elif task != "detect":
            for segment, (polygon,) in zip(entry["segments"], labels.polygons, strict=True):
                np.testing.assert_allclose(inverse.points(segment * sides), polygon, atol=0.01)


def test_export_coco_opens_in_pycocotools_and_maps_back(command, tmp_path):
    source, output_directory = samples.write_coco_with_shapes(tmp_path / "data"), tmp_path / "out"
    command("letterbox", source, "--out", output_directory, "--size=300", "--square")
    old, new, placements = (
        COCO(source),
        COCO(output_directory / "annotations/instances_train.json"),
        oblong.read_placements(output_directory),
    )
    for before, after in zip(old.anns.values(), new.anns.values(), strict=True):
        inverse = placements[f"images/train/{new.imgs[after['image_id']]['file_name']}"].inverse
        corners = [np.reshape(entry["bbox"], (2, 2)).cumsum(0) for entry in (before, after)]
        np.testing.assert_allclose(inverse.points(corners[1]), corners[0], atol=0.01)
        assert new.cats[after["category_id"]]["name"] == old.cats[before["category_id"]]["name"]
        assert after["iscrowd"] == before["iscrowd"]
        if isinstance(before["segmentation"], dict):
            assert np.array_equal(inverse.masks(new.annToMask(after)), old.annToMask(before))
        else:
            for source_part, other in zip(before["segmentation"], after["segmentation"], strict=True):
                np.testing.assert_allclose(inverse.points(np.reshape(other, (-1, 2))).ravel(), source_part, atol=0.01)
            np.testing.assert_allclose(
                inverse.points(np.reshape(after["keypoints"], (3, 3)))[:2].ravel(), before["keypoints"][:6], atol=0.01
            )


def test_export_keeps_formats_and_separates_equal_stems(command, tmp_path):
    (source := tmp_path / "photos").mkdir()
    for gray, name in enumerate(("a.png", "a.bmp", "a.webp")):
        Image.new("RGB", (40, 20), (gray * 100,) * 3).save(source / name)
    command("letterbox", source, "--out", tmp_path / "same", "--size=64")
    assert {Image.open(file).format for file in (tmp_path / "same").glob("a*")} == {"PNG", "BMP", "WEBP"}
    command("letterbox", source, "--out", tmp_path / "png", "--size=64", "--format=png")
    assert len({Image.open(file).getpixel((32, 16)) for file in (tmp_path / "png").glob("*.png")}) == 3


def test_export_needs_overwrite_and_never_replaces_source(command, tmp_path):
    data, output_directory = samples.write_yolo(tmp_path / "data"), tmp_path / "out"
    command("letterbox", data, "--out", output_directory)
    before = read_files(tmp_path)
    assert "--overwrite" in command("letterbox", data, "--out", output_directory, "--size=64", status=2).err
    command("letterbox", data, "--out", data.parent, "--overwrite", status=2)
    assert read_files(tmp_path) == before
    command("letterbox", data, "--out", output_directory, "--size=64", "--overwrite")
    assert Image.open(output_directory / "images/train/wide.jpg").size == (64, 64)


def test_export_killed_is_refused_until_repeated(command, tmp_path):
    data, output_directory = write_dataset(tmp_path / "data", 200, object_counts=[2]), tmp_path / "out"
    with subprocess.Popen(
        [sys.executable, "-m", "oblong", "letterbox", data, "--out", output_directory, "--size=2000"]
    ) as process:
        while len(list(output_directory.glob("images/train/*.png"))) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (output_directory / "data.yaml").exists()
    for image in output_directory.glob("images/train/*.png"):
        Image.open(image).load()
        assert (output_directory / f"labels/train/{image.stem}.txt").read_text()
    for directory in (".", "images", "images/train"):
        with pytest.raises(oblong.DatasetError, match="has not finished"):
            oblong.open_dataset(output_directory / directory)

    command("letterbox", data, "--out", output_directory, "--size=32", "--overwrite")
    assert len(oblong.open_dataset(output_directory)) == 200
    assert not list(output_directory.rglob("EXPORT-INCOMPLETE"))


@pytest.mark.parametrize(
    ("source", "output"),
    [
        (".", "boxed"),
        ("images/train", "images/train/a/b"),
        ("data.yaml", "images/train/a"),
        ("data.yaml", "images/val/a"),
    ],
)
def test_export_inside_source_is_refused(command, tmp_path, source, output):
    write_dataset(tmp_path / "data", 2, val=2)
    (tmp_path / "link").symlink_to(tmp_path / "data")
    before = read_files(tmp_path / "data")
    for root in ("data", "link"):
        result = command(
            "letterbox", tmp_path / "data" / source, "--out", tmp_path / root / output, "--split=train", status=2
        )
        assert "inside the source" in result.err
    assert read_files(tmp_path / "data") == before


def test_export_beside_data_yaml_leaves_source_unchanged(command, tmp_path):
    data = write_dataset(tmp_path, 3, val=2)
    command("letterbox", data, "--out", tmp_path / "boxed", "--size=32")
    assert len(oblong.open_dataset(data)) == len(oblong.open_dataset(tmp_path)) == 3


@pytest.mark.parametrize("far_x", [2e4, 2147483647])
def test_export_coco_clips_polygon_with_far_vertex(far_x):
    polygon = [10, 10, 60, 10, far_x, 60, 10, 60]
    labels = oblong.Labels.of([[10, 10, 128, 60]], polygons=[[polygon]])
    placement = oblong.Placement.letterbox((96, 128), (96, 128), (128, 128))
    # The polygon is checked before pycocotools sees it, because an unclipped one would allocate 22 GB.
    (part,) = coco._transform_polygons(labels, 0, placement)
    assert max(part) == 128
    assert coco.build_annotations(labels, placement)[0]["area"] == pytest.approx(118 * 50, rel=0.01)


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_export_non_utf8_name_is_percent_encoded(command, tmp_path, label_format):
    data, output_directory = write_dataset(tmp_path / "data", 2), tmp_path / "out"
    for path in list(data.parent.rglob("0000.*")):
        path.rename(path.with_stem(os.fsdecode(b"caf\xe9")))
    assert "caf%E9.png" in command("letterbox", data, "--out", output_directory, "--labels", label_format).err
    exported = oblong.open_dataset(output_directory)
    object_counts = {path.name: len(labels) for path, labels in zip(exported.paths, exported.labels, strict=True)}
    assert object_counts == {"caf%E9.png": 2, "0001.png": 3}
    assert "images/train/caf%E9.png" in oblong.read_placements(output_directory)


def test_export_escapes_control_characters_in_messages(command, tmp_path):
    (source := tmp_path / "photos").mkdir()
    for suffix in ("jpg", "png"):
        Image.new("RGB", (40, 20)).save(source / f"\x1b[31mred.{suffix}")
    args = ["letterbox", source, "--out", tmp_path / "\x1b[2Jout"]
    first, second = command(*args), command(*args, status=2)
    for text in (first.out, first.err, second.err):
        assert "\x1b" not in text
        assert "\\x1b[" in text


def test_export_never_replaces_source_labels(command, tmp_path):
    samples.write_yolo(tmp_path, "train", "labels/train")
    before = read_files(tmp_path)
    command("letterbox", tmp_path / "train", "--out", tmp_path, "--overwrite", status=2)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("other", ["--labels=coco", "--split=val"])
def test_export_refuses_partial_replacement(command, tmp_path, other):
    args = ["letterbox", write_dataset(tmp_path / "data", 2, val=2), "--out", tmp_path / "out", "--size=64"]
    command(*args)
    assert "another export" in command(*args, other, "--overwrite", status=2).err


def test_export_keeps_class_directory_in_single_class_split(command, tmp_path):
    for directory in ("train/cat", "train/dog", "val/dog"):
        samples.write_images(tmp_path / "data" / directory)
    command("letterbox", tmp_path / "data", "--out", tmp_path / "out", "--size=64")
    assert (tmp_path / "out/val/dog/tall.jpg").exists()


def test_export_long_name_and_unwritable_format(command, tmp_path):
    for name in ("\u732b" * 82 + ".jpg", "a.heic"):
        Image.new("RGB", (40, 20)).save(tmp_path / name, "JPEG")
    command("letterbox", tmp_path / ("\u732b" * 82 + ".jpg"), "--out", tmp_path / "out")
    assert "--format png" in command("letterbox", tmp_path / "a.heic", "--out", tmp_path / "other", status=2).err


def test_export_counts_clamped_points(command, tmp_path):
    data = samples.write_yolo(tmp_path / "data")
    samples.write_file(data.parent / "labels/train/wide.txt", "0 -0.08 0.5 0.5 0.1 0.5 0.9\n")
    assert "outside their image (1)" in command("letterbox", data, "--out", tmp_path / "out").err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[[1.0,", "[[null,", "export the images again"),
        ("[[1.0,", "[[NaN,", "export the images again"),
        ("[[1.0,", "[[Infinity,", "export the images again"),
        ("[48, 64]", "[48.5, 64]", "export the images again"),
        ('"version": 1', '"version": "1"', "export the images again"),
        ('"version": 1', '"version": 2', "later release"),
    ],
)
def test_read_placements_invalid_file_raises(tmp_path, old, new, message):
    entry = '{"matrix": [[1.0, 0, 0], [0, 1, 8], [0, 0, 1]], "source": [48, 64], "target": [64, 64]}'
    file, text = tmp_path / "placements.json", f'{{"version": 1, "images": {{"a.png": {entry}}}}}'
    file.write_text(text)
    assert oblong.read_placements(tmp_path)["a.png"].content_box == (0, 8, 64, 56)
    file.write_text(text.replace(old, new))
    with pytest.raises(oblong.DatasetError, match=message):
        oblong.read_placements(tmp_path)
