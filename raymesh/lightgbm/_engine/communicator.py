"""Collective operations among the ranks of one generation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from raymesh.lightgbm._engine.arrays import Array

if TYPE_CHECKING:
    from raymesh._member.context import Context

T = TypeVar("T")
AllGather = Callable[[Any], list[Any]]
_TAG = "raymesh.lightgbm"
_FEW = 4


class RankCommunicator:
    """Every rank must make the same calls in the same order."""

    def __init__(self, me: "Context") -> None:
        self.me = me
        self.rank = me.rank
        self.size = me.size

    def send_recv(self, outgoing: dict[int, Any], sources: Sequence[int]) -> list[Any]:
        """Sends and receives at once, so that a full inbox can't hold up both sides."""
        peers = [source for source in sources if source != self.rank]
        recvs = {source: self.me.recv(source, tag=_TAG) for source in peers}
        sends = [
            self.me.send(value, to, tag=_TAG) for to, value in outgoing.items() if to != self.rank
        ]
        try:
            for send in sends:
                send.result()
            return [recvs[at].result() if at in recvs else outgoing[at] for at in sources]
        except BaseException:
            for future in (*sends, *recvs.values()):
                if not future.cancel():
                    _retrieve(future)
            raise

    def all_to_all(self, outgoing: Sequence[T]) -> list[T]:
        """Gives each rank its item, and returns theirs for this one."""
        return self.send_recv(dict(enumerate(outgoing)), range(self.size))

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        return self.send_recv({0: value}, range(self.size) if self.rank == 0 else ())

    def broadcast(self, value: T) -> T:
        """Gives every rank the value of rank 0."""
        received: T = self.me.broadcast(value).result()
        return received

    def allgather(self, value: T) -> list[T]:
        return self.me.all_gather(value).result()

    def sum(self, value: Array) -> Array:
        """Among many ranks, rank 0 adds the values up, so that each rank gets only the sum."""
        value = np.asarray(value, np.float64)  # A rank without rows may have counted in integers.
        if self.size > _FEW:
            return np.asarray(self.broadcast(np.sum(self.gather(value), axis=0)))
        parts = self.allgather(value.tobytes())  # Bytes are the quickest to send.
        return np.asarray(np.sum([np.frombuffer(each).reshape(value.shape) for each in parts], 0))

    def split_by_hash(self, hashes: Array) -> list[Array]:
        """For each rank, the positions of the hashes that it is asked about."""
        owners = (hashes >> np.uint64(32)) % np.uint64(self.size)
        return [np.flatnonzero(owners == rank) for rank in range(self.size)]


def _retrieve(future: Any) -> None:
    """One loss fails many transfers, and only the first is worth reporting."""
    with suppress(Exception):
        future.result(timeout=0)
