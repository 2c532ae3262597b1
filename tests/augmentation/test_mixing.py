"""CutMix and copy-paste."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from oblong import Augment, Dataset, Labels, Loader, Recipe, open_dataset
from oblong.loading import batch_builder
from tests.augmentation.label_checks import AXIS_ALIGNED, IDENTITY, assert_boxes_fit, assert_masks_fit, list_samples
from tests.synthetic_datasets import snapshot_batches, write_dataset

MODES = [{"cutmix": 1}, {"copy_paste": 1}, {"copy_paste": 0.8, "copy_paste_mode": "mixup"}]


@pytest.fixture(scope="module")
def segments(tmp_path_factory):
    sizes = [(300, 500), (500, 250)]
    return open_dataset(write_dataset(tmp_path_factory.mktemp("segments"), 24, task="segment", sizes=sizes))


def create_rectangles(directory, boxes, copy_count=1, **columns):
    """Return 64 x 160 images in which box i is a polygon of class i with the gray level 10 * (i + 1)."""
    image = np.zeros((64, 160), np.uint8)
    for index, (left, top, right, bottom) in enumerate(boxes):
        image[top:bottom, left:right] = index + 1
    cv2.imwrite(str(directory / "image.png"), image * 10)
    cv2.imwrite(str(directory / "mask.png"), image - 1)
    polygons = [[np.array(box)[[0, 1, 2, 1, 2, 3, 0, 3]]] for box in boxes]
    labels = Labels.of(boxes, range(len(boxes)), polygons=polygons, **columns)
    dataset = Dataset.from_memory([directory / "image.png"], [labels], semantic_paths=[directory / "mask.png"])
    return dataset.subset([0] * copy_count)


def load_batch(dataset, dtype=np.uint8, **options):
    (batch,) = Loader(dataset, 160, len(dataset), augment=replace(IDENTITY, **options), fill=0, dtype=dtype)
    return batch


@pytest.mark.parametrize("recipe", [None, Recipe(tiles=2)])
@pytest.mark.parametrize("geometry", [AXIS_ALIGNED, AXIS_ALIGNED | {"degrees": 30}], ids=["axis_aligned", "rotated"])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_pasted_masks_fit_objects(segments, mode, geometry, recipe):
    samples, unmixed = (list_samples(segments, geometry | options, recipe=recipe) for options in (mode, {}))
    assert_masks_fit(samples)
    assert {image.shape for image, _ in samples} == {(3, 96, 160), (3, 160, 96)}
    assert sum(len(labels) for _, labels in samples) > 1.05 * sum(len(labels) for _, labels in unmixed)


def test_cutmix_boxes_fit_objects(dataset):
    assert_boxes_fit(list_samples(dataset, AXIS_ALIGNED | {"cutmix": 1}))


def test_cutmix_occludes_no_instance_and_clips_pasted_labels(tmp_path):
    dataset = create_rectangles(tmp_path, [[10, 10, 50, 40]], 200)
    batch, pasted_widths = load_batch(dataset, cutmix=1, translate=0.5), []
    for image, semantic, labels in zip(batch.images, batch.semantic, batch.labels, strict=True):
        masks = labels.masks(batch.canvas)
        assert masks.sum(0).max(initial=0) <= 1
        assert np.array_equal(masks.any(0), semantic == 0)
        assert (image[0][masks.any(0)] > 0).all() and (image[0][~masks.any(0)] <= 5).all()
        pasted_widths.extend(labels.boxes[1:, 2] - labels.boxes[1:, 0])
    assert len(pasted_widths) > 10 and min(pasted_widths) < 20


def test_cutmix_without_free_rectangle_changes_nothing(tmp_path):
    dataset = replace(create_rectangles(tmp_path, [[0, 0, 160, 64]], 20), semantic_paths=None)
    batch = load_batch(dataset, cutmix=1)
    assert batch.labels.lengths.tolist() == [1] * 20 and None not in batch.placements


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("fraction", "pasted_classes"), [(1, [0, 2]), (0.5, [0]), (0.2, [])])
def test_copy_paste_flip_selects_least_occluding_instances(tmp_path, fraction, pasted_classes, dtype):
    # The mirror images cover no box, 100% of box 1, 25% of box 3, and 40% of box 2.
    boxes = np.array([[0, 0, 20, 10], [70, 0, 90, 10], [10, 30, 30, 50], [142, 20, 158, 60]])
    batch = load_batch(create_rectangles(tmp_path, boxes), dtype, copy_paste=fraction)
    mirrored = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (160, 0, 160, 0)
    assert batch.labels[0].classes.tolist() == [0, 1, 2, 3, *pasted_classes]
    assert np.array_equal(batch.labels[0].boxes, [*boxes, *mirrored[pasted_classes]])
    expected = np.zeros((64, 160), np.uint8)
    for class_id, (left, top, right, bottom) in zip(batch.labels[0].classes, batch.labels[0].boxes, strict=True):
        expected[int(top) : int(bottom), int(left) : int(right)] = class_id + 1
    assert np.array_equal(batch.images[0, 0] // (np.iinfo(dtype).max // 255), expected * 10)
    assert np.array_equal(batch.semantic[0], expected - 1)
    assert (batch.placements[0] is None) == bool(pasted_classes)


def test_copy_paste_flip_swaps_classes_and_keypoints_and_skips_crowds(tmp_path):
    keypoints = [[[2, 4], [18, 6]], [[5, 35], [6, 36]]]
    dataset = create_rectangles(tmp_path, [[0, 0, 20, 10], [0, 30, 20, 40]], keypoints=keypoints, crowd=[0, 1])
    batch = load_batch(replace(dataset, names=["left eye", "right eye"], flip_index=(1, 0)), copy_paste=1)
    assert batch.labels[0].classes.tolist() == [0, 1, 1]
    assert batch.labels[0].keypoints[2].tolist() == [[142, 6, 2], [158, 4, 2]]
    assert (batch.semantic[0, 5, 10], batch.semantic[0, 5, 150], batch.semantic[0, 35, 150]) == (0, 1, 255)
    assert len(load_batch(dataset, copy_paste=1).labels[0]) == 2  # the keypoints have no flip_index


def test_copy_paste_mixup_takes_instances_from_other_images(tmp_path):
    box = [[10, 10, 30, 30]]
    dataset = create_rectangles(tmp_path, box, 60)
    batch = load_batch(dataset, copy_paste=1, copy_paste_mode="mixup")
    assert batch.labels.lengths.tolist() == [1] * 60  # every partner's instance would hide the existing one
    batch = load_batch(dataset, copy_paste=1, copy_paste_mode="mixup", translate=0.15)
    assert 10 < (batch.labels.lengths == 2).sum() < 60 and batch.labels.values.boxes.max() < 55


def test_copy_paste_without_polygons_warns(dataset, caplog):
    assert snapshot_batches(Loader(dataset, 96, augment=Augment(copy_paste=0.5))) == snapshot_batches(
        Loader(dataset, 96, augment=Augment())
    )
    assert "copy_paste=0.5 is ignored" in caplog.text


@pytest.mark.parametrize("mode", ["flip", "mixup"])
def test_all_mixers_are_reproducible_and_close_with_mosaic(segments, monkeypatch, mode):
    augment = Augment(mosaic=0.5, mixup=0.4, cutmix=0.8, copy_paste=0.6, copy_paste_mode=mode)
    serial = Loader(segments, 96, 4, augment=augment, epochs=2, close_mosaic=1, workers=0)
    expected = snapshot_batches(serial.epoch(0))
    monkeypatch.setattr(batch_builder, "_MAX_TASK_BYTES", 20_000)
    assert (
        snapshot_batches(Loader(segments, 96, 4, augment=augment, workers=3, cache=False).epoch(0, 2)) == expected[2:]
    )
    assert snapshot_batches(serial.epoch(1)) == snapshot_batches(
        Loader(segments, 96, 4, augment=Augment(mosaic=0)).epoch(1)
    )
