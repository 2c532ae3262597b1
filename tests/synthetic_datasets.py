"""Synthetic YOLO datasets whose labels can be checked against their pixels.

An object of class `c` is drawn in channel `c` of a black image, so overlapping objects do not occlude each other.
"""

import cv2
import numpy as np
import yaml

from oblong.geometry.boxes import compute_oriented_corners

SIZES = ((90, 160), (160, 90), (120, 160), (200, 200), (48, 64), (300, 500))
COLORS = ((255, 0, 0), (0, 255, 0), (0, 0, 255))
OBJECT_COUNTS = (2, 3, 1, 4, 2, 3, 0)  # cycles over the images of a split; 0 is a background image


def write_dataset(
    root,
    count=24,
    *,
    task="detect",
    sizes=SIZES,
    suffix=".png",
    val=0,
    seed=0,
    sides=(0.2, 0.45),
    object_counts=OBJECT_COUNTS,
):
    """Write `count` training and `val` validation images, and return the path of data.yaml.

    `sizes` and `object_counts` cycle over the images; `object_counts=[1]` gives exactly one object an image. The second
    object of an image overlaps the first, and the first three have different classes. `sides` is the range of an
    object's sides, as a fraction of the image's short side.
    """
    rng = np.random.default_rng(seed)
    for split, image_count in (("train", count), ("val", val)):
        for index in range(image_count):
            object_count = object_counts[index % len(object_counts)]
            image, label_text = _draw_image(rng, sizes[index % len(sizes)], object_count, task, sides)
            for directory in ("images", "labels"):
                (root / directory / split).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(root / f"images/{split}/{index:04}{suffix}"), image[..., ::-1])
            (root / f"labels/{split}/{index:04}.txt").write_text(label_text)
    config = {"train": "images/train", "val": f"images/{'val' if val else 'train'}", "names": ["red", "green", "blue"]}
    if task == "pose":
        config |= {"kpt_shape": [4, 3], "flip_idx": [1, 0, 3, 2]}
    (root / "data.yaml").write_text(yaml.safe_dump(config))
    return root / "data.yaml"


def _draw_image(rng, size, object_count, task, sides):
    """Return an RGB image and the text of its label file."""
    height, width = size
    image, lines, boxes = np.zeros((height, width, 3), np.uint8), [], []
    first_class_id = int(rng.integers(3))
    for index in range(object_count):
        class_id = (first_class_id + index) % 3
        w, h = np.rint(rng.uniform(*sides, 2) * min(size)).astype(int)
        x, y = (rng.uniform(0.15, 0.85, 2) * (width - w, height - h)).astype(int)
        if index == 1:  # overlap the center of the first object
            first_x, first_y, first_w, first_h = boxes[0]
            x = np.clip(first_x + first_w // 2 - w // 3, 0, width - w)
            y = np.clip(first_y + first_h // 2 - h // 3, 0, height - h)
        boxes.append((x, y, w, h))
        row = [(x + w / 2) / width, (y + h / 2) / height, w / width, h / height]
        polygon = np.array([[x, y], [x + w, y], [x + w, y + h], [x, y + h]], float)
        if task == "segment":
            polygon = np.array([[x + w / 2, y], [x + w, y + h], [x, y + h]])
        elif task == "obb":
            oriented_box = [x + w / 2, y + h / 2, max(w, h), max(w, h) / 2, rng.uniform(0, np.pi)]
            polygon = compute_oriented_corners(oriented_box)[0].clip(0, (width, height))
        if task in ("segment", "obb"):
            row = (polygon / (width, height)).ravel().tolist()
            supersampled = np.zeros((height * 4, width * 4, 3), np.uint8)  # fillPoly dilates by half a pixel
            cv2.fillPoly(supersampled, [np.rint((polygon * 4 - 0.5) * 16).astype(np.int32)], COLORS[class_id], shift=4)
            image = np.maximum(image, cv2.resize(supersampled, (width, height), interpolation=cv2.INTER_AREA))
        else:
            image[y : y + h, x : x + w, class_id] = 255
        if task == "pose":
            row += np.column_stack([polygon / (width, height), [2] * 4]).ravel().tolist()
        lines.append(f"{class_id} {' '.join(f'{value:.7f}' for value in row)}\n")
    return image, "".join(lines)


def snapshot_batches(batches):
    """Return the content of `batches` as a list that `==` can compare."""
    return [(b.indices.tolist(), b.images.shape, b.images.tobytes(), b.yolo_targets().tobytes()) for b in batches]


def read_files(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
