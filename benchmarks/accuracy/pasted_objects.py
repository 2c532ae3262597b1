"""A sparse high-resolution dataset: objects of VHR-10, cut along their polygons and pasted on large photos."""

import cv2
import numpy as np

CLASS_NAMES = ("airplane", "ship", "storage_tank", "vehicle")
IMAGE_SIZE = (1200, 1600)
OBJECT_SIDES = (20, 60)
MAX_OBJECT_COUNT = 7
TRAIN_COUNT, TEST_COUNT = 80, 60
TRAIN_BACKGROUND_INTERVAL, TEST_BACKGROUND_INTERVAL = 8, 3  # every n-th image has no object


def generate_sparse_dataset(shared_directory, config, train_samples, test_samples):
    """Return a data.yaml's entries and the samples of both splits, which share no object and no photo."""
    rng, class_ids = np.random.default_rng(0), [config["names"].index(name) for name in CLASS_NAMES]
    drone, chess = (
        sorted((shared_directory / name).rglob("*.jpg", case_sensitive=False)) for name in ("drone", "chess")
    )
    splits = []
    for samples, photo_groups, count, interval in (
        (train_samples, (drone[:-1],) * 3 + (chess[:-8],), TRAIN_COUNT, TRAIN_BACKGROUND_INTERVAL),
        (test_samples, (drone[-1:],) * 3 + (chess[-8:],), TEST_COUNT, TEST_BACKGROUND_INTERVAL),
    ):
        objects = [[(jpeg, row) for jpeg, rows in samples for row in rows if row[0] == id_] for id_ in class_ids]
        splits.append([])
        for index in range(count):
            image = sample_background(rng, rng.choice(photo_groups[rng.integers(len(photo_groups))]))
            classes = rng.integers(len(objects), size=rng.integers(1, MAX_OBJECT_COUNT + 1) if index % interval else 0)
            rows = [[id_, *paste_object(rng, image, *objects[id_][rng.integers(len(objects[id_]))])] for id_ in classes]
            splits[-1].append((cv2.imencode(".jpg", image)[1].tobytes(), rows))
    return {"names": list(CLASS_NAMES)}, *splits


def sample_background(rng, path):
    photo, (height, width) = cv2.imread(str(path)), IMAGE_SIZE
    top, left = rng.integers(np.subtract(photo.shape[:2], IMAGE_SIZE) + 1)
    return photo[top : top + height, left : left + width].copy()


def paste_object(rng, image, jpeg, row):
    """Paste the object of a polygon label `row` with a random size and position. Return its normalized YOLO box."""
    source = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    points = np.rint(np.reshape(row[1:], (-1, 2)) * source.shape[1::-1]).astype(np.int32)
    mask = cv2.fillPoly(np.zeros(source.shape[:2], np.uint8), [points], 255)
    x, y, width, height = cv2.boundingRect(mask)
    size = np.ceil(np.array([width, height]) * rng.uniform(*OBJECT_SIDES) / max(width, height)).astype(int)
    pixels, alpha = (cv2.resize(array[y : y + height, x : x + width], size) for array in (source, mask))
    left, top = origin = rng.integers(np.flip(IMAGE_SIZE) - size)
    target = image[top : top + size[1], left : left + size[0]]
    target[...] = target + alpha[..., None] / 255 * (pixels - target.astype(float))
    return np.concatenate([origin + size / 2, size]) / np.tile(IMAGE_SIZE[::-1], 2)
