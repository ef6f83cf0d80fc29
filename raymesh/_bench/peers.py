"""Ray's own ways to move tensors, each tuned, and each in actors of its own.

Direct Transport and the zero-copy switch both change how a whole process serializes tensors.
"""

import os
import socket
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import ray

from raymesh._bench.payloads import Payload, TensorHolder
from raymesh._bench.timing import PeerFailed, TransferPath, time_rounds

if TYPE_CHECKING:
    import torch

_TIMEOUT = 300.0


class _RayStore(TensorHolder):
    """Passes the value as an argument: small ones ride the call, large ones the store."""

    reason = "torch's own pickling, then copy_"

    def run(self, receiver: Any, rounds: int) -> list[float]:
        return time_rounds(lambda: self._one_round(receiver), rounds)

    def _one_round(self, receiver: Any) -> None:
        ray.get(receiver.take.remote(self.tensors))

    def take(self, tensors: "list[torch.Tensor]") -> None:
        for own, arrived in zip(self.tensors, tensors, strict=True):
            own.copy_(arrived)

    def touch_store(self, receiver: Any, nbytes: int) -> None:
        """Ray frees objects late, so even small ones would keep landing on untouched pages."""
        ray.get(receiver.read.remote(np.zeros(nbytes, dtype=np.uint8)))

    def read(self, array: Any) -> None:
        array[::4096].sum()


class _RayZeroCopy(_RayStore):
    reason = "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=1, then copy_"

    def __init__(self) -> None:
        warnings.simplefilter("ignore")  # The tensors are read-only, and are only read.


class _RayNumpy(_RayStore):
    reason = "NumPy views made once, then copyto"

    def _one_round(self, receiver: Any) -> None:
        ray.get(receiver.take.remote(self.arrays))

    def take(self, arrays: list[Any]) -> None:
        for own, arrived in zip(self.arrays, arrays, strict=True):
            np.copyto(own, arrived)


class _RayGloo(_RayStore):
    reason = "Direct Transport, then copy_; timed by the group's creator"

    def __init__(self) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(ray.util.get_node_ip_address()))

    @ray.method(tensor_transport="gloo")
    def give(self) -> "list[torch.Tensor]":
        return self.tensors


class _GlooGroupCreator:
    """Only the process that made a collective group can start its transfers."""

    def __init__(self, sender: Any, receiver: Any) -> None:
        from ray.experimental.collective import create_collective_group

        self._sender = sender
        self._group = create_collective_group([sender, receiver], backend="gloo")

    def run(self, receiver: Any, rounds: int) -> list[float]:
        give = self._sender.give
        return time_rounds(lambda: ray.get(receiver.take.remote(give.remote())), rounds)


class _RayNixl(_RayStore):
    reason = "Direct Transport, pre-registered, with target buffers and large TCP segments"

    def __init__(self) -> None:
        # Beyond what Ray's docs advise: UCX's default of 8 KB halves the speed between nodes.
        os.environ.setdefault("UCX_TCP_TX_SEG_SIZE", "256K")
        os.environ.setdefault("UCX_TCP_RX_SEG_SIZE", "256K")

    def load(self, payload: Payload, sender: bool) -> None:
        for tensor in getattr(self, "tensors", ()):
            ray.experimental.deregister_nixl_memory(tensor)
        super().load(payload, sender)
        for tensor in self.tensors:
            ray.experimental.register_nixl_memory(tensor)

    def _one_round(self, receiver: Any) -> None:
        ray.get(receiver.take.remote([ray.put(self.tensors, _tensor_transport="nixl")]))

    def take(self, refs: list[Any]) -> None:
        ray.experimental.set_target_for_ref(refs[0], self.tensors)
        ray.get(refs[0])


PEERS: dict[str, type[_RayStore]] = {
    "ray-store": _RayStore,
    "ray-zero-copy": _RayZeroCopy,
    "ray-numpy": _RayNumpy,
    "ray-gloo": _RayGloo,
    "ray-nixl": _RayNixl,
}


def interface_of(address: str) -> str:
    return next(
        name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == address
    )


class PeerPair:
    """A sender and a receiver for one of `PEERS`, on the given nodes."""

    def __init__(self, name: str, nodes: tuple[str, str]) -> None:
        cls = PEERS[name]
        options: dict[str, Any] = {}
        if cls in (_RayGloo, _RayNixl):
            options["enable_tensor_transport"] = True
        if cls is _RayZeroCopy:
            options["runtime_env"] = {"env_vars": {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}}
        self._sender, self._receiver = (_actor(cls, node, **options).remote() for node in nodes)
        self._timer = self._sender
        if cls is _RayGloo:
            self._timer = _actor(_GlooGroupCreator, nodes[0]).remote(self._sender, self._receiver)
        self._path = TransferPath(name, "ray", cls.reason, self._run, self._arrives_intact)
        self._untouched = 0 if cls in (_RayGloo, _RayNixl) else _usable_store(nodes)

    def load(self, payload: Payload) -> list[TransferPath]:
        if self._untouched:
            self._get(self._sender.touch_store.remote(self._receiver, self._untouched))
            self._untouched = 0
        self._get(
            [self._sender.load.remote(payload, True), self._receiver.load.remote(payload, False)]
        )
        return [self._path]

    def close(self) -> None:
        for actor in (self._timer, self._sender, self._receiver):
            ray.kill(actor)

    def _run(self, rounds: int) -> list[float]:
        times: list[float] = self._get(self._timer.run.remote(self._receiver, rounds))
        return times

    def _arrives_intact(self) -> bool:
        self._get(self._receiver.clear.remote())
        self._run(1)
        sent, arrived = self._get(
            [self._sender.checksum.remote(), self._receiver.checksum.remote()]
        )
        return bool(sent == arrived)

    def _get(self, refs: Any) -> Any:
        try:
            return ray.get(refs, timeout=_TIMEOUT)
        except ray.exceptions.RayError as error:
            self.close()
            last_line = str(error).strip().rpartition("\n")[2]
            raise PeerFailed(self, f"{self._path.name} failed: {last_line}") from error


def _usable_store(nodes: tuple[str, str]) -> int:
    sizes = [n["Resources"]["object_store_memory"] for n in ray.nodes() if n["NodeID"] in nodes]
    return int(min(0.9 * min(sizes), 2**31))


def _actor(cls: type, node: str, **options: Any) -> Any:
    # Task events feed the dashboard, and cost every call a little.
    options |= {"enable_task_events": False, "label_selector": {"ray.io/node-id": node}}
    return ray.remote(num_cpus=0, **options)(cls)
