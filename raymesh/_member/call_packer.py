"""Checks a call's function, and packs it with its arguments."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._member import payloads
from raymesh._member.call_runner import check_method, refuse_generator
from raymesh.errors import ConfigError


class PackedCall(NamedTuple):
    """A call, packed once for however many members."""

    name: str
    payload: Any
    shared: str = ""
    """Tells a call to a whole group from that group's others."""
    items: list[Any] | None = None
    """For `map`, each packed. The answer is then an `ItemBatch`'s, which stays packed."""
    map_id: str = ""


class CallPacker:
    def __init__(self, cls: type | None) -> None:
        """Only a member's own driver knows its class."""
        self._cls = cls
        self._methods: dict[str, Any] = {}
        """The class's own methods that have been checked, by name."""

    def pack(
        self,
        fn: Callable[..., Any] | str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shared: str,
        freeze: payloads.Freeze | None,
    ) -> PackedCall:
        name, target = self._target_of(fn)
        try:
            return PackedCall(name, payloads.pack_call(target, args, kwargs, freeze), shared)
        except Exception as error:
            raise ConfigError(f"{name}() or its arguments can't be sent: {error}") from error

    def _target_of(self, fn: Callable[..., Any] | str) -> tuple[str, Callable[..., Any] | str]:
        """Its name, and what is sent. A method goes by name, or it would be pickled each time."""
        if isinstance(fn, str):
            name = str.__str__(fn)
            if self._cls is not None and name not in self._methods:
                check_method(self._cls, name)
                self._methods[name] = None
            return name, name
        if not callable(fn):
            raise ConfigError(
                f"call takes a method such as Worker.step, its name or a function, not {fn!r}"
            )
        name = getattr(fn, "__name__", "")
        if self._methods.get(name) is not fn:
            refuse_generator(fn)
            is_own = inspect.getattr_static(self._cls, name, None) is fn
            if not (is_own and hasattr(type(fn), "__get__")):
                return name, fn
            self._methods[name] = fn
        return name, name
