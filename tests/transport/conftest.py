from types import SimpleNamespace

import pytest
from warm_children import WarmContext

from raymesh.transport import _harness


@pytest.fixture(scope="module")
def warm_children():
    """A `Remote` then saves the import of torch, which is most of its start."""
    with pytest.MonkeyPatch.context() as patch:
        contexts = SimpleNamespace(get_context=lambda _method: WarmContext())
        patch.setattr(_harness, "multiprocessing", contexts)
        yield
