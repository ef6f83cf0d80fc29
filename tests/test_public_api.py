"""Released names and signatures never change. Add lines to public_api.txt, and remove none."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import click

import raymesh
from raymesh._cli import main

ROOT = Path(__file__).parent.parent
MODULES = [raymesh, raymesh.lightgbm, raymesh.testing, raymesh.transport]


def signature(function):
    bare = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in bare.parameters.values()]
    return str(bare.replace(parameters=parameters, return_annotation=bare.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name
    # The others are only ever made by raymesh.
    if value.__name__ in ("Scale", "TpuSlice", "Cluster", "Ability", "Transport"):
        yield name + signature(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else []
    for attribute in sorted({*vars(value), *(field.name for field in fields)}):
        if not attribute.startswith("_"):
            member = getattr(value, attribute, None)
            yield f"{name}.{attribute}" + (signature(member) if inspect.isroutine(member) else "")


def public_api():
    for module in MODULES:
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name in main.list_commands(click.Context(main)):
        for parameter in main.get_command(click.Context(main), name).params:
            yield from (f"raymesh {name} {flag}" for flag in parameter.opts)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert sorted(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_importing_raymesh_loads_nothing_heavy_and_starts_nothing():
    program = (
        "import raymesh, raymesh.transport, sys, threading; raymesh.Scale(1);"
        "print({'ray', 'torch', 'lightgbm'} & set(sys.modules), threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() 1\n"


def test_the_documented_back_end_is_the_tested_one():
    tested = (ROOT / "tests/transport/backends/test_own_backend.py").read_text().split("\n", 2)[2]
    assert tested in (ROOT / "docs/transports.md").read_text()
