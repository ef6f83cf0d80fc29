"""What the workers reply to `Engine`. It passes through vLLM as JSON."""

from typing import Any, NamedTuple

from raymesh.errors import CapacityError, ConfigError, MemberLostError, RaymeshError, TransportError

METHOD = "raymesh_request"
"""The method of vLLM's workers that takes every request."""

_KINDS = {kind.__name__: kind for kind in (ConfigError, CapacityError, TransportError)}


class WorkerFailure(NamedTuple):
    kind: str
    text: str
    group: str = ""
    rank: int = -1

    @staticmethod
    def of(error: BaseException) -> "WorkerFailure":
        if isinstance(error, MemberLostError):
            return WorkerFailure("MemberLostError", str(error), error.group, error.rank)
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
        return WorkerFailure(kind, str(error) if isinstance(error, RaymeshError) else repr(error))

    def error(self) -> RaymeshError:
        if self.kind == "MemberLostError":
            return MemberLostError(self.text, self.group, self.rank)
        return _KINDS.get(self.kind, RaymeshError)(self.text)


class Reply(NamedTuple):
    is_pending: bool = False
    failure: WorkerFailure | None = None
    version: int = 0
    must_join: bool = False
    """Whether the workers' group has broken, or has never formed."""
    has_written: bool = False
    """Whether a write that has failed may have changed the weights."""
    owes_resume: bool = False
    """Whether an earlier update has paused the engine, and hasn't got as far as resuming it."""
    is_halted: bool = False
    """Whether an earlier write has left the weights half-written."""

    @staticmethod
    def read(fields: dict[str, Any]) -> "Reply":
        failure = fields["failure"] and WorkerFailure(*fields["failure"])
        return Reply(**fields)._replace(failure=failure)

    def write(self) -> dict[str, Any]:
        return self._asdict() | {"failure": self.failure and list(self.failure)}


def combined(replies: list[Reply]) -> Reply:
    """The reply of the whole engine."""
    return Reply(
        is_pending=any(each.is_pending for each in replies),
        failure=next((each.failure for each in replies if each.failure), None),
        version=replies[0].version,
        must_join=any(each.must_join for each in replies),
        has_written=any(each.has_written for each in replies),
        owes_resume=any(each.owes_resume for each in replies),
        is_halted=any(each.is_halted for each in replies),
    )
