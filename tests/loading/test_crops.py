import weakref
from dataclasses import replace

import cv2
import numpy as np
import pytest

from oblong import Augment, Dataset, Labels, Loader, OptionError, Recipe, open_dataset
from oblong.loading.image_source import ImageSource
from oblong.planning import crop_plan, partner_pool
from tests.augmentation.label_checks import AXIS_ALIGNED, IDENTITY, assert_boxes_fit, assert_masks_fit
from tests.synthetic_datasets import snapshot_batches, write_dataset

SIZES = ((480, 640), (640, 400))


def open_sparse_dataset(directory, count=14, **options):
    return open_dataset(write_dataset(directory, count, sizes=SIZES, **{"sides": (0.04, 0.08)} | options))


@pytest.fixture(scope="module")
def sparse_dataset(tmp_path_factory):
    return open_sparse_dataset(tmp_path_factory.mktemp("sparse"), 28)


def list_samples(loader, epoch_count=2):
    return [
        *zip(batch.images, batch.labels, strict=True) for epoch in range(epoch_count) for batch in loader.epoch(epoch)
    ]


def get_crop_origin(placement):
    return -np.array(placement.matrix, int)[:2, 2]


def record_decodes(monkeypatch):
    """Return a list that receives the index, a weak reference and the live image count of each decode."""
    decodes, read_sample = [], ImageSource.read_sample

    def read_and_record(source, index):
        pixels = read_sample(source, index)
        decodes.append((index, weakref.ref(pixels), sum(reference() is not None for _, reference, _ in decodes)))
        return pixels

    monkeypatch.setattr(ImageSource, "read_sample", read_and_record)
    return decodes


@pytest.mark.parametrize("options", [AXIS_ALIGNED, AXIS_ALIGNED | {"mixup": 0.3}, {"mosaic": 1, "scale": (1, 2.5)}])
@pytest.mark.parametrize("size", [None, 480])
def test_crop_boxes_match_the_pixels(sparse_dataset, options, size):
    loader = Loader(sparse_dataset, size, 6, crop=128, augment=replace(IDENTITY, **options), recipe=Recipe(), fill=0)
    assert loader.plan.canvases == [(128, 128)]
    assert_boxes_fit(list_samples(loader), threshold=180, max_gap=1.5)


@pytest.mark.parametrize("task", ["segment", "obb"])
def test_crop_polygons_match_the_pixels(tmp_path, task):
    augment = replace(IDENTITY, **AXIS_ALIGNED, degrees=20)
    assert_masks_fit(list_samples(Loader(open_sparse_dataset(tmp_path, task=task), crop=128, augment=augment, fill=0)))


def test_single_crops_are_source_pixels_with_their_keypoints(tmp_path):
    dataset, keypoint_count = open_sparse_dataset(tmp_path, task="pose"), 0
    for batch in Loader(dataset, crop=128, fill=0):
        for index, image, labels, placement in zip(
            batch.indices, batch.images, batch.labels, batch.placements, strict=True
        ):
            left, top = get_crop_origin(placement)
            source = cv2.imread(str(dataset.paths[index]))[..., ::-1]
            assert np.array_equal(image.transpose(1, 2, 0), source[top : top + 128, left : left + 128])
            for point in labels.keypoints.reshape(-1, 3):
                source_points = dataset.labels[index].keypoints.reshape(-1, 3)[:, :2] - (left, top)
                assert not point[2] or np.abs(source_points - point[:2]).max(1).min() < 0.01
                keypoint_count += bool(point[2])
    assert keypoint_count > 60


def test_crops_favor_objects_and_cover_every_region():
    labels = [Labels.of([[30, 30, 50, 50], [300, 200, 320, 220]])]
    loader = Loader(
        Dataset.from_memory([np.zeros((384, 512, 3), np.uint8)], labels, names=["a"]), crop=128, batch_size=1, workers=0
    )
    coverage, object_counts = np.zeros((384, 512), bool), []
    for batch in [*loader.epoch(epoch) for epoch in range(400)]:
        object_counts += batch.labels.lengths.tolist()
        for placement in batch.placements:
            left, top = get_crop_origin(placement)
            coverage[top : top + 128, left : left + 128] = True
    assert coverage.all()
    assert 0.15 < np.mean(np.equal(object_counts, 0)) < 0.35


