"""Temporary YOLO datasets of real images. They are copies, because Ultralytics writes into a dataset's directory."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import yaml

_FLIP_INDEX = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


def prepare_dataset(dataset_type: str, image_count: int, shared_directory: Path, work_directory: Path) -> Path:
    """`dataset_type` is a task, or "drone" for 12-megapixel images. Return the path of data.yaml."""
    root = work_directory / f"{dataset_type}-{image_count}"
    if not (root / "data.yaml").exists():
        samples = {"detect": _list_coco128_samples, "drone": _list_drone_samples}.get(
            dataset_type, _list_tiny_coco_samples
        )(shared_directory, dataset_type)
        for directory in ("images", "labels"):
            (root / directory).mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            image_path, text = samples[index % len(samples)]
            if index < len(samples):
                shutil.copyfile(image_path, root / f"images/{index:06}.jpg")
            else:
                (root / f"images/{index:06}.jpg").hardlink_to(root / f"images/{index % len(samples):06}.jpg")
            (root / f"labels/{index:06}.txt").write_text(text)
        config = {"path": str(root), "train": "images", "val": "images", "names": [f"c{i}" for i in range(91)]}
        if dataset_type == "pose":
            config |= {"kpt_shape": [17, 3], "flip_idx": _FLIP_INDEX}
        (root / "data.yaml").write_text(yaml.safe_dump(config))
    return root / "data.yaml"


def _list_coco128_samples(shared_directory, _):
    image_paths = sorted((shared_directory / "coco128/images/train2017").iterdir())
    files = [shared_directory / f"coco128/labels/train2017/{image_path.stem}.txt" for image_path in image_paths]
    return [
        (image_path, file.read_text() if file.exists() else "")
        for image_path, file in zip(image_paths, files, strict=True)
    ]


def _list_drone_samples(shared_directory, dataset_type):
    """These images have no labels, so they get COCO's."""
    image_paths = sorted((shared_directory / "drone").iterdir())
    return [
        (image_path, text)
        for image_path, (_, text) in zip(
            image_paths, _list_coco128_samples(shared_directory, dataset_type), strict=False
        )
    ]


def _list_tiny_coco_samples(shared_directory, task):
    name = "person_keypoints" if task == "pose" else "instances"
    document = json.loads((shared_directory / f"tiny_coco/annotations/{name}_val2017.json").read_text())
    images, rows = {image["id"]: image for image in document["images"]}, defaultdict(str)
    for entry in document["annotations"]:
        if entry["iscrowd"]:
            continue
        size = np.array([images[entry["image_id"]][side] for side in ("width", "height")])
        polygon = np.float32(max(entry["segmentation"], key=len)).reshape(-1, 2)
        values = ((cv2.boxPoints(cv2.minAreaRect(polygon)) if task == "obb" else polygon) / size).clip(0, 1).ravel()
        if task == "pose":
            corner, sides = np.reshape(entry["bbox"], (2, 2)) / size
            values = [*(corner + sides / 2), *sides, *(np.reshape(entry["keypoints"], (-1, 3)) / [*size, 1]).ravel()]
        rows[entry["image_id"]] += f"{entry['category_id']} {' '.join(f'{value:.6f}' for value in values)}\n"
    return [(shared_directory / "tiny_coco/val2017" / images[key]["file_name"], text) for key, text in rows.items()]
