import os
import signal
import subprocess
import sys
import threading

import cv2
import pytest

from oblong import DatasetError, open_dataset
from tests.loading.loaders import create_mosaic_loader
from tests.processes import run_python
from tests.synthetic_datasets import write_dataset


def list_loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("oblong")]


@pytest.mark.parametrize("is_empty", [True, False], ids=["empty_file", "other_size"])
def test_worker_error_names_the_file_and_stops_threads(tmp_path, is_empty):
    dataset = open_dataset(write_dataset(tmp_path, 20))
    dataset.paths[7].write_bytes(b"" if is_empty else dataset.paths[8].read_bytes())
    with pytest.raises(DatasetError, match=r"0007\.png"):
        list(create_mosaic_loader(dataset, workers=3))
    assert not list_loader_threads()


def test_break_stops_threads_and_restores_opencv_thread_count(dataset):
    original_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    for _ in create_mosaic_loader(dataset, workers=3):
        assert list_loader_threads()
        assert cv2.getNumThreads() == 1
        break
    assert not list_loader_threads()
    assert cv2.getNumThreads() == 3
    cv2.setNumThreads(original_count)


def test_sigint_ends_the_process(dataset):
    program = f"""
import oblong, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with SIGINT ignored
loader = oblong.Loader(oblong.open_dataset({str(dataset.source)!r}), augment=oblong.Augment(), workers=2)
while True:
    for batch in loader:
        print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]


FORK_PROGRAM = """
import os, signal, sys, threading, time
import oblong
from oblong.loading.image_source import ImageSource

read_sample, user_lock = ImageSource.read_sample, threading.Lock()
is_armed, is_lock_held = threading.Event(), threading.Event()

def read_slowly(source, index):
    with user_lock:
        if is_armed.is_set():
            is_armed.clear()
            is_lock_held.set()
            time.sleep(1)
    return read_sample(source, index)

ImageSource.read_sample = read_slowly
loader = oblong.Loader(oblong.open_dataset(sys.argv[1]), 96, 2, workers=2, cache=False)
iterator = iter(loader)
next(iterator)
time.sleep(0.5)  # the prefetched batches finish
is_armed.set()
next(iterator)  # submits another batch
assert is_lock_held.wait(20)
if (child_id := os.fork()) == 0:
    signal.alarm(20)
    try:
        next(iterator)
    except oblong.OblongError as error:
        assert "forked process" in str(error)
        sys.exit(sum(map(len, loader.epoch(0))))
    sys.exit(1)
assert os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]) == 42
assert len(list(iterator)) == len(loader) - 2
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_child_forked_during_decoding_can_iterate_and_exit(dataset, tmp_path):
    run_python("-c", FORK_PROGRAM, str(dataset.source), cwd=tmp_path)
