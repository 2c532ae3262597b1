from tests.loading.conftest import dataset

__all__ = ["dataset"]
