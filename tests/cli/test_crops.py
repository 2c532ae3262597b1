import json

import pytest

from oblong import open_dataset, read_image
from oblong.reports.crop_advice import compute_crop_advice
from tests.integrations.tiny_models import write_model_config
from tests.integrations.trainers.training import record_log, run_training
from tests.synthetic_datasets import write_dataset


@pytest.fixture(scope="module")
def data_yaml(tmp_path_factory):
    """15 training objects of 20 pixels, in images with a long side of 640."""
    return write_dataset(tmp_path_factory.mktemp("data"), 7, val=2, sizes=[(400, 640)], sides=(0.05, 0.05))


def test_check_plan_and_trainer_advise_crops(command, data_yaml, tmp_path):
    for name in ("check", "plan"):
        output = " ".join(command(name, data_yaml, "--size", 96).out.split())
        assert "15 of 15 objects (100%) are under 8 pixels at size 96" in output and "--size 512 --crop 96" in output
        assert "--crop" not in command(name, data_yaml, "--size", 320).out
    advice = {"small_objects": 15, "objects": 15, "size": 512, "crop": 96}
    assert json.loads(command("plan", data_yaml, "--size", 96, "--json").out)["crop_advice"] == advice
    assert json.loads(command("check", data_yaml, "--size", 96, "--json").out)["splits"][0]["crop_advice"] == advice
    with record_log() as log:
        run_training(data_yaml, tmp_path)
    assert sum("size=512, crop=96" in line for line in log) == 1


def test_crops_are_not_advised_if_the_source_has_no_more_detail(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path, 4, sizes=[(200, 320)], sides=(0.02, 0.02)))
    assert compute_crop_advice(dataset, 320) is None
    assert compute_crop_advice(dataset, 128).size == 320


def test_preview_shows_objects_at_the_scale_of_the_crops(command, data_yaml, tmp_path):
    lit_fractions = []
    for flags in (["--size", 96], ["--crop", 96]):
        command("preview", data_yaml, *flags, "--no-augment", "--batches", 1, "--out", tmp_path / "figure.png")
        pixels = read_image(tmp_path / "figure.png")
        lit_fractions.append(((pixels.max(2) == 255) & (pixels.min(2) == 0)).mean())
    assert lit_fractions[1] > 5 * lit_fractions[0]
    assert "--crop must be" in command("preview", data_yaml, "--crop", "x", "--out", tmp_path / "a.png", status=2).err


@pytest.mark.parametrize(
    ("args", "long_side"), [(["--crop", 96], 640), (["--crop", 96, "--size", 320], 320), (["tile=96"], 640)]
)
def test_train_command_trains_on_crops(command, data_yaml, tmp_path, args, long_side):
    model = write_model_config(tmp_path)
    output = command(
        "train", data_yaml, "--model", model, "--epochs", 1, "--out", tmp_path / "run", "plots=False", *args
    )
    assert f"crops of 96x96, from 7 images with a median long side of {long_side} " in " ".join(output.out.split())
