"""Disable Ultralytics' network access, and isolate it from the user's settings."""

import os
import shutil
from pathlib import Path

import matplotlib


def keep_ultralytics_offline(config_directory: Path):
    """Call this before importing Ultralytics. Child processes inherit the result."""
    settings = config_directory / "Ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    # Ultralytics downloads these fonts even with YOLO_OFFLINE=true.
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):
        if not (settings / name).exists():
            shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), settings / name)
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=str(config_directory),
        NO_ALBUMENTATIONS_UPDATE="1",
    )
