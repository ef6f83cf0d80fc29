"""Finds this process's device meshes, of which torch keeps no list."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

_MAKERS = ("__init__", "__setstate__")

_was_watched = False
_has_none = False


def device_meshes() -> list[Any]:
    """Searching the heap takes a tenth of a recovery, so a process without DTensors skips it."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DeviceMesh", None)
    return [] if kind is None or _has_none else _instances(kind)


def watch_for_the_first() -> None:
    """Any optimizer imports DTensor's module, so that import doesn't show that there is a mesh.

    The class gets its own methods back as soon as a mesh is made or unpickled.
    """
    global _was_watched, _has_none
    if _was_watched:
        return
    _was_watched = True
    from torch.distributed.device_mesh import DeviceMesh

    originals = {name: vars(DeviceMesh).get(name) for name in _MAKERS}

    def noting(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def note(*args: Any, **kwargs: Any) -> None:
            global _has_none
            _has_none = False
            for name, method in originals.items():
                setattr(DeviceMesh, name, method)
            original(*args, **kwargs)

        return note

    if all(originals.values()) and not _instances(DeviceMesh):
        _has_none = True
        for name in _MAKERS:
            setattr(DeviceMesh, name, noting(getattr(DeviceMesh, name)))


def _instances(kind: type) -> list[Any]:
    return [each for each in gc.get_referrers(kind) if type(each) is kind]
