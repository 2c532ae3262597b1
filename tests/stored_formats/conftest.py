import pytest

import oblong
from tests.stored_formats.frozen_dataset import write_frozen_dataset


@pytest.fixture(scope="session")
def frozen_yaml(tmp_path_factory):
    return write_frozen_dataset(tmp_path_factory.mktemp("frozen"))


@pytest.fixture(scope="session")
def frozen_dataset(frozen_yaml):
    return oblong.open_dataset(frozen_yaml)