def test_closing_mosaic_gives_single_crops(sparse_dataset):
    loader = Loader(sparse_dataset, crop=128, augment=Augment(), recipe=Recipe(), epochs=2, close_mosaic=1)
    mosaics, crops = (list(loader.epoch(epoch)) for epoch in range(2))
    assert not any(any(batch.placements) for batch in mosaics) and all(all(batch.placements) for batch in crops)
    assert sum(len(batch.labels.values) for batch in mosaics) > 2 * sum(len(batch.labels.values) for batch in crops)


def test_objects_larger_than_the_crop_are_shown_unclipped(tmp_path):
    dataset = open_sparse_dataset(tmp_path, sides=(0.5, 0.7), object_counts=[1])
    loader = Loader(dataset, crop=128, augment=replace(IDENTITY, mosaic=0.5, scale=0.5), fill=0)
    samples = list_samples(loader, 4)
    assert_boxes_fit(samples, max_gap=1.5)
    assert np.mean([((labels.boxes > 0) & (labels.boxes < 128)).all(1).any() for _, labels in samples]) > 0.25


def test_crop_batches_are_independent_of_workers_and_cache_and_resume(sparse_dataset):
    options = {
        "crop": 128,
        "augment": Augment(mixup=0.2),
        "recipe": Recipe(),
        "world_size": 2,
        "rank": 1,
        "batch_size": 4,
    }
    loader = Loader(sparse_dataset, workers=0, cache=False, **options)
    expected = snapshot_batches(loader.epoch(1))
    for cache in (True, "disk", 2_000_000):
        assert snapshot_batches(Loader(sparse_dataset, workers=3, cache=cache, **options).epoch(1)) == expected
    batches, resumed = loader.epoch(1), Loader(sparse_dataset, **options)
    snapshot_batches(next(batches) for _ in range(5))
    resumed.load_state_dict(loader.state_dict())
    assert snapshot_batches(resumed) == expected[5:]
    for changes, key in ({"crop": 160}, "crop"), ({"source_scale": 0.9}, "source_scale"), ({"size": 640}, "size"):
        with pytest.raises(OptionError, match=f"{key} is"):
            Loader(sparse_dataset, **options | changes).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("geometry", [{"crop": 128}, {"crop": 128, "close_mosaic": 1}, {"size": 640}])
def test_pool_is_limited_in_bytes_and_decodes_each_image_once(sparse_dataset, monkeypatch, geometry, workers):
    for module in (crop_plan, partner_pool):
        monkeypatch.setattr(module, "MAX_POOL_BYTES", 4 * 480 * 640 * 3)
    loader = Loader(sparse_dataset, batch_size=2, augment=Augment(), epochs=1, cache=False, workers=workers, **geometry)
    decodes = record_decodes(monkeypatch)
    for _ in loader:
        pass
    assert sorted(index for index, _, _ in decodes) == list(range(len(sparse_dataset)))
    assert max(live_count for _, _, live_count in decodes) <= 6 + 4 * workers


@pytest.mark.parametrize(("version", "has_detail"), [(2, True), (1, False)])
def test_large_scale_samples_source_pixels(version, has_detail):
    stripes = np.zeros((512, 512, 3), np.uint8)
    stripes[:, ::4] = 255
    augment = replace(IDENTITY, scale=(4, 4))
    [batch] = Loader(Dataset.from_memory([stripes]), 128, augment=augment, augmentation_version=version)
    assert np.array_equal(batch.images[0, 0], stripes[192:320, 192:320, 0]) == has_detail


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 0}, "crop must"),
        ({"crop": 128, "fit": "stretch"}, "Remove fit"),
        ({"crop": 128, "mosaic_canvas": (128, 128)}, "remove plan and mosaic_canvas"),
        ({"source_scale": 2}, "requires crop"),
    ],
)
def test_invalid_crop_options_are_rejected(sparse_dataset, options, message):
    with pytest.raises(OptionError, match=message):
        Loader(sparse_dataset, **options)
