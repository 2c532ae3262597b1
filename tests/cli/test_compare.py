import csv
import json
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
import yaml
from PIL import Image

from tests.integrations.tiny_models import write_model_config
from tests.processes import build_environment
from tests.synthetic_datasets import read_files, write_dataset

SETTINGS = ("imgsz=64", "batch=8", "plots=False", "device=cpu")


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    """The parent of the command's scratch directory."""
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_compare_quick_mode_projects_and_leaves_dataset_unchanged(command, tmp_path, temporary_root):
    data = write_dataset(tmp_path / "data", 40, val=40, suffix=".jpg")
    data.write_text(data.read_text() + yaml.safe_dump({"download": f"open({str(tmp_path / 'ran')!r}, 'w')"}))
    with (data.parent / "images/train/0000.jpg").open("ab") as file:
        file.write(b"trailer")  # Ultralytics 8.4.190 re-encodes a JPEG that does not end with its end marker
    original_files = read_files(data.parent)
    args = ("--model", write_model_config(tmp_path), "--epochs", 500, "--seconds", 1, "--stock", "cache=disk", "--json")

    output = command("compare", data, *SETTINGS, *args)

    result = json.loads(output.out)
    assert "on canvases of" in output.err
    assert read_files(data.parent) == original_files
    assert not (tmp_path / "ran").exists()
    assert not list(temporary_root.glob("oblong-*"))
    assert result["is_projected"]
    assert result["workload"]["staged_val_image_count"] == 32
    assert any("32 of its 40" in note for note in result["notes"])
    for side in (result["stock"], result["oblong"]):
        assert [phase["epochs"] for phase in side["phases"]] == [490, 10]
        assert side["total_seconds"] > 500 * (40 / side["images_per_second"] + side["validation_seconds"])
        assert side["peak_host_bytes"] > 1e8
        assert side["skipped_image_count"] == 0
    assert result["speedup"] == pytest.approx(result["stock"]["total_seconds"] / result["oblong"]["total_seconds"])


def test_compare_train_runs_both_sides_to_the_end(command, tmp_path):
    data, output = write_dataset(tmp_path / "data", 16, task="segment", val=4), tmp_path / "both"
    args = (
        "--model",
        write_model_config(tmp_path, "segment"),
        "--epochs",
        3,
        "--train",
        "--out",
        output,
        "--max-shapes",
        1,
    )

    text = command("compare", data, *SETTINGS, "close_mosaic=1", "--stock", "lr0=0.02", *args).out

    assert "Whole run, measured" in text
    assert "mAP50-95(M)" in text
    assert Image.open(output / "map.png").size == (800, 460)
    for side, lr0 in (("stock", 0.02), ("oblong", 0.01)):
        assert len(list(csv.DictReader((output / side / "results.csv").read_text().splitlines()))) == 3
        settings = yaml.safe_load((output / side / "args.yaml").read_text())
        assert (settings["lr0"], settings["imgsz"], settings["warmup_epochs"]) == (lr0, 64, 3)
        assert ("on canvases of 64x64 (" in (output / f"{side}.log").read_text()) == (side == "oblong")


def test_compare_failing_side_is_named_with_its_error(command, tmp_path, temporary_root):
    data = write_dataset(tmp_path / "data", 8, val=2)

    result = command(
        "compare", data, "--model", write_model_config(tmp_path), *SETTINGS, "--stock", "freeze=99", status=2
    )

    assert "The stock side failed" in result.err
    assert "freeze=99" in result.err
    assert not result.out
    assert not list(temporary_root.glob("oblong-*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_compare_interrupt_leaves_no_process_or_scratch_data(tmp_path, temporary_root, signal_number):
    data = write_dataset(tmp_path / "data", 8, val=2)
    args = [sys.executable, "-m", "oblong", "compare", data, "--model", write_model_config(tmp_path), *SETTINGS]
    with subprocess.Popen(
        args, env=build_environment(TMPDIR=str(temporary_root)), stderr=subprocess.PIPE, text=True
    ) as cli:
        assert any(line.startswith("Timing stock") for line in cli.stderr)
        while not (children := psutil.Process(cli.pid).children()):
            time.sleep(0.05)
        time.sleep(0.2)
        cli.send_signal(signal_number)
        assert "Interrupted" in cli.stderr.read()
    assert cli.returncode == 130
    assert not any(child.is_running() for child in children)
    assert not list(temporary_root.glob("oblong-*"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["epocs=3"], "Did you mean epochs"),
        (["epochs=3", "--epochs", "4"], "epochs is given twice"),
        (["time=1"], "time=1 is not supported"),
        (["device=0,1"], "uses one device"),
        (["--stock", "epochs=3"], "same for both sides"),
        (["--oblong", "max_shapes=0"], "max_shapes"),
        (["--seconds", "-1"], "seconds"),
        (["--out", "."], "needs --train"),
        (["--train", "--out", "."], "is not empty"),
        (["--model", "yolo11n-pose.yaml"], "keypoints"),
    ],
)
def test_compare_invalid_argument_fails_before_training(command, tmp_path, args, message):
    error_text = command("compare", write_dataset(tmp_path, 4, val=2), *args, status=2).err
    assert message in error_text
    assert "Staging" not in error_text
