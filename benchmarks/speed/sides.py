"""One loader of a comparison, as a process that reads a duration and prints its images per second."""

import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
lazy import torch
lazy import torchvision
lazy from torchvision.transforms import v2
lazy from ultralytics.cfg import get_cfg
lazy from ultralytics.data import build_dataloader, build_yolo_dataset
lazy from ultralytics.data.utils import check_det_dataset

import oblong
lazy from oblong.integrations.ultralytics.data_selection import select_subset
lazy from oblong.integrations.ultralytics.options import TrainerOptions
lazy from oblong.integrations.ultralytics.registry import TRAINERS

BATCH = 16


def iter_oblong(data, task, size, training, cache, augment, workers=None, recipe=False, tile=False):
    dataset, convert = oblong.open_dataset(data), None
    if task != "detect":  # all the way to what the trainer takes, masks included
        task_class = next(trainer.task_class for trainer in TRAINERS.values() if trainer.task_class.name == task)
        split = select_subset(
            dataset, task_class(get_cfg(overrides={"task": task}), training, keypoint_count=17), TrainerOptions()
        )
        dataset, convert = split.dataset, split.convert_batch
    if training:
        options = {"augment": oblong.Augment(**augment), "recipe": oblong.Recipe() if recipe or tile else None}
        options |= {"crop" if tile else "size": size}
        loader = oblong.Loader(dataset, batch_size=BATCH, cache=cache, workers=workers, **options)
    else:
        loader = oblong.Loader.for_evaluation(dataset, size, BATCH, cache=cache, workers=workers)
    for epoch in itertools.count():
        for batch in loader.epoch(epoch, convert=convert):
            yield len(batch["img"] if convert else batch.images)


def iter_ultralytics(data, task, size, training, cache, augment, workers, **tiling):
    torch.multiprocessing.set_start_method("fork")  # its workers then share the memory of torch and of the cache
    settings = get_cfg(overrides={"task": task, "imgsz": size, "cache": cache, **augment, **tiling})
    mode = "train" if training else "val"
    description = check_det_dataset(data)
    dataset = build_yolo_dataset(settings, description["train"], BATCH, description, mode, rect=not training)
    loader = build_dataloader(dataset, BATCH, workers, shuffle=training, pin_memory=False)
    while True:
        yield from (len(batch["img"]) for batch in loader)


def iter_torchvision(data, size, workers, **_):
    """torchvision has no mosaic, so it runs only in validation, on batches of one shape each."""
    source, resize = oblong.open_dataset(data), v2.Resize(None, max_size=size, antialias=False)
    steps = oblong.Plan.for_evaluation(source.sizes, size, BATCH).epoch()

    def collate(items):
        samples = []
        for index, canvas in items:
            image = torchvision.io.decode_image(str(source.paths[index]), "RGB")
            boxes = torchvision.tv_tensors.BoundingBoxes(
                source.labels[index].boxes.copy(), format="XYXY", canvas_size=image.shape[1:]
            )
            image, boxes = resize(image, boxes)
            samples.append(v2.Pad([0, 0, canvas[1] - image.shape[2], canvas[0] - image.shape[1]], 114)(image, boxes))
        return torch.stack([image for image, _ in samples]), [boxes for _, boxes in samples]

    torch.multiprocessing.set_start_method("fork")
    batches = [[(index, step.canvas) for index in step.indices] for step in steps]
    loader = torch.utils.data.DataLoader(
        batches, None, collate_fn=collate, num_workers=workers, persistent_workers=workers > 0
    )
    while True:
        yield from (len(images) for images, _ in loader)


def iter_decoding(data, **_):
    """Only read and decode the files with OpenCV, at full size and on every core."""

    def decode_images(paths):
        return sum(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB) is not None for path in paths)

    files = sorted(Path(data).with_name("images").iterdir())
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        while True:
            yield from pool.map(decode_images, itertools.batched(files, BATCH, strict=False))


def serve_requests(side, warmup_count, period=1, **options):
    """After `warmup_count` images, read durations in seconds from stdin and print the images per second in each."""
    output, sys.stdout = sys.stdout, sys.stderr
    batch_lengths = globals()[f"iter_{side}"](**options)
    next(total for total in itertools.accumulate(batch_lengths) if total >= warmup_count)
    print(0, file=output, flush=True)
    for line in sys.stdin:
        # Discard the batches that were prefetched before this measurement.
        start_time = time.perf_counter()
        next(_ for _ in batch_lengths if time.perf_counter() - start_time > 0.05)
        start_time = time.perf_counter()
        totals = (total for total in itertools.accumulate(batch_lengths) if total % period == 0)
        image_count = next(total for total in totals if time.perf_counter() - start_time > float(line))
        print(image_count / (time.perf_counter() - start_time), file=output, flush=True)


if __name__ == "__main__":
    serve_requests(**json.loads(sys.argv[1]))
