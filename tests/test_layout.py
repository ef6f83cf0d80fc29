"""The rules of docs/architecture.md that ruff and import-linter can't state."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import raymesh

ROOT = Path(raymesh.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.rglob("*.py")}

ONLY_IN = {
    r"data_ptr|__array_interface__|from_address|\.ctypes\.data": ("_memory/",),
    r"import ctypes": (
        "_memory/",
        # These call C functions, with buffers that ctypes itself holds.
        "_libc.py",
        "_fork.py",
        "_member/main_thread.py",
        "lightgbm/_engine/c_api.py",
    ),
    r"(create_task|ensure_future)\(": (
        "_tasks.py",
        "transport/_messaging/inbox.py",
        "_member/call_server.py",
    ),
    r"unittest": (),
}


@pytest.mark.parametrize("pattern", ONLY_IN)
def test_it_is_used_only_where_it_belongs(pattern):
    users = {name for name, text in SOURCES.items() if re.search(pattern, text)}
    assert not {name for name in users if not name.startswith(ONLY_IN[pattern])}


def test_messaging_knows_no_back_end_by_name():
    names = set(raymesh.transport.available())
    for name, text in SOURCES.items():
        if name.startswith("transport/_messaging/"):
            nodes = ast.walk(ast.parse(text))
            assert not names & {node.value for node in nodes if isinstance(node, ast.Constant)}


def test_each_class_name_means_one_thing():
    places = defaultdict(list)
    for name, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(name)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_the_architecture_page_names_only_files_that_exist():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    named = set(re.findall(r"`((?!tests/)[\w/]+\.py)`", page))
    assert len(named) > 20
    assert not {name for name in named if not any(f"/{s}".endswith(f"/{name}") for s in SOURCES)}
