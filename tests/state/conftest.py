import pytest
from gloo_ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("stores"))
    yield ranks
    ranks.close()
