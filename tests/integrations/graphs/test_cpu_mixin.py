import platform

import numpy as np
import psutil
import pytest
import torch
from ultralytics import YOLO

from oblong.integrations.ultralytics.acceleration.cpu_mixin import retain_freed_memory
from tests.integrations.graphs.training import run_training, write_small_model
from tests.synthetic_datasets import write_dataset


def test_cpu_layout_follows_the_channels_last_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    data, model = write_dataset(tmp_path / "data", 4, val=2), write_small_model(tmp_path)
    default, contiguous = (
        run_training(model, data, cuda_graphs=False, epochs=1, **args) for args in ({}, {"channels_last": False})
    )
    assert next(default.model.parameters()).stride(1) == 1 != next(contiguous.model.parameters()).stride(1)
    assert next(YOLO(default.last).model.parameters()).is_contiguous()
    torch.testing.assert_close(default.model.state_dict(), contiguous.model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_retained_only_within_the_block():
    byte_count = 800 << 20
    with retain_freed_memory():
        np.ones(byte_count, np.uint8)
        retained_bytes = psutil.Process().memory_info().rss
    assert psutil.Process().memory_info().rss < retained_bytes - byte_count / 2
