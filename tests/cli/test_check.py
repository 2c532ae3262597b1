import json
import os

import numpy as np
from PIL import Image

from tests.datasets import samples
from tests.datasets.samples import write_file


def test_check_counts_crowds_apart_from_targets(command, tmp_path):
    source = samples.write_coco_with_shapes(tmp_path)
    [split] = json.loads(command("check", source, "--json").out)["splits"]
    assert (split["objects"], split["crowds"]) == (2, 1)
    assert [(row["objects"], row["images"], row["crowds"]) for row in split["classes"]] == [(1, 1, 0), (1, 1, 1)]
    assert "2 objects, 1 ignored (crowd or difficult)" in command("check", source).out


def test_check_reports_shared_images_and_validation_only_classes(command, tmp_path):
    samples.write_yolo(tmp_path, "images/val", "labels/val")
    source = write_file(samples.write_yolo(tmp_path), "train: images/train\nval: images/val\nnames: [cat, dog]")
    write_file(tmp_path / "labels/train/wide.txt", "")
    _, val = json.loads(command("check", source, "--json", status=1).out)["splits"]
    assert [problem["kind"] for problem in val["problems"]] == [
        *["image in both splits"] * 2,
        "class only in validation",
    ]


def test_check_empty_validation_split_is_a_problem(command, tmp_path):
    source = write_file(samples.write_yolo(tmp_path), "train: images/train\nval: images/val\nnames: [cat, dog]")
    (tmp_path / "images/val").mkdir()
    assert "empty split" in command("check", source, status=1).out


def test_check_decode_finds_corrupt_jpeg_data(command, tmp_path):
    path = tmp_path / "noise.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)).save(path)
    content = path.read_bytes()
    write_file(path, content[:-2] + b"\0\0" + content[-2:])
    command("check", tmp_path, "--decode")
    quarter = len(content) // 4
    write_file(path, content[:quarter] + bytes(2 * quarter) + content[3 * quarter :])
    assert "damaged pixels (1)" in command("check", tmp_path, "--decode", status=1).out


def test_check_escapes_file_names(command, tmp_path):
    samples.write_images(tmp_path)
    write_file(tmp_path / os.fsdecode(b"\x1b[31mcaf\xe9.jpg"), "not an image")
    output = command("check", tmp_path, status=1).out.replace("\n", "")
    assert "\x1b" not in output and "\\x1b[31mcaf\\udce9.jpg" in output
