from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from oblong import Augment, Dataset, Labels, Loader, OptionError, Recipe
from oblong.augmentation.object_mosaic import RANDOM_VALUES_PER_TILE, pack_tiles

NO_HSV = Augment(hsv_h=0, hsv_s=0, hsv_v=0)
ONE_BOX = [[70, 20, 90, 30]]
NINE_BOXES = [[70 + shift / 10, 20, 90 + shift / 10, 30] for shift in range(9)]


def create_dataset(directory, class_ids, class_boxes=(ONE_BOX, ONE_BOX)):
    """Return white images with the boxes of each class id, and black background images for None."""
    for color in ("white", "black"):
        Image.new("RGB", (128, 96), color).save(directory / f"{color}.png")
    paths = [directory / ("black.png" if class_id is None else "white.png") for class_id in class_ids]
    labels = [Labels.of() if c is None else Labels.of(class_boxes[c], [c] * len(class_boxes[c])) for c in class_ids]
    return Dataset.from_memory(paths, labels)


def count_classes(loader, epoch_count):
    return Counter([*batch.labels.values.classes.tolist() for _ in range(epoch_count) for batch in loader])


@given(st.integers(0, 10_000), st.integers(1, 9))
def test_tiles_partition_canvas_and_contain_their_boxes(seed, tile_count):
    rng = np.random.default_rng(seed)
    canvas, extents = rng.integers(4, 20, 2) * 32.0, rng.uniform(100, 640, (4, tile_count, 2))
    boxes = np.sort(rng.random((4, tile_count, 2, 2)), 2).reshape(4, tile_count, 4)
    random_values = rng.random((4, tile_count, RANDOM_VALUES_PER_TILE))
    origins, scaled, starts, stops = pack_tiles(canvas, extents, boxes, random_values, 0.5, 1.5)
    areas = (stops - starts).prod(-1)
    assert (areas.sum(1) == canvas.prod()).all() and (areas[:, 0] == areas.max(1)).all()
    assert ((scaled / extents > 0.499) & (scaled / extents < 1.501)).all()
    can_fit = ((boxes[..., 2:] - boxes[..., :2]) * extents * 0.5 < stops - starts).all(-1)
    box_starts, box_stops = origins + boxes[..., :2] * scaled, origins + boxes[..., 2:] * scaled
    assert ((box_starts > starts - 1e-6) & (box_stops < stops + 1e-6))[can_fit].all()
    assert can_fit[:, 1:][areas[:, 1:] > 0].all()


@pytest.mark.parametrize("translate", [0, 0.1, 0.9])
def test_tiles_have_unclipped_objects_and_no_padding(tmp_path, translate):
    augment = replace(NO_HSV, translate=translate)
    for batch in Loader(create_dataset(tmp_path, [0] * 64), 128, augment=augment, recipe=Recipe()):
        sides = batch.labels.values.boxes[:, 2:] - batch.labels.values.boxes[:, :2]
        assert batch.labels.lengths.mean() > 3.5 and (batch.images == 255).all()
        np.testing.assert_allclose(sides[:, 0] / sides[:, 1], 2, rtol=1e-3)


def test_translate_sets_spread_of_object_positions(tmp_path):
    dataset, spreads = create_dataset(tmp_path, [0] * 256), []
    for translate in (0, 0.05, 0.1, 0.3, 0.9):
        augment = replace(NO_HSV, translate=translate, scale=(1.5, 1.5), fliplr=0)
        (batch,) = Loader(dataset, 128, 256, augment=augment, recipe=Recipe(tiles=1))
        spreads.append(batch.labels.values.boxes[:, 0].std())
    assert spreads[0] < 1e-3 and (np.diff(spreads) > 2).all()


def test_rare_class_is_oversampled_up_to_max_weight(tmp_path):
    loader = Loader(create_dataset(tmp_path, [0] * 199 + [1]), 128, augment=NO_HSV, recipe=Recipe())
    counts = count_classes(loader, 20)
    # Each image is planned once, and is a partner in 4 tiles with a relative weight of 4.
    assert counts[1] / (counts[0] / 199) == pytest.approx((1 + 4 * 4) / 5, rel=0.2)
    assert "'1' 4.0 times" in loader.notes[1]


@pytest.mark.parametrize(
    ("boxes", "options", "expected_weight"),
    [
        (NINE_BOXES, {}, 3),
        (NINE_BOXES, {"density": 0}, 1),
        ([[70, 20, 80, 25]], {"small": 1}, 2),
        ([[70, 20, 80, 25]], {"small": 0}, 1),
        ([[70, 20, 73, 23]], {"small": 1}, 3),
    ],
)
def test_dense_images_and_small_objects_are_oversampled(tmp_path, boxes, options, expected_weight):
    dataset = create_dataset(tmp_path, [0] * 120 + [1] * 40, (ONE_BOX, boxes))
    loader = Loader(dataset, 128, augment=replace(NO_HSV, scale=0), recipe=Recipe(tiles=2, balance=0, **options))
    counts = count_classes(loader, 15)
    partner_counts = counts[1] / len(boxes) / 40 - 15, counts[0] / 120 - 15
    assert partner_counts[0] / partner_counts[1] == pytest.approx(expected_weight, rel=0.1)


def test_background_images_keep_their_pixel_fraction(tmp_path):
    loader = Loader(create_dataset(tmp_path, [0] * 55 + [1] * 5 + [None] * 140), 128, augment=NO_HSV, recipe=Recipe())
    assert np.mean([(batch.images == 0).mean() for _ in range(3) for batch in loader]) == pytest.approx(0.7, abs=0.03)


def test_dataset_without_objects_fills_the_canvas(tmp_path):
    (batch,) = Loader(create_dataset(tmp_path, [None] * 4), 128, augment=NO_HSV, recipe=Recipe())
    assert (batch.images == 0).all()


def test_scale_range_narrows_over_epochs(tmp_path):
    dataset = create_dataset(tmp_path, [0] * 128)
    loader = Loader(dataset, 128, augment=Augment(mosaic=0, translate=0), recipe=Recipe(), epochs=5)
    for epoch, max_change in ((0, 0.5), (2, 0.3), (4, 0.1), (9, 0.1)):
        scales = [placement.matrix[1][1] for batch in loader.epoch(epoch) for placement in batch.placements]
        assert (min(scales), max(scales)) == pytest.approx((1 - max_change, 1 + max_change), abs=0.03)
    assert "mosaic is off" in loader.notes[0] and "0.5-1.5 to 0.9-1.1" in loader.notes[1]


@pytest.mark.parametrize("options", [{"tiles": 0}, {"balance": 2}, {"small": -1}, {"max_weight": 0.5}, {"narrow": "a"}])
def test_invalid_recipe_option_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Recipe(**options)


@pytest.mark.parametrize(("object_count", "version", "expected"), [(9, 2, 5), (17, 2, 3), (60, 2, 2), (60, 1, 5)])
def test_dense_scenes_get_fewer_tiles(tmp_path, object_count, version, expected):
    dataset = create_dataset(tmp_path, [0] * 16, [[[70 + index / 100, 20, 90, 30] for index in range(object_count)]])
    [batch] = Loader(dataset, 128, augment=NO_HSV, recipe=Recipe(), augmentation_version=version)
    assert batch.labels.lengths.max() == expected * object_count
