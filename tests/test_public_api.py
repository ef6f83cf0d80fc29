"""Released names and signatures never change. Add lines to public_api.txt, and remove none."""

import ast
import dataclasses
import functools
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import click

import raymesh
from raymesh import errors
from raymesh._cli import main
from raymesh.transport import conformance

ROOT = Path(__file__).parent.parent
MODULES = [raymesh, errors, raymesh.lightgbm, raymesh.testing, raymesh.transport, conformance]
MODULES += [raymesh.lightning, raymesh.transformers, raymesh.vllm]
# The others are only ever made by raymesh.
CONSTRUCTED = {"Scale", "TpuSlice", "Cluster", "Ability", "Transport", "Host", *errors.__all__}
CONSTRUCTED |= {"Batches", "Trainer", "State", "PerRank", "Classifier", "Regressor", "Ranker"}
PROTOCOLS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__await__", "__aiter__", "__iter__"),
    *("__len__", "__getitem__", "__contains__", "__call__", "_repr_html_"),
}


def signature(function):
    bare = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in bare.parameters.values()]
    return str(bare.replace(parameters=parameters, return_annotation=bare.empty))


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("raymesh")]


@functools.cache
def definition(cls):
    """`inspect` would look for it in the module of its public name."""
    sources = (path.read_text() for path in ROOT.glob("raymesh/**/*.py"))
    likely = (ast.parse(source) for source in sources if f"class {cls.__name__}" in source)
    classes = (node for module in likely for node in module.body if isinstance(node, ast.ClassDef))
    return next(node for node in classes if node.name == cls.__name__)


def attributes(cls):
    """Those of the class, those that it only declares, and those that its constructor sets."""
    for base in own_bases(cls):
        yield from vars(base)
        yield from inspect.get_annotations(base)
        for node in ast.walk(definition(base)):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] * (ast.unparse(node.value) == "self")


def parts(name, cls):
    """The fields of the records in a record's tuples, whose classes have no public name."""
    for field in dataclasses.fields(cls):
        for part in filter(dataclasses.is_dataclass, typing.get_args(field.type)):
            if typing.get_origin(field.type) is tuple:
                yield from (f"{name}.{field.name}[].{f.name}" for f in dataclasses.fields(part))
                yield from parts(f"{name}.{field.name}[]", part)


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name
    if value.__name__ in CONSTRUCTED and inspect.isfunction(value.__init__):
        yield name + signature(value)
    if issubclass(value, Exception):
        yield f"{name} derives from {' and '.join(base.__name__ for base in value.__bases__)}"
    if dataclasses.is_dataclass(value):
        yield from parts(name, value)
    for attribute in set(attributes(value)):
        member = getattr(value, attribute, None)
        if value is conformance.Conformance and attribute not in inspect.get_annotations(value):
            continue  # Its tests and fixtures may change; what a subclass sets may not.
        if attribute in PROTOCOLS:
            yield f"{name}.{attribute}"
        elif not attribute.startswith("_") and not attribute.endswith("_request"):  # scikit-learn's
            yield f"{name}.{attribute}" + (signature(member) if inspect.isroutine(member) else "")


def flags(name, command):
    context = command.make_context(name, [], resilient_parsing=True)
    for parameter in command.params:
        for flag in parameter.opts:
            yield f"{name} {flag}"
            if parameter.expose_value:
                yield f"{name} {flag} defaults to {context.params[parameter.name]!r}"


def public_api():
    for module in MODULES:
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from flags("raymesh", main)
    for name in main.list_commands(click.Context(main)):
        yield from flags(f"raymesh {name}", main.get_command(click.Context(main), name))
    rendezvous = typing.get_type_hints(raymesh.Context.rendezvous)["return"]
    for protocol in PROTOCOLS.intersection(dir(rendezvous)):
        yield f"raymesh.Context.rendezvous().{protocol}"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert sorted(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_importing_raymesh_loads_nothing_heavy_and_starts_nothing():
    program = (
        "import raymesh, raymesh.transport, sys, threading; raymesh.Scale(1);"
        "print({'ray', 'torch', 'lightgbm'} & set(sys.modules), threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() 1\n"


def test_the_documented_back_end_is_the_tested_one():
    tested = ROOT / "tests/transport/backends/test_own_backend.py"
    assert tested.read_text().split("\n", 2)[2] in (ROOT / "docs/transports.md").read_text()
