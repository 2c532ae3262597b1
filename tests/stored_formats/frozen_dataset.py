"""The dataset behind the stored files. Never change its output: their fingerprints cover its names and labels."""

import numpy as np
import yaml
from PIL import Image

SIZES = ((90, 160), (160, 90), (120, 160), (128, 128), (48, 64), (150, 250))
IMAGE_COUNT = 18


def write_frozen_dataset(root, task="detect"):
    """Write a YOLO dataset with 0 to 4 overlapping objects per image, and return its data.yaml. Uses no RNG."""
    for directory in ("images/train", "labels/train"):
        (root / directory).mkdir(parents=True)
    for index in range(IMAGE_COUNT):
        height, width = SIZES[index % len(SIZES)]
        y, x, channel = np.ogrid[:height, :width, :3]
        image = ((x * (channel + 1) + y * (3 - channel) + index * 13) % 128).astype(np.uint8)
        rows = []
        for instance in range((index + 1) % 5):
            class_id = (index + instance) % 3
            # In 64ths of the image, which are exact in binary and in the label file.
            left, top = 4 + (index * 5 + instance * 11) % 28, 4 + (index * 7 + instance * 9) % 28
            right, bottom = left + 14 + instance * 4, top + 26 - instance * 3
            image[top * height // 64 : bottom * height // 64, left * width // 64 : right * width // 64, class_id] = 255
            values = _get_row_values(task, left, top, right, bottom)
            rows.append(" ".join(map(str, [class_id, *values])) + "\n")
        Image.fromarray(image).save(root / f"images/train/{index:02}.png")
        (root / f"labels/train/{index:02}.txt").write_text("".join(rows))
    config = {"train": "images/train", "val": "images/train", "names": ["red", "green", "blue"]}
    if task == "pose":
        config |= {"kpt_shape": [4, 3], "flip_idx": [1, 0, 3, 2]}
    (root / "data.yaml").write_text(yaml.safe_dump(config))
    return root / "data.yaml"


def _get_row_values(task, left, top, right, bottom):
    left, top, right, bottom = left / 64, top / 64, right / 64, bottom / 64
    center_x, center_y = (left + right) / 2, (top + bottom) / 2
    box = [center_x, center_y, right - left, bottom - top]
    return {
        "detect": box,
        "segment": [left, top, center_x, center_y, right, top, right, bottom, left, bottom],
        "pose": [*box, left, top, 2, right, top, 2, right, bottom, 1, left, bottom, 2],
        "obb": [center_x, top, right, center_y, center_x, bottom, left, center_y],
    }[task]
