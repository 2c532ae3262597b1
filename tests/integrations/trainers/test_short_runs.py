import pytest
from torch import nn
from ultralytics.cfg import get_cfg

from oblong.integrations.ultralytics import DetectionTrainer
from oblong.integrations.ultralytics.options import TrainerOptions
from oblong.integrations.ultralytics.short_runs import resolve_close_mosaic
from oblong.integrations.ultralytics.tasks import Task
from tests.integrations.trainers.training import run_training

NOMINAL_LEARNING_RATE = 0.01 / 7  # of optimizer="auto" for three classes and a step on `nbs` images


def get_momenta(model):
    return {module.momentum for module in model.modules() if isinstance(module, nn.BatchNorm2d)}


@pytest.mark.parametrize(("epochs", "expected"), [(1, 1), (4, 2), (12, 6), (20, 10), (100, 10)])
def test_default_close_mosaic_follows_the_epoch_count(epochs, expected):
    args = get_cfg(overrides={"epochs": epochs})
    assert resolve_close_mosaic(args, {}, TrainerOptions(), Task) == expected
    assert resolve_close_mosaic(args, {"close_mosaic": 10}, TrainerOptions(), Task) == 10
    assert resolve_close_mosaic(args, {}, TrainerOptions(recipe=None), Task) == 10
    assert resolve_close_mosaic(args, {}, TrainerOptions(crop=640), Task) == {1: 0, 4: 1, 12: 2, 20: 3, 100: 10}[epochs]


def test_short_run_defaults_apply_and_survive_a_resume(data_yaml, tmp_path):
    interrupted = run_training(data_yaml, tmp_path, interrupt=True, epochs=4, nbs=32)
    resumed = run_training(data_yaml, tmp_path, model=interrupted.last, resume=True)
    for trainer in (interrupted, resumed):
        assert trainer.train_loader.loader.mosaic_closes_at == 2
        assert trainer.optimizer.param_groups[0]["initial_lr"] == pytest.approx(NOMINAL_LEARNING_RATE, rel=0.001)
        assert get_momenta(trainer.model) == {0.3} and get_momenta(trainer.ema.ema) == {0.03}


def test_explicit_settings_and_runs_without_a_recipe_keep_stock_values(data_yaml, tmp_path):
    trainer = run_training(data_yaml, tmp_path, close_mosaic=1, optimizer="AdamW", lr0=0.0002, nbs=32)
    assert trainer.train_loader.loader.mosaic_closes_at == 0
    assert trainer.optimizer.param_groups[0]["initial_lr"] == 0.0002
    trainer = run_training(data_yaml, tmp_path, DetectionTrainer.with_options(recipe=None))
    assert (trainer.args.close_mosaic, get_momenta(trainer.model)) == (10, {0.03})
