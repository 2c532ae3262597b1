"""Compares loaders. Each runs in its own process, which is suspended while another one is timed."""

import json
import os
import signal
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import psutil

from benchmarks.speed.data import prepare_dataset

CORE_COUNT = os.process_cpu_count()


@dataclass(frozen=True)
class Workload:
    name: str
    dataset_type: str = "detect"
    image_count: int = 1024
    size: int = 640
    training: bool = True
    cache: bool | str = False
    seconds: float = 1.5
    augment: dict = field(default_factory=dict)
    tile: bool = False

    def iter_sides(self):
        """Yield the name and the options of each loader to compare."""
        for workers in (0, CORE_COUNT):
            yield f"Ultralytics, {workers} workers", {"side": "ultralytics", "workers": workers}
        if not self.training:
            yield f"torchvision, {CORE_COUNT} workers", {"side": "torchvision", "workers": CORE_COUNT}
        # Without a cache, an epoch's first batches decode the partners of later ones, so a short epoch is timed whole.
        is_timed_whole = not (self.cache or self.tile) and self.image_count <= 1024
        oblong = {"side": "oblong", "period": self.image_count if is_timed_whole else 1}
        yield "oblong", oblong
        if self.name in ("mosaic", "mosaic, cached"):
            yield "oblong, recipe", oblong | {"recipe": True}
        if self.name == "mosaic, cached":
            yield "oblong, 1 thread", oblong | {"workers": 1}
        if not (self.cache or self.tile):
            yield "bare decoding", {"side": "decoding"}


WORKLOADS = [
    Workload("mosaic"),
    Workload("mosaic, cached", cache=True),
    Workload("validation", training=False),
    # Many more images than the 128 that each Ultralytics worker keeps, so that those do not act as a cache.
    Workload("mosaic, 12 megapixels", "drone", image_count=4096, seconds=5),
    # With `tile`, the rates count canvases.
    *(
        Workload(f"tiles, 12 megapixels, cache={cache}", "drone", image_count=48, cache=cache, seconds=3, tile=True)
        for cache in (False, "ram", "disk")
    ),
    *(Workload(f"{task}, cached", task, image_count=512, cache=True) for task in ("segment", "pose", "obb")),
    Workload("cutmix, cached", cache=True, augment={"cutmix": 0.3}),
    *(
        Workload(
            f"copy-paste {mode}, cached",
            "segment",
            image_count=512,
            cache=True,
            augment={"copy_paste": 0.3, "copy_paste_mode": mode},
        )
        for mode in ("flip", "mixup")
    ),
    Workload("mosaic, 128 images", image_count=128),
    Workload("mosaic, 128 images, cached", image_count=128, cache=True),
    Workload("mosaic, 8192 images", image_count=8192),
    Workload("mosaic at 320", size=320),
    Workload("mosaic at 320, cached", size=320, cache=True),
    Workload("mosaic at 1280", image_count=512, size=1280, seconds=3),
    Workload("mosaic at 1280, cached", image_count=512, size=1280, cache=True, seconds=3),
]


class Side:
    """The process of one loader, with its measured images per second and its peak memory."""

    def __init__(self, process):
        self.process, self.rates, self.peak_bytes = process, [], 0

    def read_rate(self):
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"A loader process failed; see log.txt in the --work directory: {self.process.args[-1]}")
        os.killpg(self.process.pid, signal.SIGSTOP)
        # Proportional set sizes, so that shared memory counts once.
        parent = psutil.Process(self.process.pid)
        total_bytes = sum(process.memory_full_info().pss for process in [parent, *parent.children(recursive=True)])
        self.peak_bytes = max(self.peak_bytes, total_bytes)
        return float(line)

    def measure_rate(self, seconds):
        os.killpg(self.process.pid, signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        self.rates.append(self.read_rate())


@contextmanager
def start_side(options, log):
    command = [sys.executable, "-m", "benchmarks.speed.sides", json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield Side(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def compare_loaders(workload, shared_directory, work_directory, round_count):
    max_warmup_count = 512 if workload.seconds < 5 else 208
    options = {
        "data": str(prepare_dataset(workload.dataset_type, workload.image_count, shared_directory, work_directory)),
        "task": "detect" if workload.dataset_type == "drone" else workload.dataset_type,
        "size": workload.size,
        "cache": workload.cache,
        "training": workload.training,
        "augment": workload.augment,
        "warmup_count": workload.image_count if workload.cache else min(workload.image_count, max_warmup_count),
    }
    if workload.tile:  # more than an epoch of oblong, which fills its cache
        options |= {"tile": True, "warmup_count": 20 * workload.image_count if workload.cache else 64}
    with ExitStack() as stack, (work_directory / "log.txt").open("w") as log:
        sides = {name: stack.enter_context(start_side(options | extra, log)) for name, extra in workload.iter_sides()}
        with ThreadPoolExecutor() as pool:
            list(pool.map(Side.read_rate, sides.values()))
        for _ in range(round_count):
            for side in sides.values():
                side.measure_rate(workload.seconds)
    rates = {name: statistics.median(side.rates) for name, side in sides.items()}
    peer = max((name for name in rates if name.startswith(("Ultralytics", "torchvision"))), key=rates.get)
    print(f"{workload.name}: {rates['oblong'] / rates[peer]:.2f}x the speed of {peer}", end="")
    print(f" in {sides['oblong'].peak_bytes / sides[peer].peak_bytes:.0%} of the memory", end="")
    print("" if "bare decoding" not in rates else f", {rates['oblong'] / rates['bare decoding']:.0%} of bare decoding")
    for name, side in sides.items():
        rate_range = f"{min(side.rates):.0f} to {max(side.rates):.0f}"
        print(
            f"    {name:<24} {rates[name]:>7.0f} images/s ({rate_range}) {side.peak_bytes / 1e6:>6.0f} MB", flush=True
        )
