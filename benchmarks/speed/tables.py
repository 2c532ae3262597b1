"""The loader on a Hugging Face table, against the same images as files. It compares processor time."""

import statistics
import time

import numpy as np
lazy import datasets

import oblong
from benchmarks.speed.data import prepare_dataset

_ROUND_COUNT = 15


def save_table(files, directory):
    """Write the images and boxes of the dataset `files` as a table, and return it memory-mapped."""
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"), 4)),
        "category": datasets.List(datasets.ClassLabel(names=files.names)),
    }
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": None} for path in files.paths],
        "objects": [{"bbox": labels.boxes.tolist(), "category": labels.classes.tolist()} for labels in files.labels],
    }
    features = datasets.Features(image=datasets.Image(), objects=objects)
    datasets.Dataset.from_dict(columns, features).save_to_disk(directory)
    return datasets.load_from_disk(directory)


def time_table(shared_directory, work_directory):
    files = oblong.open_dataset(prepare_dataset("detect", 128, shared_directory, work_directory))
    table = oblong.Dataset.from_huggingface(save_table(files, work_directory / "table"), "xyxy")
    for name, options in ("mosaic", {"augment": oblong.Augment()}), ("letterbox", {}):
        loaders = [oblong.Loader(dataset, cache=False, **options) for dataset in (files, table)]
        is_equal = all(np.array_equal(first.images, second.images) for first, second in zip(*loaders, strict=True))
        seconds = [[], []]
        for epoch in range(_ROUND_COUNT):
            for loader, timings in zip(loaders, seconds, strict=True):
                start_time = time.process_time()
                list(map(len, loader.epoch(epoch)))
                timings.append(time.process_time() - start_time)
        file_rate, table_rate = (len(files) / statistics.median(timings) for timings in seconds)
        print(
            f"table, {name}: {table_rate / file_rate:.0%} of the files' speed ({table_rate:.0f} against "
            f"{file_rate:.0f} images per processor second), {'equal' if is_equal else 'DIFFERENT'} pixels"
        )
