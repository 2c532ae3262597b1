"""`oblong train` and `oblong val` with the arguments of `yolo`."""

import pytest
from ultralytics import YOLO
from ultralytics.utils import downloads

from tests.cli.conftest import command  # noqa: F401
from tests.integrations.tiny_models import write_model_config

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def offline_directory(tmp_path, monkeypatch):
    """Run in an empty directory, in which Ultralytics can download nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(downloads, "attempt_download_asset", lambda file, *args, **kwargs: str(file))


def test_train_without_the_pretrained_model_names_its_yaml(command, data_yaml):
    assert "--model yolo26n.yaml" in command("train", data_yaml, status=2).err


def test_train_starts_from_the_pretrained_model_and_val_repeats_its_metrics(command, data_yaml, tmp_path):
    pretrained = YOLO(write_model_config(tmp_path))
    pretrained.model.model[0].conv.weight.data.fill_(0.25)
    pretrained.save("yolo26n.pt")
    settings = ["imgsz=64,96", "epochs=1", "freeze=1", "plots=False", "--no-cuda-graphs", "--out=run"]
    train_lines = command("train", f"data={data_yaml}", *settings).out.splitlines()
    model = YOLO("run/weights/best.pt").model
    assert (model.model[0].conv.weight == 0.25).all()
    assert (model.oblong_options["size"], model.oblong_options["cuda_graphs"]) == ((64, 96), False)
    for data_arguments in ([], [data_yaml]):
        result = command("val", *data_arguments, "--model=run/weights/best.pt", "--out=val", "plots=False")
        assert result.out.splitlines() == train_lines[:2]
