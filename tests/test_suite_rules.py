"""The rules that keep `make quick` quick, and the test files importable."""

from collections import Counter
from pathlib import Path

import pytest
import ray

import raymesh

TESTS = Path(__file__).parent


@pytest.mark.parametrize(
    "start",
    [raymesh.start, raymesh.testing.Cluster, lambda: ray.put(0)],
    ids=["start", "Cluster", "implicitly"],
)
def test_an_unmarked_test_cant_start_ray(start):
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.cluster"):
        start()
    assert not ray.is_initialized()


def test_no_test_folder_is_a_package_and_no_two_files_share_a_name():
    """tests/ is on the import path, where a package named `lightgbm` would hide the real one."""
    names = Counter(path.name for path in TESTS.rglob("*.py") if path.name != "conftest.py")
    assert "__init__.py" not in names
    assert [name for name, count in names.items() if count > 1] == []
