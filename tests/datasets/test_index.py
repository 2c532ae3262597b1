import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from oblong import open_dataset
from tests.datasets import samples
from tests.datasets.samples import OBJECTS, get_objects, write_file


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("OBLONG_CACHE_DIR", str(directory))
    return directory


def open_and_detect_scan(source):
    """Return the objects, and whether the files were scanned."""
    time.sleep(0.05)  # No index is saved within the timestamp resolution of a change.
    calls = []
    return get_objects(open_dataset(source, progress=lambda *counts: calls.append(counts))), bool(calls)


@pytest.mark.parametrize("write", [samples.write_yolo, samples.write_coco_with_shapes, samples.write_voc])
def test_index_unchanged_dataset_is_not_scanned_again(tmp_path, write):
    source = write(tmp_path)
    assert [open_and_detect_scan(source), open_and_detect_scan(source)] == [(OBJECTS, True), (OBJECTS, False)]


def test_index_changed_file_causes_rescan(tmp_path):
    source, label = samples.write_yolo(tmp_path), tmp_path / "labels/train/tall.txt"
    open_and_detect_scan(source)
    stat_before = label.stat()
    write_file(label, "0" + label.read_text()[1:])
    os.utime(label, ns=(stat_before.st_atime_ns, stat_before.st_mtime_ns))
    assert open_and_detect_scan(source)[0]["tall"][0][0] == "cat"
    shutil.copy(tmp_path / "images/train/wide.jpg", tmp_path / "images/train/new.jpg")
    assert open_and_detect_scan(source)[0]["new"] == []
    shutil.copy(label, label.with_stem("new"))
    assert len(open_and_detect_scan(source)[0]["new"]) == 1
    (tmp_path / "images/train/tall.jpg").unlink()
    assert open_and_detect_scan(source)[0].keys() == {"new", "wide"}
    write_file(source, source.read_text().replace("cat", "cow"))
    assert open_and_detect_scan(source)[0]["wide"][0][0] == "cow"


@pytest.mark.parametrize(
    "corrupt", [lambda old: b"", lambda old: old[: len(old) // 2], lambda old: old.replace(b"cat", b"cow")]
)
def test_index_corrupt_file_is_rebuilt(tmp_path, cache_directory, corrupt):
    source = samples.write_yolo(tmp_path)
    open_and_detect_scan(source)
    [index] = cache_directory.rglob("*.npz")
    write_file(index, corrupt(index.read_bytes()))
    assert [open_and_detect_scan(source), open_and_detect_scan(source)] == [(OBJECTS, True), (OBJECTS, False)]


def test_index_unwritable_cache_directory_falls_back_to_scanning(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setenv("OBLONG_CACHE_DIR", str(write_file(cache_directory / "a file", "")))
    assert open_and_detect_scan(samples.write_yolo(tmp_path)) == (OBJECTS, True)


def test_index_concurrent_processes_scan_once(tmp_path):
    source = samples.write_yolo(tmp_path)
    code = f"import oblong; print(len(oblong.open_dataset({str(source)!r}, progress=lambda *_: print('scan'))))"
    ranks = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(rank.communicate()[0] for rank in ranks) == ["2\n", "2\n", "scan\n2\n"]


def test_index_is_reused_where_stat_and_fstat_differ_as_on_windows(tmp_path, monkeypatch):
    posix_stat = os.stat

    def get_windows_stat(*args, **kwargs):
        result = posix_stat(*args, **kwargs)
        return SimpleNamespace(
            **{name: getattr(result, name) for name in dir(result) if name.startswith("st_")} | {"st_ctime_ns": 1}
        )

    source = samples.write_yolo(tmp_path)
    monkeypatch.setattr(os, "stat", get_windows_stat)
    assert [open_and_detect_scan(source), open_and_detect_scan(source)] == [(OBJECTS, True), (OBJECTS, False)]
    write_file(tmp_path / "labels/train/tall.txt", "")
    assert open_and_detect_scan(source) == (OBJECTS | {"tall": []}, True)
