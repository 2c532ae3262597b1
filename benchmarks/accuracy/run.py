"""One training run, timed and scored. It runs in a process of its own, so that no run warms up the next."""

import json
import sys
import time
from pathlib import Path

import ultralytics
from safetensors.torch import load_file
from ultralytics.utils.torch_utils import get_cpu_info

from benchmarks.accuracy.scoring import score_weights
lazy from oblong.integrations import ultralytics as oblong_ultralytics


def write_checkpoint(state_path, checkpoint_path):
    model = ultralytics.YOLO("yolov8n.yaml")
    model.model.load_state_dict(load_file(state_path))
    model.save(checkpoint_path)
    return str(checkpoint_path)


def run_training(job):
    """Return the times of the whole training call, and the path of its best weights."""
    directory, settings = Path(job["directory"]), job["settings"]
    pretrained = job["weights"] and write_checkpoint(job["weights"], directory / "pretrained.pt")
    model = (oblong_ultralytics if job["is_oblong"] else ultralytics).YOLO(job["model"])
    if pretrained:
        model.load(pretrained)
    start, cpu_start = time.perf_counter(), time.process_time()
    model.train(data=job["data"], project=str(directory), name="run", exist_ok=True, **settings)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    return {name: round(value, 1) for name, value in times.items()}, model.trainer.best


def main(job):
    times, weights = run_training(job)
    settings, root = job["settings"], Path(job["data"]).parent
    size = None if settings.get("tile") else settings["imgsz"]
    scores = {split: score_weights(weights, root / split, size, settings["device"]) for split in ("selection", "test")}
    machine = {"processor": get_cpu_info(), "ultralytics": ultralytics.__version__}
    Path(job["directory"], "result.json").write_text(json.dumps(machine | times | scores))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
