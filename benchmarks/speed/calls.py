"""Benchmarks within one process: single calls, plans, start-up, GIL time, first-batch latency and memory."""

import pkgutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from unittest import mock

import cv2
import numpy as np
import psutil
lazy import torch
lazy from torchvision.transforms.v2 import functional
lazy from ultralytics.data.augment import LetterBox

import oblong
from benchmarks.speed.data import prepare_dataset
from benchmarks.speed.tables import time_table

KERNELS = (
    "augmentation.canvas_labels.select_instances",
    "augmentation.homography.build_homographies",
    "augmentation.mosaic.arrange_quadrants",
    "augmentation.mosaic.place_cells",
    "augmentation.object_mosaic.pack_tiles",
    "geometry.placement_table.transform_objects",
    "loading.kernels.render_axis_aligned",
    "loading.renderer.locate_placements",
)


def measure_medians(round_count, pause_seconds=0, **sides):
    """Return the median seconds of each of `sides`, which alternate after one warm-up round."""
    times = {name: [] for name in sides}
    for _ in range(round_count + 1):
        for name, side in sides.items():
            if pause_seconds:  # torch's threads spin for a while after a call, and would slow the next side
                time.sleep(pause_seconds)
            start_time = time.perf_counter()
            side()
            times[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(timings[1:]) for name, timings in times.items()}


def _load_image(shared_directory, height, width):
    return cv2.resize(
        cv2.imread(str(min((shared_directory / "drone").iterdir()))), (width, height), interpolation=cv2.INTER_AREA
    )


def time_letterbox(shared_directory, _):
    peers = {size: LetterBox(size, auto=True) for size in (32, 640)}
    for height, width, size in ((24, 32, 32), (24, 32, 640), (480, 640, 640), (1080, 1920, 640), (3000, 4000, 640)):
        image = _load_image(shared_directory, height, width)
        timings = measure_medians(
            300, oblong=lambda p=image, s=size: oblong.letterbox(p, s), peer=lambda p=image, s=size: peers[s](image=p)
        )
        ratio, duration = timings["peer"] / timings["oblong"], timings["oblong"] * 1e6
        print(f"letterbox, {width}x{height} to {size}: {ratio:.2f}x ({duration:.0f} us)")


def time_frames(shared_directory, _):
    peer = LetterBox(640, auto=True)
    torch.set_num_threads(psutil.cpu_count())
    for height, width, count in ((1080, 1920, 16), (720, 1280, 16), (1080, 1920, 1)):
        video = [_load_image(shared_directory, height, width)] * count
        video = [frame.copy() for frame in video]

        def run_ultralytics(video=video):
            stacked = np.stack([peer(image=frame) for frame in video])[..., ::-1].transpose(0, 3, 1, 2)
            return torch.from_numpy(np.ascontiguousarray(stacked)).float().div_(255)

        def run_torchvision(video=video):
            resized = [
                functional.resize(torch.from_numpy(f).permute(2, 0, 1), [360, 640], antialias=False) for f in video
            ]
            return functional.to_dtype(functional.pad(torch.stack(resized), [0, 12], 114).flip(1), scale=True)

        def run_oblong(video=video):
            return oblong.letterbox_batch(video, 640, dtype=np.float32, swap_channels=True)

        timings = measure_medians(30, 0.03, oblong=run_oblong, Ultralytics=run_ultralytics, torchvision=run_torchvision)
        fastest = min(("Ultralytics", "torchvision"), key=timings.get)
        ratio, duration = timings[fastest] / timings["oblong"], timings["oblong"] / count * 1e3
        print(f"{count} frames of {width}x{height} to floats: {ratio:.2f}x {fastest} ({duration:.2f} ms a frame)")


def time_plan(*_):
    rng = np.random.default_rng(0)
    sizes = rng.integers(100, 4000, (10_000_000, 2))
    plan = oblong.Plan(sizes)
    timings = measure_medians(
        3,
        permutation=lambda: rng.permutation(len(sizes)),
        epoch=lambda: sum(1 for _ in plan.epoch(1)),
        construction=lambda: oblong.Plan(sizes),
    )
    epoch, construction = (timings[name] / timings["permutation"] for name in ("epoch", "construction"))
    print(f"plan for 10 million images, in permutations: {epoch:.1f} per epoch, {construction:.1f} to create it")


def time_startup(shared_directory, _):
    def make_python_call(*args):
        return lambda: subprocess.run([sys.executable, *args], check=True, stdout=subprocess.DEVNULL)

    commands = {"import oblong": make_python_call("-c", "import oblong")}
    commands["import and letterbox"] = make_python_call(
        "-c", "import oblong, numpy; oblong.letterbox(numpy.ones((9, 9)))"
    )
    commands["oblong plan, COCO sizes"] = make_python_call(
        "-m", "oblong", "plan", shared_directory / "sizes/coco2014_trainvalno5k.csv"
    )
    for name, seconds in measure_medians(5, **commands).items():
        print(f"{name}: {seconds:.2f} s, Python's start included")


def measure_gil_time(shared_directory, work_directory):
    """Measure the time of a cached epoch outside the kernels, which release the GIL."""
    data, kernel_seconds = oblong.open_dataset(prepare_dataset("detect", 1024, shared_directory, work_directory)), []

    def wrap_kernel(kernel):
        def call(*arguments):
            start_time = time.perf_counter()
            result = kernel(*arguments)
            kernel_seconds.append(time.perf_counter() - start_time)
            return result

        return call

    def time_epoch(loader):
        kernel_seconds.clear()
        start_time = time.perf_counter()
        sum(1 for _ in loader)
        return time.perf_counter() - start_time - sum(kernel_seconds)

    with ExitStack() as patches:
        for name in (f"oblong.{kernel}" for kernel in KERNELS):
            patches.enter_context(mock.patch(name, wrap_kernel(pkgutil.resolve_name(name))))
        for recipe in (None, oblong.Recipe()):
            loader = oblong.Loader(data, augment=oblong.Augment(), recipe=recipe, workers=0)
            duration = statistics.median(time_epoch(loader) for _ in range(8)) / len(data)
            print(f"under the GIL, cached{', recipe' * bool(recipe)}: {duration * 1e6:.0f} us an image")


def measure_memory(shared_directory, work_directory):
    data = oblong.open_dataset(prepare_dataset("detect", 1024, shared_directory, work_directory))
    loader, process = oblong.Loader(data, augment=oblong.Augment(), cache=False), psutil.Process()
    peaks = [max(process.memory_info().rss for _ in loader) / 1e6 for _ in range(20)]
    print(f"peak memory without a cache: {max(peaks[:3]):.0f} MB in epochs 1 to 3, {max(peaks[-3:]):.0f} in 18 to 20")


def time_first_batch(shared_directory, work_directory):
    dataset = oblong.open_dataset(prepare_dataset("detect", 1024, shared_directory, work_directory))
    loader, latencies = oblong.Loader(dataset, augment=oblong.Augment(), recipe=oblong.Recipe()), []
    list(map(len, loader))
    for epoch in range(1, 20):
        start_time = time.perf_counter()
        with closing(loader.epoch(epoch)) as batches:
            next(batches)
            latencies.append(time.perf_counter() - start_time)
    print(f"first batch of a cached epoch, {loader.workers} threads: {statistics.median(latencies) * 1e3:.1f} ms")


CALLS = {
    "memory": measure_memory,
    "gil": measure_gil_time,
    "first batch": time_first_batch,
    "table": time_table,
    "start": time_startup,
    "plan": time_plan,
    "letterbox": time_letterbox,
    "frames": time_frames,
}
