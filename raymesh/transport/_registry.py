"""The back ends that this process knows."""

from typing import TypeVar

from raymesh.errors import ConfigError
from raymesh.transport._backends.gloo_nccl import Gloo, Nccl
from raymesh.transport._backends.nixl import Nixl
from raymesh.transport._backends.shm import Shm
from raymesh.transport._backends.tcp import Tcp
from raymesh.transport._interface import Ability, Host, Transport

Backend = TypeVar("Backend", bound=type[Transport])

_BUILT_IN: dict[str, type[Transport]] = {each.name: each for each in (Shm, Tcp, Nixl, Gloo, Nccl)}
_backends = dict(_BUILT_IN)


def register(backend: Backend) -> Backend:
    """Add a back end; also a class decorator. Members spawned afterwards get it too."""
    if not (isinstance(backend, type) and issubclass(backend, Transport)):
        raise ConfigError(f"register takes a subclass of Transport, not {backend!r}")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{backend.__name__} needs a class attribute `name`")
    if _BUILT_IN.get(name, backend) is not backend:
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
    return [backend for name, backend in _backends.items() if name not in _BUILT_IN]


def probe_all(host: Host) -> dict[str, Ability]:
    abilities = {}
    for name, backend in _backends.items():
        try:
            abilities[name] = backend.probe(host)
        except Exception as error:
            abilities[name] = Ability(problem=f"its probe raised {error!r}")
    return abilities
