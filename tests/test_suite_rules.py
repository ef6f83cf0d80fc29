"""The rules that keep `make quick` quick, and the test files importable."""

import asyncio
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray
import sniffio

import raymesh
from raymesh._driver.loop import driver_tasks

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


async def test_every_loop_is_of_the_kind_that_was_asked_for_and_sniffio_is_there(pytestconfig):
    program = "import asyncio; print(type(asyncio.new_event_loop()).__module__)"
    modules = [
        type(asyncio.get_running_loop()).__module__,
        type(driver_tasks().loop).__module__,
        subprocess.check_output([sys.executable, "-c", program], text=True),
    ]
    assert {"uvloop" in module for module in modules} == {pytestconfig.getoption("uvloop")}
    assert sniffio.current_async_library() == "asyncio"


def test_no_test_folder_is_a_package_and_no_two_files_share_a_name():
    """tests/ is on the import path, where a package named `lightgbm` would hide the real one."""
    names = Counter(path.name for path in TESTS.rglob("*.py") if path.name != "conftest.py")
    assert "__init__.py" not in names
    assert [name for name, count in names.items() if count > 1] == []
