"""The errors that raymesh raises. All of them survive pickling."""

__all__ = [
    "CapacityError",
    "ConfigError",
    "MemberError",
    "MemberLostError",
    "RaymeshError",
    "TransportError",
]


class RaymeshError(Exception):
    """The base of every raymesh error."""


class ConfigError(RaymeshError, ValueError):
    """An argument, a setting or an input can't work as given."""


class CapacityError(RaymeshError):
    """The cluster didn't provide a group's minimum in time."""


class TransportError(RaymeshError):
    """A transfer failed although both members are alive."""


class MemberError(RaymeshError):
    """User code raised in a member.

    `remote_traceback` is the member's traceback, and `cause` the exception itself where it could
    be pickled.
    """

    def __init__(
        self,
        message: str,
        group: str = "",
        rank: int = -1,
        remote_traceback: str = "",
        cause: BaseException | None = None,
    ) -> None:
        super().__init__(message)
        self.group = group
        self.rank = rank
        self.remote_traceback = remote_traceback
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.remote_traceback}".rstrip()


class MemberLostError(RaymeshError):
    """A member's process or node is gone."""

    def __init__(self, message: str, group: str = "", rank: int = -1) -> None:
        super().__init__(message)
        self.group = group
        self.rank = rank
