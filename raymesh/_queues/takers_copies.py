"""A taker's copies of its loans. Each is a put of its own, which is in no line as yet."""

import itertools
from typing import Any

from raymesh._future import FINISHED, Future, ignore_failure
from raymesh._queues.inheritance import Inheritance
from raymesh._queues.producer import PendingPut, Producer
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address


class TakersCopies:
    def __init__(
        self,
        local: LocalState,
        numbers: "itertools.count[int]",
        producer: Producer,
        inheritance: Inheritance,
    ) -> None:
        self._local = local
        self._numbers = numbers
        self._producer = producer
        self._inheritance = inheritance

    def make(self, queue: str, value: Any) -> PendingPut | None:
        """A value may unpickle to something that can't be pickled. Its producer still has it."""
        try:
            frozen = self._local.freezer.freeze(self._local.split(value, message=True))
        except Exception as error:
            self._local.log.warning("a taker has no copy of a value", queue=queue, error=str(error))
            return None
        outcome: Future[None] = ignore_failure(Future())
        return PendingPut(queue, next(self._numbers), frozen, outcome, is_copy=True)

    def keep(self, copy: PendingPut, keeper: Address | None) -> Future[None]:
        """Ends when the copy is with `keeper`, or else stays here."""
        self._producer.start(copy, None)
        return FINISHED if keeper is None else self._inheritance.move(copy, keeper)


def size_of(copy: PendingPut | None) -> int:
    if copy is None:
        return 0
    packed = copy.packed
    return len(packed.head[0]) + packed.manifest.nbytes + sum(map(len, packed.buffers))
