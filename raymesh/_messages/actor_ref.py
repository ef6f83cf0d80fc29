"""A Ray actor handle whose calls mypy can check."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar

if TYPE_CHECKING:
    from ray import ObjectRef

Api = TypeVar("Api")
P = ParamSpec("P")
T = TypeVar("T")

Method: TypeAlias = Callable[Concatenate[Api, P], Coroutine[Any, Any, T]]
"""A method of one of the protocols in `api`, such as `MemberApi.ping`."""


@dataclass(frozen=True)
class ActorRef(Generic[Api]):
    handle: Any

    def submit(
        self, method: Method[Api, P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> "ObjectRef[T]":
        """One attempt."""
        answer: ObjectRef[T] = getattr(self.handle, method.__name__).remote(*args, **kwargs)
        return answer
