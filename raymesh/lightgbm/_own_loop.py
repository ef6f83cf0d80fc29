"""`network()` and `get_network_params()`, for a training loop of the user's."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import raymesh
from raymesh._log import Log
from raymesh.errors import ConfigError, RaymeshError
from raymesh.lightgbm._engine.network import format_machines, reserve_ports

_entered = threading.Lock()
_params: dict[str, Any] = {}


@contextmanager
def network() -> Iterator[None]:
    """Reserves a port for every rank, for one fit with `get_network_params()`.

    Every rank must enter it. Outside a member it does nothing, so the same loop runs alone.
    """
    global _params
    if not _entered.acquire(blocking=False):
        raise ConfigError("network() can't be entered inside itself; leave it between two fits")
    try:
        me = _member()
        if me is None:
            yield
            return
        with reserve_ports(me) as addresses:
            _params = {
                "num_machines": me.size,
                "local_listen_port": addresses[me.rank][1],
                "machines": format_machines(addresses),
                "tree_learner": "data",
            }
            try:
                yield
            finally:
                _params = {}
                _detach_boosters()
    finally:
        _entered.release()


def get_network_params() -> dict[str, Any]:
    """The parameters that join this rank's LightGBM to the others', or `{}` if it has no others."""
    params = dict(_params)  # replaced whole and never changed, so any thread may read it
    if not params:
        if (me := _member()) is not None and me.size > 1:
            raise ConfigError(
                f"get_network_params() is outside network(), so each of the {me.size} ranks would "
                "train on its own rows. Put the fit inside `with raymesh.lightgbm.network():`"
            )
        Log().warning("get_network_params() is outside a member's network(): LightGBM trains alone")
    return params


def _member() -> "raymesh.Context | None":
    try:
        return raymesh.context()
    except RaymeshError:
        return None


def _detach_boosters() -> None:
    """A Booster's destructor frees whichever network is up by then, perhaps the next fit's."""
    if (lightgbm := sys.modules.get("lightgbm")) is not None:
        for referrer in gc.get_referrers(lightgbm.Booster):
            if type(referrer) is lightgbm.Booster:
                referrer.free_network()
