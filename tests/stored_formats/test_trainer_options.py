import shutil

import numpy as np
import pytest
import torch
from ultralytics import YOLO

import oblong
from oblong.integrations.ultralytics import DetectionTrainer
from oblong.integrations.ultralytics.options import TrainerOptions
from tests.integrations.tiny_models import QUICK_TRAIN_ARGS, write_model_config
from tests.stored_formats.scenarios import ALL_TRAINER_OPTIONS, read_stored_json

VERSION_1_RECIPE = oblong.Recipe(tiles=5, balance=0.5, density=0.5, max_weight=4, small=0.35, narrow=0.8)
VERSION_1_DEFAULTS = dict.fromkeys(ALL_TRAINER_OPTIONS) | {"max_shapes": 8, "holdout": 0.1, "cache": True}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("default", VERSION_1_DEFAULTS | {"recipe": VERSION_1_RECIPE}),
        ("no_recipe", VERSION_1_DEFAULTS | {"size": 128}),
        ("all", ALL_TRAINER_OPTIONS),
    ],
)
def test_version_1_options_are_restored(name, expected):
    options = TrainerOptions.from_stored(read_stored_json(f"trainer_options_{name}.json"))
    assert {key: getattr(options, key) for key in expected} == expected
    assert TrainerOptions.from_stored(options.to_stored()) == options


def test_options_with_unknown_or_missing_key_are_rejected():
    stored = read_stored_json("trainer_options_all.json")
    for entries, wrap in ((stored, dict), (stored["recipe"], lambda recipe: stored | {"recipe": recipe})):
        with pytest.raises(oblong.OptionError, match="blur"):
            TrainerOptions.from_stored(wrap(entries | {"blur": 1}))
        for key in entries:
            with pytest.raises(oblong.OptionError, match=key):
                TrainerOptions.from_stored(wrap({other: value for other, value in entries.items() if other != key}))


def test_checkpoint_with_version_1_options_resumes_with_them(frozen_yaml, tmp_path):
    checkpoint_path, data = tmp_path / "epoch_0.pt", tmp_path / "no_val.yaml"
    data.write_text(f"train: {frozen_yaml.parent / 'images/train'}\nnames: [red, green, blue]\n")
    model = YOLO(write_model_config(tmp_path))
    model.add_callback("on_model_save", lambda trainer: trainer.epoch or shutil.copy(trainer.last, checkpoint_path))
    model.train(
        trainer=DetectionTrainer,
        data=str(data),
        project=str(tmp_path),
        epochs=2,
        fraction=0.5,
        **QUICK_TRAIN_ARGS,
    )
    checkpoint = torch.load(checkpoint_path, weights_only=False)
    overrides = {"size": (64, 128), "val": None, "images": None}  # JSON has no tuples, and the paths do not exist
    checkpoint["ema"].oblong_options = read_stored_json("trainer_options_all.json") | overrides
    torch.save(checkpoint, checkpoint_path)

    resumed = YOLO(checkpoint_path)
    resumed.train(trainer=DetectionTrainer, resume=True)
    loader = resumed.trainer.train_loader.loader
    assert resumed.trainer.start_epoch == 1
    assert list(loader.plan.canvases) == [(64, 128)]
    assert loader.recipe == ALL_TRAINER_OPTIONS["recipe"]
    assert (loader.workers, loader.augment.min_visible, loader.augment.max_aspect) == (1, 0.3, 20)

    # Release 0.1.0 held out the start of a seeded permutation, and `fraction` took the first of the other files.
    holdout = sorted(np.random.default_rng(0).permutation(18)[:4].tolist())
    trained = [index for index in range(18) if index not in holdout][:7]
    datasets = loader.data, resumed.trainer.test_loader.loader.data
    assert [[int(path.stem) for path in dataset.paths] for dataset in datasets] == [trained, holdout]
    assert loader.augmentation_version == 1
