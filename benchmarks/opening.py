"""How long a dataset takes to open, against Ultralytics' scan and pycocotools.

    python -m benchmarks.opening --images 100000

Generates a dataset with COCO's proportions (7.3 objects an image, 24 vertices a polygon, 1% run-length crowds) as YOLO
boxes and as a COCO JSON. Each run is a fresh process, the tools alternate, and ratios are of medians. Importing a tool
is not timed, but whatever oblong imports only once it is called is. "First" means with no saved index or label cache;
the files are in the system's cache for every tool. For a COCO file oblong also reads each image's header, which
pycocotools does not.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CLASS_COUNT = 80
SIZES = [(480, 640), (427, 640), (640, 480), (375, 500), (640, 427), (612, 612)]
COMPARISONS = [
    ("YOLO, first", "ultralytics-first", "oblong-yolo-first"),
    ("YOLO, second", "ultralytics-second", "oblong-yolo-second"),
    ("COCO, first", "pycocotools", "oblong-coco-first"),
    ("COCO, second", "pycocotools", "oblong-coco-second"),
]


def write_dataset(root, count, with_coco):
    import cv2

    rng = np.random.default_rng(0)
    # Neither tool reads pixels, so constant images cost the same as photos and need little disk space.
    jpeg_files = [cv2.imencode(".jpg", np.full((*size, 3), 128, np.uint8))[1].tobytes() for size in SIZES]
    for directory in "images/train", "labels/train", "annotations":
        (root / directory).mkdir(parents=True, exist_ok=True)
    images, annotation_id = [], 0
    with (root / "annotations/instances_train.json").open("w") as coco:
        coco.write('{"annotations": [')
        for image in range(count):
            height, width = SIZES[image % len(SIZES)]
            (root / f"images/train/{image:012}.jpg").write_bytes(jpeg_files[image % len(SIZES)])
            images.append(
                {"license": 1, "file_name": f"{image:012}.jpg", "height": height, "width": width, "id": image}
            )
            rows = []
            for _ in range(rng.poisson(7.3)):
                center, sides, category = (
                    rng.uniform(0.25, 0.75, 2),
                    rng.uniform(0.02, 0.5, 2),
                    int(rng.integers(CLASS_COUNT)),
                )
                rows.append("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(category, *center, *sides))
                if with_coco:
                    entry = sample_annotation(
                        rng, (center - sides / 2) * (width, height), sides * (width, height), height, width
                    )
                    entry |= {"image_id": image, "category_id": category + 1, "id": annotation_id}
                    coco.write("," * bool(annotation_id) + json.dumps(entry, separators=(",", ": ")))
                    annotation_id += 1
            (root / f"labels/train/{image:012}.txt").write_text("".join(rows))
        categories = [{"id": category + 1, "name": f"class {category}"} for category in range(CLASS_COUNT)]
        coco.write(f'], "images": {json.dumps(images)}, "categories": {json.dumps(categories)}}}')
    (root / "data.yaml").write_text(f"train: images/train\nval: images/train\nnc: {CLASS_COUNT}\n")


def sample_annotation(rng, corner, sides, height, width):
    if crowd := int(rng.random() < 0.01):
        ends = np.sort(rng.choice(height * width, 800, replace=False))
        segmentation = {"counts": np.diff(ends, prepend=0, append=height * width).tolist(), "size": [height, width]}
    else:
        segmentation = [(corner + sides * rng.random((3 + rng.poisson(21), 2))).round(2).ravel().tolist()]
    box = np.append(corner, sides).round(2).tolist()
    return {"segmentation": segmentation, "area": float(sides.prod()), "iscrowd": crowd, "bbox": box}


def create_opener(job, root):
    """Return a function that opens the dataset, and one that counts the objects in the result."""
    if job.startswith("ultralytics"):
        from benchmarks.offline import keep_ultralytics_offline

        keep_ultralytics_offline(root / "settings")
        from ultralytics.data.dataset import YOLODataset

        if job.endswith("first"):
            (root / "labels/train.cache").unlink(missing_ok=True)
        data = {"names": dict(enumerate(map(str, range(CLASS_COUNT)))), "channels": 3}
        return (
            lambda: YOLODataset(str(root / "images/train"), data=data, augment=False),
            lambda dataset: sum(len(label["cls"]) for label in dataset.labels),
        )
    if job == "pycocotools":
        from pycocotools.coco import COCO

        return lambda: COCO(root / "annotations/instances_train.json"), lambda coco: len(coco.anns)
    os.environ["OBLONG_CACHE_DIR"] = str(root / "cache")
    if job.endswith("first"):
        shutil.rmtree(root / "cache", ignore_errors=True)
    from oblong.datasets import open_dataset

    source = root / ("data.yaml" if "yolo" in job else "annotations/instances_train.json")
    return lambda: open_dataset(source), lambda dataset: len(dataset.labels.values)


def run_job(job, root):
    import resource

    open_source, count = create_opener(job, root)
    with contextlib.redirect_stdout(io.StringIO()):
        wall, cpu = time.perf_counter(), time.process_time()
        dataset = open_source()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps({"wall": wall, "cpu": cpu, "peak": peak, "objects": count(dataset)}))


def measure_job(job, root):
    command = [sys.executable, "-m", "benchmarks.opening", "--job", job, "--directory", str(root)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if process.returncode:
        sys.exit(f"{job} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def compare_tools(root, options):
    comparisons = [row for row in COMPARISONS if options.format in (None, row[0][:4].lower())]
    jobs = list(dict.fromkeys(job for row in comparisons for job in row[2 if options.oblong_only else 1 :]))
    for job in jobs:  # Fills the system's file cache, and Numba's.
        if job.endswith("first") and job.startswith("oblong"):
            measure_job(job, root)
    runs = {job: [] for job in jobs}
    for _ in range(options.rounds):
        for job in jobs:
            runs[job].append(measure_job(job, root))
    if len(counts := {run["objects"] for job in jobs for run in runs[job]}) > 1:
        sys.exit(f"The tools found different numbers of objects: {counts}")

    def get_median(job, field):
        return statistics.median(run[field] for run in runs[job])

    size = (root / "annotations/instances_train.json").stat().st_size / 1e6
    print(f"{options.images:,} images, {counts.pop():,} objects, {size:.0f} MB of JSON; {options.clock} time")
    print(
        f"{'':14}{'oblong s':>10}{'peak MiB':>10}"
        + ("" if options.oblong_only else f"{'other s':>10}{'peak MiB':>10}{'ratio':>8}")
    )
    for name, peer_job, oblong_job in comparisons:
        line = f"{name:14}{get_median(oblong_job, options.clock):10.2f}{get_median(oblong_job, 'peak'):10.0f}"
        if not options.oblong_only:
            peer_seconds = get_median(peer_job, options.clock)
            ratio = peer_seconds / get_median(oblong_job, options.clock)
            line += f"{peer_seconds:10.2f}{get_median(peer_job, 'peak'):10.0f}{ratio:7.1f}x"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=100_000, help="COCO's training set has 118,287")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--format", choices=["yolo", "coco"], help="time only this format")
    parser.add_argument(
        "--oblong-only", action="store_true", help="skip the peers, to see how the time scales with --images"
    )
    parser.add_argument("--directory", type=Path, help="keep the generated dataset in this directory, and reuse it")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return run_job(options.job, options.directory)
    with tempfile.TemporaryDirectory() as scratch:
        with_coco = options.format != "yolo"
        root = Path(options.directory or scratch, f"{options.images}-{'both' if with_coco else 'yolo'}").absolute()
        if not (root / "data.yaml").exists():
            write_dataset(root, options.images, with_coco)
        return compare_tools(root, options)


if __name__ == "__main__":
    main()
