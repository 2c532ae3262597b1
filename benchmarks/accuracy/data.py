"""The benchmark's datasets, written as YOLO directories that both sides train on.

Each has three splits: `train`, `selection` (a fifth of the source's training images, which is the runs' validation
set and selects the defaults) and `test` (the source's validation images, for the published table).
"""

import json
import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import yaml

from benchmarks.accuracy.pasted_objects import generate_sparse_dataset


def prepare_dataset(name: str, shared_directory: Path, work_directory: Path) -> Path:
    """Write the dataset unless it exists, and return its data.yaml."""
    root = work_directory / "data" / name
    if not (root / "data.yaml").exists():
        shutil.rmtree(root, ignore_errors=True)
        config, train, test = SOURCES[name](shared_directory)
        selected = set(np.random.default_rng(0).permutation(len(train))[: len(train) // 5].tolist())
        write_split(root / "train", [sample for index, sample in enumerate(train) if index not in selected])
        write_split(root / "selection", [sample for index, sample in enumerate(train) if index in selected])
        write_split(root / "test", test)
        (root / "data.yaml").write_text(yaml.safe_dump(config | {"train": "train/images", "val": "selection/images"}))
    return root / "data.yaml"


def write_split(directory, samples):
    """A sample is a JPEG's bytes and the rows of its YOLO label file."""
    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    for index, (jpeg, rows) in enumerate(samples):
        (directory / f"images/{index:05}.jpg").write_bytes(jpeg)
        lines = (" ".join(f"{value:.6g}" for value in row) + "\n" for row in rows)
        (directory / f"labels/{index:05}.txt").write_text("".join(lines))


def read_label_rows(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [[float(value) for value in line.split()] for line in lines if line.strip()]


def read_image_size(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE).shape


def read_yolo_dataset(name, shared_directory, convert_row=None, splits=("images/train", "images/val"), train_step=1):
    """`convert_row(row, size)` changes the label type, and `train_step` keeps every n-th training image."""

    def read_sample(path):
        jpeg, label_path = path.read_bytes(), root / str(path.relative_to(root)).replace("images", "labels", 1)
        rows = read_label_rows(label_path.with_suffix(".txt"))
        return jpeg, [convert_row(row, read_image_size(jpeg)) for row in rows] if convert_row else rows

    root = shared_directory / name
    train, test = (sorted((root / split).iterdir()) for split in splits)
    config = yaml.safe_load((root / "data.yaml").read_text())
    return config, list(map(read_sample, train[::train_step])), list(map(read_sample, test))


def convert_polygon_to_box(row, _size):
    points = np.reshape(row[1:], (-1, 2))
    return [row[0], *(points.min(0) + points.max(0)) / 2, *np.ptp(points, 0)]


def convert_polygon_to_oriented_box(row, size):
    corners = cv2.boxPoints(cv2.minAreaRect((np.reshape(row[1:], (-1, 2)) * size[::-1]).astype(np.float32)))
    return [row[0], *(corners / size[::-1]).clip(0, 1).ravel()]


def read_facemask(shared_directory):
    root = shared_directory / "facemask"
    documents = [json.loads((root / f"annotations/custom_{split}.json").read_text()) for split in ("train", "val")]
    used_ids = {annotation["category_id"] for annotation in documents[0]["annotations"]}
    names = {category["id"]: category["name"] for category in documents[0]["categories"] if category["id"] in used_ids}
    splits = []
    for document, directory in zip(documents, ("train2017", "val2017"), strict=True):
        samples = {
            image["id"]: ((root / directory / image["file_name"]).read_bytes(), []) for image in document["images"]
        }
        for annotation in document["annotations"]:
            (jpeg, rows), (x, y, width, height) = samples[annotation["image_id"]], annotation["bbox"]
            box = np.array([x + width / 2, y + height / 2, width, height]) / np.tile(read_image_size(jpeg)[::-1], 2)
            rows.append([list(names).index(annotation["category_id"]), *box])
        splits.append(list(samples.values()))
    return {"names": list(names.values())}, *splits


SOURCES = {
    "vhr10": partial(read_yolo_dataset, "vhr10", convert_row=convert_polygon_to_box),
    "aquarium": partial(read_yolo_dataset, "aquarium", splits=("train/images", "valid/images")),
    "facemask": read_facemask,
    "visdrone": partial(read_yolo_dataset, "visdrone"),
    "vhr10-segment": partial(read_yolo_dataset, "vhr10"),
    "vhr10-obb": partial(read_yolo_dataset, "vhr10", convert_row=convert_polygon_to_oriented_box),
    "coco256-pose": partial(read_yolo_dataset, "coco256-pose"),
    "coco256": partial(read_yolo_dataset, "coco256"),
    "visdrone-tiles": partial(read_yolo_dataset, "visdrone", train_step=2),
    "sparse-tiles": lambda shared_directory: generate_sparse_dataset(
        shared_directory, *read_yolo_dataset("vhr10", shared_directory)
    ),
}
