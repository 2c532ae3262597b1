"""Directories of images without annotation files, with or without class subdirectories."""

import contextlib
import os
from collections.abc import Sequence

import numpy as np

from oblong.datasets import split_names
from oblong.datasets.builder import DatasetBuilder
from oblong.datasets.filesystem import TrackedFilesystem, is_visible


def list_images(filesystem: TrackedFilesystem, root: str) -> list[str]:
    """Return the path of every image under `root`."""
    paths = []
    for directory, files in filesystem.walk(root):
        prefix = os.path.join(directory, "")
        paths += [prefix + name for name in files if split_names.is_image_file(name)]
    return paths


def sample_images(root: str, max_count: int, *, recursive: bool = True) -> list[str]:
    """Return up to `max_count` images under `root`, without listing a large directory completely."""
    paths, pending, visited = list[str](), [root], set[str]()
    while pending and len(paths) < max_count:
        directory = pending.pop()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in (entry for entry in entries if is_visible(entry.name)):
                if split_names.is_image_file(entry.name):
                    paths.append(entry.path)
                elif recursive and entry.is_dir():
                    pending.append(entry.path)
                if len(paths) == max_count:
                    break
    return paths


def add_image_classes(builder: DatasetBuilder, roots: Sequence[str]) -> None:
    """Use each image's subdirectory as its class, if all images are in subdirectories of a single root."""
    parts = [path.removeprefix(os.path.join(roots[0], "")).partition(os.sep) for path in builder.paths]
    subdirectories = [subdirectory if separator else "" for subdirectory, separator, _ in parts]
    if len(roots) == 1 and all(subdirectories) and not all(map(split_names.is_layout_directory, set(subdirectories))):
        names, builder.image_classes = np.unique(subdirectories, return_inverse=True)
        builder.names = names.tolist()
