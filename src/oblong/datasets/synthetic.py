"""A small synthetic dataset of shapes, for trying oblong without real data."""

from pathlib import Path

import cv2
import numpy as np
import yaml

NAMES = ("disc", "square", "triangle")
_SIZES = ((180, 320), (320, 180), (240, 320), (160, 320))
_VERTEX_COUNTS = (32, 4, 3)
_COLORS = ((230, 70, 60), (70, 200, 90), (70, 120, 240))


def write_demo_dataset(directory: Path, train: int = 192, val: int = 48, seed: int = 0) -> Path:
    """Write a YOLO dataset of `train` and `val` wide and tall images to `directory`, and return its data.yaml."""
    rng = np.random.default_rng(seed)
    for split, image_count in (("train", train), ("val", val)):
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for index in range(image_count):
            image, rows = _draw_image(rng, *_SIZES[index % len(_SIZES)])
            cv2.imencode(".jpg", image[..., ::-1])[1].tofile(directory / f"images/{split}/{index:04}.jpg")
            (directory / f"labels/{split}/{index:04}.txt").write_text("".join(rows))
    config_path = directory / "data.yaml"
    config_path.write_text(yaml.safe_dump({"train": "images/train", "val": "images/val", "names": list(NAMES)}))
    return config_path


def _draw_image(rng: np.random.Generator, height: int, width: int) -> tuple[np.ndarray, list[str]]:
    image = cv2.resize(rng.integers(150, 230, (3, 4, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    rows, circles = [], np.zeros((0, 3))
    for _ in range(6):
        class_id, radius = int(rng.integers(len(NAMES))), rng.uniform(28, 56)
        center = rng.uniform(radius, (width - radius, height - radius))
        if (np.hypot(*(circles[:, :2] - center).T) < circles[:, 2] + radius).any():
            continue
        circles = np.vstack([circles, [*center, radius]])
        angles = 2 * np.pi * (np.arange(_VERTEX_COUNTS[class_id]) + 0.5) / _VERTEX_COUNTS[class_id]
        points = center + radius * np.column_stack([np.sin(angles), np.cos(angles)])
        color = (_COLORS[class_id] + rng.integers(-40, 15, 3)).tolist()
        cv2.fillPoly(image, [np.rint((points - 0.5) * 16).astype(np.int32)], color, cv2.LINE_AA, shift=4)
        min_corner, max_corner = points.min(0) / (width, height), points.max(0) / (width, height)
        xywh = *(min_corner + max_corner) / 2, *max_corner - min_corner
        rows.append(f"{class_id} {' '.join(f'{value:.6f}' for value in xywh)}\n")
    return image, rows
