"""What stays the same in all of a coordinator's lives, and when it gives up."""

import errno
import random
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from raymesh._control.agent import PORTS
from raymesh.errors import RaymeshError

T = TypeVar("T")

SHORT_SECONDS = 10.0
_MOST_SHORT_LIVES = 5
_BINDING_ATTEMPTS = 100
_BINDING_PAUSE = 0.1


class Life(NamedTuple):
    number: int
    id: str
    host: str
    port: int
    short_lives: int
    """How many in a row have been short. This one counts until it has lasted."""


def begin_life(last: Life | None, host: str, listen: Callable[[Life], T]) -> tuple[Life, T]:
    """Tickets name the port, so it is one that the system gives to no outgoing connection."""
    if last is None:
        life = Life(0, secrets.token_hex(8), host, 0, 1)
    elif last.short_lives >= _MOST_SHORT_LIVES:
        raise RaymeshError(f"it died {last.short_lives} times in a row, each soon after its start")
    elif last.host != host:
        raise RaymeshError(f"the head has moved from {last.host} to {host}")
    else:
        life = last._replace(number=last.number + 1, short_lives=last.short_lives + 1)
    for _ in range(_BINDING_ATTEMPTS):
        life = life._replace(port=last.port if last else random.choice(PORTS))
        try:
            return life, listen(life)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        time.sleep(_BINDING_PAUSE if last else 0)
    raise RaymeshError(f"another process has its port, {life.port}")
