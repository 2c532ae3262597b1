import pytest

from tests.synthetic_datasets import write_dataset


@pytest.fixture(scope="session")
def data_yaml(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 24, val=8)
