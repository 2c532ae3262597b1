import pytest

from oblong import open_dataset
from oblong.planning import partner_pool
from tests.synthetic_datasets import write_dataset


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return open_dataset(write_dataset(tmp_path_factory.mktemp("boxes"), 42))


@pytest.fixture
def small_partner_pool(monkeypatch):
    monkeypatch.setattr(partner_pool, "MAX_POOL_IMAGES", 12)
