"""torchft's side of `fault_tolerance`. This module can be imported without torchft."""

import importlib
import os
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from benchmarks._figures import skip
from raymesh.transport._backends.torch_groups import open_store

LOOPBACK = "127.0.0.1"
ENVIRONMENT = {"TORCHFT_USE_OTEL": "false", "RUST_LOG": "error", "TORCH_CPP_LOG_LEVEL": "ERROR"}


@dataclass(frozen=True)
class Settings:
    """The defaults are those of `Manager` and of the command `torchft_lighthouse`."""

    heartbeat_interval_ms: int = 100
    heartbeat_timeout_ms: int = 5000
    quorum_tick_ms: int = 100
    join_timeout_ms: int = 60_000
    timeout_ms: int = 60_000


def tuned(heartbeat_timeout_ms):
    """Only silence drops a replica. A short `join_timeout_ms` would also drop a slow one."""
    return Settings(
        heartbeat_interval_ms=max(1, heartbeat_timeout_ms // 5),
        heartbeat_timeout_ms=heartbeat_timeout_ms,
        quorum_tick_ms=5,
    )


def import_torchft():
    os.environ.update(ENVIRONMENT)  # The import reads these.
    return importlib.import_module("torchft")


def has_torchft():
    """Whether torchft can be imported. If it can't, it is noted as skipped."""
    try:
        import_torchft()
    except ImportError as error:
        skip("torchft", f"it needs torchft-nightly, with opentelemetry-sdk 1.39 ({error})")
        return False
    return True


@contextmanager
def lighthouse(settings):
    """Gives the address of a lighthouse, which runs on threads that don't need the GIL."""
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(
        bind=f"{LOOPBACK}:0",
        min_replicas=2,
        join_timeout_ms=settings.join_timeout_ms,
        quorum_tick_ms=settings.quorum_tick_ms,
        heartbeat_timeout_ms=settings.heartbeat_timeout_ms,
    )
    try:
        port = server.address().rpartition(":")[2]
        yield f"http://{LOOPBACK}:{port}"
    finally:
        server.shutdown()


class Replica:
    """A replica group of one process, with the model and the optimizer in torchft's wrappers."""

    def __init__(self, model, optimizer, rank, address, settings):
        torchft = import_torchft()

        def save():
            return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

        def load(state):
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = timedelta(milliseconds=settings.timeout_ms)
        self._store = open_store(LOOPBACK, timedelta(minutes=1))
        self.manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(timeout),
            load_state_dict=load,
            state_dict=save,
            min_replica_size=2,
            timeout=timeout,
            rank=0,
            world_size=1,
            store_addr=LOOPBACK,
            store_port=self._store.port,
            lighthouse_addr=address,
            replica_id=str(rank),
            hostname=LOOPBACK,
            heartbeat_interval=timedelta(milliseconds=settings.heartbeat_interval_ms),
            init_sync=False,  # Every replica builds its model from the same seed.
        )
        self.model = torchft.DistributedDataParallel(self.manager, model)
        self.optimizer = torchft.Optimizer(self.manager, optimizer)
