"""The errors that raymesh raises. All of them survive pickling."""

from typing import Any

from raymesh._public_names import public

__all__ = [
    "CapacityError",
    "ConfigError",
    "MemberError",
    "MemberLostError",
    "RaymeshError",
    "TransportError",
]


@public
class RaymeshError(Exception):
    """The base of every raymesh error."""


@public
class ConfigError(RaymeshError, ValueError):
    """An argument, a setting or an input can't work as given."""


@public
class CapacityError(RaymeshError):
    """The cluster didn't provide a group's minimum in time."""


@public
class TransportError(RaymeshError):
    """A transfer failed although both members are alive."""


@public
class MemberError(RaymeshError):
    """User code raised in a member.

    `remote_traceback` is the member's traceback, and `cause` the exception itself where its class
    exists here.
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
        self.cause = self.__cause__ = cause

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        vars(self).update(state or {})
        self.__cause__ = self.cause

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.remote_traceback}".rstrip()


@public
class MemberLostError(RaymeshError):
    """A member's process or node is gone."""

    def __init__(self, message: str, group: str = "", rank: int = -1) -> None:
        super().__init__(message)
        self.group = group
        self.rank = rank
