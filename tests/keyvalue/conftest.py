import pytest

from tests.cores import every_core


@pytest.fixture(autouse=True)
def true_parallelism():
    """These tests race processes for one file, which a single core would seldom interleave."""
    with every_core():
        yield
