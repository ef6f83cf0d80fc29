"""How one process learns, through Ray, that another has died."""

import time
from collections.abc import Callable
from typing import Any

from ray.core.generated import common_pb2
from ray.exceptions import ActorUnavailableError

from raymesh._fork import keep_sockets_from_children
from raymesh._messages import RETRIES
from raymesh._messages.actor_ref import ActorRef
from raymesh._messages.api import MemberApi
from raymesh._tasks import in_thread
from raymesh.transport._net.address import Address
from raymesh.transport._net.handshake import is_listening


def keep_ray_from_children(owned: Any = None) -> None:
    """Ray learns of a process's death only when its connections close.

    The raylet watches its own. Whoever waits for a reference that is `owned` here has another.
    """
    messages: Any = common_pb2
    port = owned and messages.Address.FromString(owned.owner_address()).port
    keep_sockets_from_children(peer_path=r".*/(raylet|plasma_store)(\.\d+)?", own_port=port)


def is_alive(member: Address) -> bool:
    """Blocks. Ray says the same of a vanished node as of one broken connection, so this looks."""
    time.sleep(0.05)  # A dying process may close Ray's sockets a moment before its own.
    return bool(member.port) and is_listening(member.host, member.port)


async def until_dead(actor: ActorRef[Any], address: Callable[[], Address]) -> None:
    """Raises Ray's error for the death of a member."""
    quick_failures = 0
    while True:
        began = time.monotonic()
        try:
            await actor.submit(MemberApi.hold)
        except ActorUnavailableError:
            quick_failures = quick_failures + 1 if time.monotonic() - began < 5 else 0
            if quick_failures > RETRIES or not await in_thread(lambda: is_alive(address())):
                raise
