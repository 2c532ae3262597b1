import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.offline import keep_ultralytics_offline

# Set while this file is imported, since test modules import Ultralytics when they are collected.
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="oblong-tests-")
os.environ["OBLONG_CACHE_DIR"] = str(Path(TEMPORARY_DIRECTORY.name, "cache"))
keep_ultralytics_offline(Path(TEMPORARY_DIRECTORY.name))

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the public datasets in ../shared")
    return directory
