"""16-bit images get the same pixels in training, validation and prediction."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import oblong
from oblong.datasets import Dataset
from oblong.integrations.ultralytics import YOLO
from oblong.integrations.ultralytics.channels import needs_red_blue_swap
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.runner import run_validation
from oblong.integrations.ultralytics.scaled_prediction import _scale_file
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS, write_model_config
from tests.integrations.trainers.training import TrainingInterruptedError, interrupt_training
from tests.synthetic_datasets import write_dataset

LOW, VALUE_RANGE = 7000, (7000, 7255)


@pytest.fixture(scope="module")
def thermal_yaml(tmp_path_factory):
    """A dataset with the values 7000 to 7255, which `VALUE_RANGE` maps to the drawn 0 to 255."""
    path = write_dataset(tmp_path_factory.mktemp("thermal"), 8, val=4, sizes=[(64, 96)])
    for image_path in path.parent.glob("images/*/*.png"):
        cv2.imwrite(str(image_path), cv2.imread(str(image_path)) + np.uint16(LOW))
    return path


@pytest.fixture(scope="module")
def trainer(thermal_yaml, tmp_path_factory):
    """The trainer of a run that got `value_range`, was interrupted, and was resumed without it."""
    directory = tmp_path_factory.mktemp("run")
    model = YOLO(write_model_config(directory))
    model.add_callback("on_model_save", interrupt_training)
    settings = QUICK_TRAIN_ARGS | {"epochs": 2, "imgsz": 96, "data": str(thermal_yaml), "project": str(directory)}
    with pytest.raises(TrainingInterruptedError):
        model.train(value_range=VALUE_RANGE, **settings)
    resumed = YOLO(model.trainer.last)
    resumed.train(resume=True)
    return resumed.trainer


def get_max_value(loader):
    return max(batch["img"].max().item() for batch in loader)


def test_training_without_value_range_is_refused(thermal_yaml, tmp_path):
    with pytest.raises(oblong.DatasetError, match=r"value_range=\(7000, 7255\)"):
        YOLO(write_model_config(tmp_path)).train(data=str(thermal_yaml), project=str(tmp_path), **QUICK_TRAIN_ARGS)


def test_resumed_training_and_validation_apply_the_saved_range(trainer, thermal_yaml, tmp_path):
    assert get_max_value(trainer.train_loader) > 200 and get_max_value(trainer.test_loader) == 255
    model, max_values = YOLO(trainer.last), []
    model.add_callback("on_val_end", lambda validator: max_values.append(get_max_value(validator.dataloader)))
    for settings in {}, {"value_range": (LOW, LOW + 510)}:
        model.val(plots=False, project=str(tmp_path), **settings)
    assert max_values == [255, 128]
    with pytest.raises(oblong.OptionError, match="high end of value_range"):
        run_validation(str(thermal_yaml), str(trainer.last), tmp_path, {}, None, (1, 1))


def test_prediction_applies_the_saved_range_to_every_source(trainer, thermal_yaml, tmp_path):
    model, paths = YOLO(trainer.last), sorted(thermal_yaml.parent.glob("images/val/*.png"))
    arrays = [cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in paths]
    expected = [(array - LOW).astype(np.uint8) for array in arrays]
    cv2.imwrite(str(tmp_path / "8-bit.png"), expected[0])
    gray = Image.fromarray(arrays[0].max(axis=2))
    for source, images in (
        (paths[0], expected[:1]),
        (str(paths[0].parent), expected),
        (arrays[0], expected[:1]),
        ([paths[1], arrays[2], expected[3], str(tmp_path / "8-bit.png")], [*expected[1:], expected[0]]),
        (gray, [expected[0].max(axis=2, keepdims=True).repeat(3, 2)]),
    ):
        results = model.predict(source, stream=True, batch=3)
        assert np.array_equal([result.orig_img for result in results], images)
    assert model.predict(paths[:2])[1].path == str(paths[1])


@pytest.mark.parametrize("name", ["interleaved.tif", "pages.tif"])
def test_four_dark_channels_have_one_order_in_training_and_prediction(tmp_path, name):
    pixels = np.random.default_rng(0).integers(0, 100, (32, 32, 4), np.uint16)
    if name == "pages.tif":
        cv2.imwritemulti(str(tmp_path / name), list(pixels.transpose(2, 0, 1)))
    else:
        tifffile.imwrite(tmp_path / name, pixels, photometric="rgb", extrasamples=["unspecified"])
    is_swapped = needs_red_blue_swap(oblong.open_dataset(tmp_path))
    assert is_swapped == (name == "interleaved.tif")
    predicted = _scale_file(tmp_path / name, np.zeros((32, 32, 4), np.uint8), (0, 255))
    assert np.array_equal(predicted, pixels[..., [2, 1, 0, 3]] if is_swapped else pixels)
    assert not needs_red_blue_swap(Dataset.from_memory([pixels]))


def test_checkpoint_from_the_first_release_is_not_validated():
    stored = TrainerOptions().to_stored()
    del stored["value_range"], stored["data_rules"]
    assert TrainerOptions.from_stored(stored).pixel_options == {"value_range": None, "validate_pixels": False}
