import gc
import shutil
import weakref

import numpy as np
import pytest

from oblong import Augment, Loader, Recipe, open_dataset
from oblong.loading import disk_cache
from oblong.loading.image_source import ImageSource
from tests.loading.loaders import create_mosaic_loader
from tests.synthetic_datasets import snapshot_batches, write_dataset


@pytest.mark.parametrize("options", [{}, {"recipe": Recipe()}, {"augment": None}], ids=["mosaic", "recipe", "plain"])
def test_image_is_decoded_once_per_epoch_or_once_if_cached(dataset, small_partner_pool, options):
    for cache, decoded_count in ((False, 3 * len(dataset)), (True, len(dataset))):
        loader = create_mosaic_loader(dataset, cache=cache, workers=3, **options)
        for _ in range(3):
            assert sorted(np.concatenate([batch.indices for batch in loader])) == list(range(len(dataset)))
        assert (loader.stats.decoded, loader.stats.cache_hits) == (decoded_count, 3 * len(dataset) - decoded_count)


def test_byte_budget_limits_cached_images(tmp_path):
    loader = Loader(open_dataset(write_dataset(tmp_path, 12, sizes=[(32, 64)])), 64, 4, cache=5 * 32 * 64 * 3 + 100)
    list(loader.epoch(0))
    list(loader.epoch(1))
    assert (loader.stats.cache_hits, loader.stats.decoded) == (5, 19)


def test_referenced_batch_is_not_overwritten(dataset):
    loader = create_mosaic_loader(dataset)
    views = [batch.images[0, :, 5:] for batch in loader.epoch(0)]
    copies = [view.copy() for view in views]
    list(loader.epoch(1))
    assert all(map(np.array_equal, views, copies, strict=True))


def test_batches_are_rendered_into_reused_allocator_buffers(dataset):
    buffers = []

    def allocate_buffer(byte_count):
        buffers.append(np.empty(byte_count, np.uint8))
        return buffers[-1]

    loader = create_mosaic_loader(dataset, allocator=allocate_buffer, workers=0)
    for batch, expected in zip(loader, snapshot_batches(create_mosaic_loader(dataset)), strict=True):
        assert snapshot_batches([batch]) == [expected]
        assert any(np.shares_memory(batch.images, buffer) for buffer in buffers)
    assert len(buffers) <= 3 < len(loader)


@pytest.mark.parametrize("augment", [None, Augment()])
def test_batches_are_freed_without_garbage_collection(dataset, augment):
    gc.disable()
    try:
        references = [weakref.ref(batch.images) for batch in Loader(dataset, 96, 2, augment=augment, cache=False)]
        assert sum(reference() is not None for reference in references) <= 1
    finally:
        gc.enable()


@pytest.fixture
def mutable_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("OBLONG_CACHE_DIR", str(tmp_path / "cache"))
    return open_dataset(write_dataset(tmp_path / "data", 12))


def count_decodes(dataset, run_count=2):
    """Return the number of decoded images in each run with the disk cache, whose batches must be right."""
    counts = []
    for _ in range(run_count):
        loader = create_mosaic_loader(dataset, cache="disk")
        assert snapshot_batches(loader) == snapshot_batches(create_mosaic_loader(dataset, cache=False))
        counts.append(loader.stats.decoded)
    return counts


def test_disk_cache_is_reused_until_an_image_changes(mutable_dataset):
    assert count_decodes(mutable_dataset) == [12, 0]
    shutil.copy(mutable_dataset.paths[0], mutable_dataset.paths[6])
    assert count_decodes(mutable_dataset) == [1, 0]


def test_disk_cache_corrupt_entries_are_rewritten(mutable_dataset, tmp_path):
    count_decodes(mutable_dataset, 1)
    (path,) = (tmp_path / "cache").rglob("*.pixels")
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    for corrupt_content, corrupt_count in ((content, 1), (content[:40], 12)):
        path.write_bytes(corrupt_content)
        assert count_decodes(mutable_dataset) == [corrupt_count, 0]


def test_disk_cache_discards_image_replaced_during_decoding(mutable_dataset, monkeypatch):
    read_sample = ImageSource.read_sample

    def read_and_replace(source, index):
        pixels = read_sample(source, index)
        if index == 6:
            shutil.copy(mutable_dataset.paths[0], mutable_dataset.paths[6])
        return pixels

    with monkeypatch.context() as patch:
        patch.setattr(ImageSource, "read_sample", read_and_replace)
        list(create_mosaic_loader(mutable_dataset, cache="disk"))
    assert count_decodes(mutable_dataset) == [1, 0]


def test_disk_cache_file_is_no_larger_than_free_space(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OBLONG_CACHE_DIR", str(tmp_path / "cache"))
    dataset, usage = open_dataset(write_dataset(tmp_path / "data", 12, sizes=[(32, 64)])), shutil.disk_usage(".")
    usable_bytes = 5 * 32 * 64 * 3 + 1000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=disk_cache._MIN_FREE_BYTES + usable_bytes))
    loader = create_mosaic_loader(dataset, cache="disk")
    assert snapshot_batches([*loader, *loader])[3:] == snapshot_batches(create_mosaic_loader(dataset).epoch(1))
    assert (loader.stats.cache_hits, loader.stats.decoded) == (5, 19)
    assert [path.stat().st_size for path in tmp_path.rglob("*.pixels")] == [usable_bytes]
    assert "limited" in caplog.text


def test_disk_cache_full_disk_falls_back_to_decoding(mutable_dataset, tmp_path, monkeypatch, caplog):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
    assert count_decodes(mutable_dataset) == [12, 12]
    assert "cannot be written" in caplog.text
    assert [path.stat().st_size for path in tmp_path.rglob("*.pixels")] == [0]
