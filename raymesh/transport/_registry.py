"""The back ends that this process knows."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from raymesh.errors import ConfigError
from raymesh.transport._interface import Ability, Host, OptInAbility, Transport

Backend = TypeVar("Backend", bound=type[Transport])

_IN_THE_CLEAR = "it can't encrypt, so with Ray's TLS it must be asked for"

_built_in: dict[str, type[Transport]] = {}
_backends: dict[str, type[Transport]] = {}


def register_built_in(*backends: type[Transport]) -> None:
    for backend in backends:
        _built_in[backend.name] = _backends[backend.name] = backend


@contextlib.contextmanager
def registered(backend: type[Transport]) -> Iterator[None]:
    """Only within the block."""
    before = dict(_backends)
    register(backend)
    try:
        yield
    finally:
        _backends.update(before)
        for name in _backends.keys() - before.keys():
            del _backends[name]


def register(backend: Backend) -> Backend:
    """Add a back end; also a class decorator. Members spawned afterwards get it too."""
    if not (isinstance(backend, type) and issubclass(backend, Transport)):
        raise ConfigError(f"register takes a subclass of Transport, not {backend!r}")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{backend.__name__} needs a class attribute `name`")
    if _built_in.get(name, backend) is not backend:
        raise ConfigError(f"{name!r} is a built-in transport; choose another name")
    _backends[name] = backend
    return backend


def available() -> dict[str, str | None]:
    """Map each back end to `None`, or to the reason that it can't run in this process."""
    return {name: ability.problem for name, ability in probe_all(Host("127.0.0.1")).items()}


def lookup(name: str) -> type[Transport]:
    if not isinstance(name, str) or name not in _backends:
        raise ConfigError(f"there is no transport {name!r}; choose from {', '.join(_backends)}")
    return _backends[name]


def registered_by_user() -> list[type[Transport]]:
    return [backend for name, backend in _backends.items() if name not in _built_in]


def only_if_named(host: Host) -> list[str]:
    """This can change while a member runs, and is quick enough to ask for each message."""
    for_devices = [each for each in _built_in.values() if "cpu" not in each.devices]
    return [each.name for each in for_devices if isinstance(each.probe(host), OptInAbility)]


def probe_all(host: Host, *, private: bool = False) -> dict[str, Ability]:
    """If the mesh is `private`, a back end that isn't is only used if named."""
    abilities = {}
    for name, backend in _backends.items():
        try:
            abilities[name] = backend.probe(host)
        except Exception as error:
            abilities[name] = Ability(problem=f"its probe raised {error!r}")
        if private and not backend.is_private:
            abilities[name] = replace(OptInAbility(**vars(abilities[name])), note=_IN_THE_CLEAR)
    return abilities
