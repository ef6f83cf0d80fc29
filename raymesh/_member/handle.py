"""The user's handle on a member."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from raymesh._future import Future
from raymesh._member.callee import Callee, callee_of, is_lost
from raymesh._messages import MemberFacts
from raymesh._public_names import public
from raymesh.transport._net.address import Address

T = TypeVar("T")


@public
class Member:
    """One member of a group. It can be pickled, and stays valid across generations."""

    def __init__(self, facts: MemberFacts, callee: Callee | None = None) -> None:
        self._facts = facts
        self._callee = callee or callee_of(facts)

    @property
    def rank(self) -> int:
        """Its rank in the generation that this handle came from."""
        return self._facts.address.rank

    @property
    def node_id(self) -> str:
        return self._facts.node_id

    @property
    def pid(self) -> int:
        return self._facts.pid

    @overload
    def call(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Future[T]: ...

    @overload
    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]: ...

    @overload
    def call(self, fn: str, /, *args: Any, **kwargs: Any) -> Future[Any]: ...

    def call(self, fn: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call `fn(instance, *args, **kwargs)`, or the method of that name, on this member."""
        return self._callee.call(self._callee.pack(fn, args, kwargs))[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and other._facts.address.id == self._facts.address.id

    def __hash__(self) -> int:
        return hash(self._facts.address.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self._facts,)

    def __repr__(self) -> str:
        address = self._facts.address
        state = ", lost" if is_lost(address.id) else ""
        return f"<Member: {address}, pid {self.pid} on {address.host}{state}>"


def address_of(member: Member) -> Address:
    """A function, because a property of `Member` would be public."""
    return member._facts.address  # noqa: SLF001
