"""A scratch dataset in Ultralytics' layout, so that both sides get the same labels and neither writes to the user's."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from oblong.datasets import Dataset
from oblong.exporting import yolo
from oblong.geometry.placement import Placement

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


def stage_dataset(splits: Mapping[str, Dataset], task: str, directory: Path) -> Path:
    """Write the `train` and `val` splits to `directory`, and return the path of their data.yaml."""
    row_format = "segment" if task == "obb" else task  # an oriented box is stored as a polygon
    for split, dataset in splits.items():
        image_directory, label_directory = directory / "images" / split, directory / "labels" / split
        image_directory.mkdir(parents=True)
        label_directory.mkdir(parents=True)
        for index, (path, (height, width)) in enumerate(zip(dataset.paths, dataset.sizes.tolist(), strict=True)):
            size = (height, width)
            identity = Placement.letterbox(size, size, size)
            rows = yolo.encode_label_file(dataset.labels[index], identity, row_format, dataset.keypoint_dims)
            (label_directory / f"{index:09}.txt").write_bytes(rows)
            _stage_image(path, image_directory / f"{index:09}{path.suffix}")
    train = splits["train"]
    train = replace(train, settings=train.settings | {"channels": train.channels})
    config_path = directory / "data.yaml"
    config_path.write_bytes(yolo.encode_data_yaml(train, {split: f"images/{split}" for split in splits}, row_format))
    return config_path


def _stage_image(source: Path, target: Path) -> None:
    # Reading the whole file also puts it in the page cache, so the side that runs first has no disadvantage.
    file_bytes = source.read_bytes()
    # The only image that Ultralytics may rewrite is a JPEG without a final end marker.
    if not file_bytes.startswith(_JPEG_START) or file_bytes.endswith(_JPEG_END):
        with suppress(OSError):  # Windows needs a privilege for symbolic links
            target.symlink_to(source)
            return
    target.write_bytes(file_bytes)
