"""raymesh's paths and the machine's limit, which share two members and their tensors."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from raymesh._bench.limits import PlainSocket, copy_rounds
from raymesh._bench.payloads import Payload, TensorHolder
from raymesh._bench.timing import TransferPath
from raymesh._member.context import context
from raymesh.errors import ConfigError, TransportError
from raymesh.transport._messaging.negotiation import Route

if TYPE_CHECKING:
    from raymesh._driver.group import Group

AUTO = "auto"

_PROBE, _REPLY = "probe", "reply"


class BenchMember(TensorHolder):
    """Rank 0 sends, and rank 1 receives."""

    def __init__(self) -> None:
        import torch

        self._probe = torch.zeros(1)
        self._copies: list[Any] = []

    def prepare(self, payload: Payload, for_memcpy: bool) -> None:
        sender = context().rank == 0
        self.load(payload, sender)
        if sender and for_memcpy:
            self._copies = [tensor.numpy() for tensor in payload.allocate()]

    async def route(self) -> Route:
        return await context().route(1)

    async def send_probe(self, transport: str) -> str | None:
        """Why this transport can't be forced. If it can, a message waits for `receive_probe`."""
        try:
            await context().send(self._probe, to=1, tag=_PROBE, transport=transport)
        except (ConfigError, TransportError) as error:
            return str(error)
        return None

    async def receive_probe(self) -> None:
        await context().recv(0, tag=_PROBE)

    async def transfer(self, transport: str | None, rounds: int) -> list[float]:
        me = context()
        value = self.tensors[0] if len(self.tensors) == 1 else self.tensors
        times = []
        if me.rank == 0:
            await me.recv(1, tag=_REPLY)
            for _ in range(rounds):
                start = time.perf_counter()
                await me.send(value, to=1, transport=transport)
                await me.recv(1, tag=_REPLY)
                times.append(time.perf_counter() - start)
        else:
            await me.send(None, to=0, tag=_REPLY)
            for _ in range(rounds):
                await me.recv(0, into=value)
                await me.send(None, to=0, tag=_REPLY)
        return times

    def copy(self, rounds: int) -> list[float]:
        return copy_rounds(self.arrays, self._copies, rounds)

    def listen(self) -> tuple[str, int]:
        self._socket = PlainSocket(context().address)
        return self._socket.address

    def connect(self, receiver: tuple[str, int]) -> None:
        if context().rank == 0:
            self._socket.connect(receiver)
        else:
            self._socket.accept()

    def stream(self, rounds: int) -> list[float]:
        if context().rank == 0:
            return self._socket.send_rounds(self.arrays, rounds)
        self._socket.receive_rounds(self.arrays, rounds)
        return []

    def has_nixl(self) -> bool:
        return importlib.util.find_spec("nixl") is not None


class MemberPair:
    """Two members. `unusable` maps each of `transports` that can't join them to the reason."""

    def __init__(self, group: "Group", transports: Sequence[str]) -> None:
        self._group = group
        self.nodes = (group[0].node_id, group[1].node_id)
        self.has_nixl = all(group.call(BenchMember.has_nixl).result())
        self.unusable: dict[str, str] = {}
        self._one_node = self.nodes[0] == self.nodes[1]
        self._paths = [self._limit()]

        route = group[0].call(BenchMember.route).result()
        for name in transports:
            if name == AUTO:
                self._add(AUTO, None, f"{route.transport}: {route.reason}")
            elif problem := group[0].call(BenchMember.send_probe, name).result():
                against = route.rejected.get(name, "")  # Shorter, where it is the same cause.
                self.unusable[name] = against if against and against in problem else problem
            else:
                group[1].call(BenchMember.receive_probe).result()
                against = route.rejected.get(name, "")
                self._add(name, name, f"forced; not chosen: {against}" if against else "forced")

    def load(self, payload: Payload) -> list[TransferPath]:
        self._group.call(BenchMember.prepare, payload, self._one_node).result()
        return self._paths

    def _add(self, name: str, transport: str | None, reason: str) -> None:
        run = partial(self._run, BenchMember.transfer, transport)
        self._paths.append(
            TransferPath(name, "raymesh", reason, run, partial(self._arrives_intact, run))
        )

    def _limit(self) -> TransferPath:
        if self._one_node:
            reason = "in the sender, on all cores unless the tensors are small"
            return TransferPath("memcpy", "limit", reason, self._copy, None)
        receiver = self._group.call(BenchMember.listen).result()[1]
        self._group.call(BenchMember.connect, receiver).result()
        run = partial(self._run, BenchMember.stream)
        reason = "one blocking TCP connection"
        return TransferPath("socket", "limit", reason, run, partial(self._arrives_intact, run))

    def _copy(self, rounds: int) -> list[float]:
        times: list[float] = self._group[0].call(BenchMember.copy, rounds).result()
        return times

    def _run(self, method: Callable[..., Any], *args: Any) -> list[float]:
        times: list[float] = self._group.call(method, *args).result()[0]
        return times

    def _arrives_intact(self, run: Callable[[int], list[float]]) -> bool:
        self._group[1].call(BenchMember.clear).result()
        run(1)
        sent, arrived = self._group.call(BenchMember.checksum).result()
        return bool(sent == arrived)
