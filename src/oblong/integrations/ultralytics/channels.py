"""The number and order of channels that Ultralytics' own validation and prediction give a model."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from ultralytics.utils.patches import imread

from oblong.datasets import Dataset
from oblong.errors import DatasetError
from oblong.integrations.ultralytics.data_source import read_yaml_entries
from oblong.io.image_decoding import read_image

_PROBED_IMAGE_COUNT = 8


def set_channel_count(dataset: Dataset, model_channels: int | None) -> Dataset:
    """Return `dataset` with the channel count of the model, which is None for a model that is yet to be built.

    Grayscale images have three channels unless data.yaml has a `channels:` entry, as in Ultralytics.
    """
    channels = model_channels or dataset.channels
    if model_channels is None and channels == 1 and not read_yaml_entries(dataset).get("channels"):
        channels = 3
    if channels != dataset.channels and channels not in (1, 3):
        raise DatasetError(f"The model has {channels} input channels, but {dataset.source} has {dataset.channels}.")
    return replace(dataset, channels=channels)


def reject_three_page_tiffs(dataset: Dataset) -> None:
    """Raise an error if three channels are stored as TIFF pages, of which Ultralytics predicts on only the first."""
    for path in _list_probed_paths(dataset) if dataset.channels == 3 else ():
        if path.suffix.lower() in (".tif", ".tiff") and cv2.imcount(str(path)) == 3:
            reference = imread(str(path))
            if reference is not None and not np.ptp(reference, axis=2).any() and np.ptp(read_image(path), axis=2).any():
                raise DatasetError(
                    f"{path} stores its 3 channels as TIFF pages, and Ultralytics' predict would read only the first. "
                    "Save the images as RGB TIFF or PNG."
                )


def needs_red_blue_swap(dataset: Dataset) -> bool:
    """Return whether Ultralytics reads the images of `dataset` with channels 0 and 2 exchanged.

    It converts OpenCV's BGR to RGB only if there are exactly three channels. OpenCV returns a file with four samples
    per pixel as BGRA, but the pages of a TIFF in their stored order. So a few files are decoded in both ways.
    """
    if dataset.channels <= 3:
        return False
    path_by_result = {}
    for path in _list_probed_paths(dataset):
        if (is_swapped := detect_red_blue_swap(path, dataset.channels)) is not None:
            path_by_result[is_swapped] = path
    if len(path_by_result) > 1:
        raise DatasetError(
            f"Ultralytics reads {path_by_result[True]} and {path_by_result[False]} in different channel orders. "
            "Save all images in one format."
        )
    return True in path_by_result


def detect_red_blue_swap(path: Path, channels: int) -> bool | None:
    """Return whether Ultralytics reads `path` with channels 0 and 2 exchanged, or None if its pixels do not tell."""
    # Ultralytics' `imread` keeps only the high byte of 16 bits, in which the channels of a dark image are equal.
    reference = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if reference is None or reference.dtype != np.uint16 or reference.shape[2:] != (channels,):
        reference = imread(str(path), cv2.IMREAD_UNCHANGED)
    if reference is None:
        return None
    image = read_image(path, channels=channels, dtype=np.uint16 if reference.dtype == np.uint16 else np.uint8)
    if reference.shape != image.shape:
        return None
    red_error, blue_error = (np.abs(image[..., c].astype(np.int32) - reference[..., 0]).sum() for c in (0, 2))
    return None if red_error == blue_error else bool(blue_error < red_error)


def _list_probed_paths(dataset: Dataset) -> list[Path]:
    """Return a few evenly spaced image files, or none for a dataset without files."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _PROBED_IMAGE_COUNT).astype(int))
    return [dataset.paths[index] for index in indices] if dataset.memory_images is None else []
