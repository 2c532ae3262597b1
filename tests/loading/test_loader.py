import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest

import oblong
from oblong import Augment, Loader, OptionError, Recipe, letterbox, open_dataset
from oblong.io.image_decoding import read_image
from oblong.loading import batch_builder
from tests.loading.loaders import create_mosaic_loader
from tests.synthetic_datasets import snapshot_batches, write_dataset


def test_evaluation_loader_matches_letterbox(dataset):
    indices = []
    for batch in Loader.for_evaluation(dataset, 128, 5):
        for row, index in enumerate(batch.indices):
            expected_image, placement = letterbox(read_image(dataset.paths[index]), 128)
            assert np.array_equal(batch.images[row].transpose(1, 2, 0), expected_image)
            assert batch.placements[row] == placement
            source_boxes = placement.inverse.boxes(batch.labels[row].boxes)
            np.testing.assert_allclose(source_boxes, dataset.labels[index].boxes, atol=1e-3)
            indices.append(index)
    assert sorted(indices) == list(range(len(dataset)))


@pytest.mark.parametrize("recipe", [None, Recipe()])
def test_batches_do_not_depend_on_workers_cache_or_start(dataset, small_partner_pool, monkeypatch, recipe):
    expected = snapshot_batches(create_mosaic_loader(dataset, workers=0, cache=False, recipe=recipe).epoch(1))
    assert expected != snapshot_batches(create_mosaic_loader(dataset, recipe=recipe).epoch(2))
    assert expected != snapshot_batches(create_mosaic_loader(dataset, recipe=recipe, seed=1).epoch(1))
    monkeypatch.setattr(batch_builder, "_MAX_TASK_BYTES", 40_000)
    for workers, cache in ((1, True), (5, False), (3, "disk"), (2, 200_000)):
        loader = create_mosaic_loader(dataset, workers=workers, cache=cache, recipe=recipe)
        for start in (0, 5, 0, len(loader)):
            assert snapshot_batches(loader.epoch(1, start=start)) == expected[start:]


def test_close_mosaic_disables_mixing_in_last_epochs(dataset):
    loader = create_mosaic_loader(dataset, epochs=3, close_mosaic=1)
    is_mixed = [{placement is None for batch in loader for placement in batch.placements} for _ in range(3)]
    assert is_mixed == [{True}, {True}, {False}]


def test_mosaic_canvas_applies_until_mosaic_closes(dataset):
    loader = create_mosaic_loader(dataset, epochs=2, close_mosaic=1, mosaic_canvas=(64, 128))
    for epoch, expected_canvases in enumerate(({(64, 128)}, set(loader.plan.canvases))):
        batches, steps = list(loader.epoch(epoch)), loader.get_plan(epoch).epoch(epoch)
        assert {batch.canvas for batch in batches} == expected_canvases
        assert [batch.indices.tolist() for batch in batches] == [step.indices.tolist() for step in steps]
        assert sorted(np.concatenate([batch.indices for batch in batches])) == list(range(len(dataset)))
    assert len(expected_canvases) > 1


def test_mosaic_canvas_is_unused_if_some_samples_are_not_mosaics(dataset):
    loader = create_mosaic_loader(dataset, augment=Augment(mosaic=0.5), mosaic_canvas=(64, 128))
    assert loader.get_plan(0) is loader.plan


@pytest.mark.parametrize("workers", [0, 3])
def test_example_batches_cover_every_shape_once(dataset, workers):
    loader = create_mosaic_loader(dataset, epochs=3, close_mosaic=1, mosaic_canvas=(64, 128), workers=workers)
    examples = snapshot_batches(loader.iter_example_batches())
    assert loader.position == (0, 0)
    batches = snapshot_batches([*loader, *loader, *loader])
    assert sorted(shape for _, shape, *_ in examples) == sorted({shape for _, shape, *_ in batches})
    assert all(example in batches for example in examples)
    assert list(loader.iter_example_batches(convert=len)) == [shape[0] for _, shape, *_ in examples]


def test_ranks_partition_images_and_share_canvases(dataset):
    first, second = (list(create_mosaic_loader(dataset, world_size=2, rank=rank)) for rank in (0, 1))
    assert [batch.canvas for batch in first] == [batch.canvas for batch in second]
    assert sorted(np.concatenate([batch.indices for batch in first + second])) == list(range(len(dataset)))


