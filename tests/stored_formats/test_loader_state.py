import shutil
from dataclasses import fields

import numpy as np
import pytest

import oblong
from oblong.planning import resume_state
from tests.stored_formats.scenarios import (
    LOADERS,
    VERSION_1,
    list_batch_indices,
    read_stored_json,
    train_with_transformers,
)


@pytest.mark.parametrize("name", LOADERS)
def test_version_1_state_resumes_at_the_next_batch(name, frozen_dataset):
    loader = LOADERS[name](frozen_dataset)
    loader.load_state_dict(read_stored_json(f"loader_{name}.json"))
    assert loader.position == (1, 2)
    batches = [*loader, *loader]
    assert list_batch_indices(batches) == read_stored_json("expected_indices.json")[name]
    if name != "batch_sampler":
        uninterrupted = LOADERS[name](frozen_dataset)
        for batch, expected in zip(batches, [*uninterrupted.epoch(1), *uninterrupted.epoch(2)][2:], strict=True):
            np.testing.assert_array_equal(batch.images, expected.images)


@pytest.mark.parametrize("name", LOADERS)
def test_version_1_state_with_any_key_changed_or_missing_is_rejected(name, frozen_dataset):
    loader, state = LOADERS[name](frozen_dataset), read_stored_json(f"loader_{name}.json")
    for key in state["identity"]:
        remaining = {other: value for other, value in state["identity"].items() if other != key}
        for entries in (remaining, remaining | {key: "changed"}):
            with pytest.raises(oblong.OptionError, match=key):
                loader.load_state_dict(state | {"identity": entries})


def test_state_with_unknown_key_is_rejected(frozen_dataset):
    loader, state = LOADERS["plain"](frozen_dataset), read_stored_json("loader_plain.json")
    for changed in (state | {"blur": 1}, state | {"identity": state["identity"] | {"blur": 1}}):
        with pytest.raises(oblong.OptionError, match="blur"):
            loader.load_state_dict(changed)


def test_state_without_added_key_is_compared_by_its_default(frozen_dataset, monkeypatch):
    loader, state = LOADERS["plain"](frozen_dataset), read_stored_json("loader_plain.json")
    del state["identity"]["seed"]
    added_defaults = resume_state._ADDED_KEY_DEFAULTS
    monkeypatch.setattr(resume_state, "_ADDED_KEY_DEFAULTS", added_defaults | {"seed": 0})
    with pytest.raises(oblong.OptionError, match="seed is 0"):
        loader.load_state_dict(state)
    monkeypatch.setattr(resume_state, "_ADDED_KEY_DEFAULTS", added_defaults | {"seed": 3, "augment.blur": 0})
    loader.load_state_dict(state)
    assert loader.position == (1, 2)


@pytest.mark.parametrize("options", [oblong.Augment(), oblong.Recipe(), oblong.Sizing(640)], ids=type)
def test_every_option_field_is_stored(options):
    assert options.to_stored() == {field.name: getattr(options, field.name) for field in fields(options)}


def test_version_1_transformers_state_resumes_and_is_checked(frozen_dataset, tmp_path):
    train_with_transformers(frozen_dataset, tmp_path)
    checkpoint = str(tmp_path / "checkpoint-2")
    shutil.copy(VERSION_1 / "oblong_state.json", checkpoint)
    expected = read_stored_json("expected_indices.json")["transformers"]
    assert train_with_transformers(frozen_dataset, tmp_path, checkpoint) == expected
    with pytest.raises(oblong.OptionError, match="seed is 0"):
        train_with_transformers(frozen_dataset, tmp_path, checkpoint, seed=1)
