"""The peak memory of crop training on 500 photos of 24 megapixels, with default settings.

python -m benchmarks.crop_memory PHOTO
"""

import argparse
import os
import resource
import tempfile
from pathlib import Path

import cv2
import numpy as np

import oblong
from benchmarks.offline import keep_ultralytics_offline
lazy from oblong.integrations.ultralytics import YOLO

IMAGE_COUNTS = {"train": 500, "val": 2}
OBJECT_COUNT = 4


def write_dataset(photo_path, root):
    """Write links to one upscaled photo, each with its own random boxes. Return the path of data.yaml."""
    rng = np.random.default_rng(0)
    cv2.imwrite(str(root / "photo.jpg"), cv2.resize(cv2.imread(str(photo_path)), (6000, 4000)))
    for split, count in IMAGE_COUNTS.items():
        for directory in ("images", "labels"):
            (root / directory / split).mkdir(parents=True)
        for index in range(count):
            (root / f"images/{split}/{index}.jpg").hardlink_to(root / "photo.jpg")
            rows = (f"0 {x} {y} 0.006 0.009\n" for x, y in rng.uniform(0.1, 0.9, (OBJECT_COUNT, 2)))
            (root / f"labels/{split}/{index}.txt").write_text("".join(rows))
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [object]\n")
    return root / "data.yaml"


def print_peak_memory(stage):
    print(
        f"Peak memory after {stage}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB",
        flush=True,
    )


def main(root):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--model", default="yolov8n.yaml")
    parser.add_argument("--steps", type=int, default=5, help="training steps before the validation")
    args = parser.parse_args()
    keep_ultralytics_offline(root)
    os.environ["OBLONG_CACHE_DIR"] = str(root / "cache")
    data = write_dataset(args.photo, root)
    loader = oblong.Loader(oblong.open_dataset(data), crop=640, augment=oblong.Augment(), recipe=oblong.Recipe())
    for _ in loader:
        pass
    print_peak_memory(f"one epoch of the loader ({loader.stats})")
    model, steps = YOLO(args.model), iter(range(args.steps - 1))
    model.add_callback("on_train_batch_end", lambda trainer: setattr(trainer, "stop", next(steps, None) is None))
    model.add_callback("on_train_epoch_end", lambda _: print_peak_memory(f"{args.steps} training steps"))
    model.train(data=str(data), crop=640, project=str(root), device="cpu")
    print_peak_memory("validation")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
