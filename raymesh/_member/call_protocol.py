"""The messages of calls, between the service loops of a *caller* and a member.

A caller numbers what it asks of a member, and the member acts in that order. A `CancelCall` has
the number of the call that it ends, and stands in for that call if it never comes.
"""

from typing import Any, NamedTuple

IN_FRAME, AS_MESSAGE, PUBLISHED, THROUGH_RAY = range(4)
"""The ways for a payload: in its record, as a message behind that, under a key, or on request."""


class StartCall(NamedTuple):
    """Caller to member. Answered by a `CallAnswer`."""

    caller: str
    number: int
    shared: str
    """Tells a call to a whole group from that group's others."""
    map_id: str
    way: int
    payload: Any
    """The function and its arguments. For `map`, a list of that and then the items."""


class CallAnswer(NamedTuple):
    """Member to caller. A second one says that the first one's message won't come."""

    caller: str
    number: int
    way: int
    payload: Any
    """The result or a `Failure`. For `map`, what an `ItemBatch` gives."""


class CancelCall(NamedTuple):
    """Caller to member. No answer."""

    caller: str
    number: int


class AbandonCall(NamedTuple):
    """Driver to member: a group call has failed, or without an error it was cancelled."""

    caller: str
    number: int
    shared: str
    pickled_error: bytes | None


class RecallBatch(NamedTuple):
    """Driver to member. Answered by what `ItemBatch.recall` gives, or `None` if it isn't there."""

    caller: str
    number: int
    batch: int


def tag_of(record: StartCall | CallAnswer) -> tuple[Any, ...]:
    """That of the message which has its payload."""
    return type(record).__name__, record.caller, record.number
