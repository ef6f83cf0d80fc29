"""Finds the meshes on a cluster without joining or creating one."""

import pickle
import time
from typing import TypeVar

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError

from raymesh._group.stacks import NO_ANSWER, Stacks
from raymesh._messages import COORDINATOR_PREFIX, NAMESPACE, ListedMember
from raymesh._messages.actor_ref import ActorRef, Method
from raymesh._messages.api import CoordinatorApi, MemberApi
from raymesh._messages.deaths import coordinator_error, is_death
from raymesh._status import Status
from raymesh.errors import ConfigError, RaymeshError

T = TypeVar("T")

_TIMEOUT = 20.0
_PAUSE = 0.1
_SILENCE = 2.0
"""The members that haven't answered are given up when none has for this long."""


def mesh_names() -> list[str]:
    return sorted(
        actor["name"].removeprefix(COORDINATOR_PREFIX)
        for actor in ray.util.list_named_actors(all_namespaces=True)
        if isinstance(actor, dict)
        and actor["namespace"] == NAMESPACE
        and actor["name"].startswith(COORDINATOR_PREFIX)
    )


def read_status(name: str) -> Status:
    return _ask_coordinator(name, CoordinatorApi.status)


def read_stacks(name: str) -> list[tuple[ListedMember, Stacks | str]]:
    """Each member, with its stacks or with why it has given none."""
    members = _ask_coordinator(name, CoordinatorApi.members)
    actors = [ActorRef[MemberApi](pickle.loads(member.actor)) for member in members]
    answers = [actor.submit(MemberApi.stacks, with_source=True) for actor in actors]
    silent = answers
    while silent:
        answered, silent = ray.wait(silent, timeout=_SILENCE)
        if not answered:
            break
    unanswered = set(silent)
    found = [NO_ANSWER if each in unanswered else _stacks_in(each) for each in answers]
    return list(zip(members, found, strict=True))


def _stacks_in(answer: "ray.ObjectRef[Stacks]") -> Stacks | str:
    try:
        return ray.get(answer)
    except RayError:
        return "has just ended, or can't be reached"


def _ask_coordinator(name: str, method: Method[CoordinatorApi, [], T]) -> T:
    try:
        actor = ActorRef[CoordinatorApi](ray.get_actor(COORDINATOR_PREFIX + name, NAMESPACE))
    except ValueError:
        others = ", ".join(map(repr, mesh_names())) or "none"
        raise ConfigError(f"there is no mesh named {name!r}; this cluster has: {others}") from None
    deadline = time.monotonic() + _TIMEOUT
    while (left := deadline - time.monotonic()) > 0:
        try:
            return ray.get(actor.submit(method), timeout=left)
        except (GetTimeoutError, ActorUnavailableError):  # Ray may be starting it again.
            time.sleep(_PAUSE)
        except RayError as error:  # It may fail a call with a death that isn't the last, too.
            if not is_death(error) or name not in mesh_names():
                raise coordinator_error(name, error) from None
            time.sleep(_PAUSE)
    raise RaymeshError(f"the coordinator of mesh {name!r} didn't answer in {_TIMEOUT:g} s")