@pytest.mark.parametrize("step_count", [0, 4, 11])
def test_state_resumes_at_next_batch(dataset, step_count):
    uninterrupted, interrupted = create_mosaic_loader(dataset), create_mosaic_loader(dataset)
    expected = snapshot_batches([*uninterrupted, *uninterrupted, *uninterrupted])[11 + step_count :]
    list(interrupted)
    list(islice(interrupted, step_count))
    resumed = create_mosaic_loader(dataset, workers=0, cache=False)
    resumed.load_state_dict(json.loads(json.dumps(interrupted.state_dict())))
    assert snapshot_batches([*resumed, *resumed])[: len(expected)] == expected


def test_state_is_equal_on_all_ranks(dataset):
    loaders = [create_mosaic_loader(dataset, world_size=2, rank=rank) for rank in (0, 1)]
    for loader in loaders:
        list(islice(loader, 2))
    assert loaders[0].state_dict() == loaders[1].state_dict()


def test_mismatched_state_is_rejected_with_the_difference(dataset):
    state = create_mosaic_loader(dataset).state_dict()
    relabeled = replace(dataset, labels=dataset.labels[np.arange(len(dataset))[::-1]])
    for loader, message in (
        (create_mosaic_loader(dataset, seed=3), "seed is 0 in the state and 3 here"),
        (create_mosaic_loader(dataset, augment=Augment()), "augment.mixup"),
        (create_mosaic_loader(dataset, augment=None), "augment"),
        (create_mosaic_loader(dataset, mosaic_canvas=(64, 64)), "mosaic_canvas"),
        (create_mosaic_loader(dataset.subset(slice(40))), "images is 42"),
        (create_mosaic_loader(relabeled), "labels"),
    ):
        with pytest.raises(OptionError, match=message):
            loader.load_state_dict(state)
    for invalid, message in ((state | {"version": 2}, "Upgrade"), ({}, "state_dict"), (state | {"step": 99}, "99")):
        with pytest.raises(OptionError, match=message):
            create_mosaic_loader(dataset).load_state_dict(invalid)


def test_transform_has_reproducible_rng_and_replaces_labels(dataset):
    def add_noise(image, labels, rng):
        return image // 2 + rng.integers(100, dtype=np.uint8), labels[labels.classes == 0]

    serial, parallel = (list(create_mosaic_loader(dataset, transform=add_noise, workers=count)) for count in (0, 3))
    assert snapshot_batches(serial) == snapshot_batches(parallel) != snapshot_batches(create_mosaic_loader(dataset))
    assert {class_id for batch in serial for class_id in batch.labels.values.classes} == {0}


def test_transform_with_wrong_shape_names_the_file(dataset):
    with pytest.raises(OptionError, match=r"(?s)shape.*\.png"):
        list(create_mosaic_loader(dataset, transform=lambda image, labels, rng: (image[1:], labels)))


@pytest.mark.parametrize("options", [{"fit": "crop"}, {"fit": "stretch", "rule": "area"}, {"scales": (0.5, 1.5)}])
def test_sizing_options_keep_boxes_on_objects(tmp_path, options):
    dataset, box_count = open_dataset(write_dataset(tmp_path, 42, object_counts=[1])), 0
    for batch in Loader(dataset, 128, 4, fill=0, max_shapes=3, **options):
        for image, labels in zip(batch.images, batch.labels, strict=True):
            x, y, width, height = cv2.boundingRect((image.max(0) > 127).view(np.uint8))
            if width:  # "crop" can remove an object
                np.testing.assert_allclose(labels.boxes, [[x, y, x + width, y + height]], atol=1)
                box_count += 1
    assert box_count >= 40


def test_advice_names_the_fix_for_a_slow_loader(dataset):
    loader = create_mosaic_loader(dataset, cache=False)
    loader.stats.add(images=1, waited_seconds=1, elapsed_seconds=10, decode_seconds=1)
    assert loader.advice() is None
    loader.stats.add(waited_seconds=4)
    assert "cache='disk'" in loader.advice()
    loader.workers = 0
    assert "Raise workers" in loader.advice()


@pytest.mark.parametrize(
    "options",
    [
        {"cache": "tape"},
        {"cache": 8},
        {"workers": -1},
        {"augment": True},
        {"close_mosaic": 2},
        {"dtype": "f4"},
        {"recipe": Recipe()},
        {"mosaic_canvas": 64},
        {"mosaic_canvas": (64, 100)},
        {"mosaic_canvas": (64, 64), "pixel_budget": 10**7},
    ],
    ids=str,
)
def test_invalid_option_is_named(dataset, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Loader(dataset, **options)


def test_import_loads_no_heavy_library():
    program = "import sys, oblong; oblong.Plan; print(*{'torch', 'numba', 'cv2', 'PIL'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""
    assert all(getattr(oblong, name).__name__ == name for name in oblong.__all__)
