"""Finds the meshes on a cluster without joining or creating one."""

import ray
from ray.exceptions import GetTimeoutError, RayError

from raymesh._messages import COORDINATOR_PREFIX, NAMESPACE
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import CoordinatorApi
from raymesh._messages.deaths import coordinator_error
from raymesh._status import Status
from raymesh.errors import ConfigError, RaymeshError

_TIMEOUT = 20.0


def mesh_names() -> list[str]:
    return sorted(
        actor["name"].removeprefix(COORDINATOR_PREFIX)
        for actor in ray.util.list_named_actors(all_namespaces=True)
        if isinstance(actor, dict)
        and actor["namespace"] == NAMESPACE
        and actor["name"].startswith(COORDINATOR_PREFIX)
    )


def read_status(name: str) -> Status:
    try:
        actor = ActorRef[CoordinatorApi](ray.get_actor(COORDINATOR_PREFIX + name, NAMESPACE))
    except ValueError:
        others = ", ".join(map(repr, mesh_names())) or "none"
        raise ConfigError(f"there is no mesh named {name!r}; this cluster has: {others}") from None
    try:
        status: Status = ray.get(actor.submit(CoordinatorApi.status), timeout=_TIMEOUT)
    except GetTimeoutError:
        raise RaymeshError(
            f"the coordinator of mesh {name!r} didn't answer in {_TIMEOUT:g} s"
        ) from None
    except RayError as error:
        raise coordinator_error(name, error) from None
    return status
