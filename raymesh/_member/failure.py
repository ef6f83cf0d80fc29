"""An exception in a member, on its way to the caller."""

import contextlib
import copyreg
import re
import traceback
from pathlib import Path
from typing import Any

from ray import cloudpickle

from raymesh._messages import Failure
from raymesh._public_names import prints_as_its_base
from raymesh.errors import ConfigError, MemberError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._net.address import Address

_RUNNERS = {str(Path(__file__).with_name(name)) for name in ("call_runner.py", "item_batch.py")}
_ADVICE = {
    r"No module named '[^']+'": (
        "{} on its node: install it there, or ship your code with "
        "raymesh.start(runtime_env={{'working_dir': '.'}})"
    ),
    r"only works in main thread": (
        "a member's methods don't run on the main thread: install signal handlers in __init__"
    ),
    r"no running event loop": (
        "__init__ and plain methods run beside the member's loop: move this to an async method, "
        "or use asyncio.get_event_loop().create_task in the __init__ of a class that has one"
    ),
}


# A raymesh error that escapes user code can be caught in the driver under either name.
@prints_as_its_base
class _MemberConfigError(MemberError, ConfigError):
    pass


@prints_as_its_base
class _MemberTransportError(MemberError, TransportError):
    pass


def advice(error: object) -> str:
    """Errors come wrapped in several layers, so this goes by the text."""
    for pattern, text in _ADVICE.items():
        if found := re.search(pattern, str(error)):
            return f" ({text.format(found[0])})"
    return ""


def failure_of(error: BaseException, address: Address) -> Failure:
    if isinstance(error, MemberLostError):
        return Failure(MemberLostError(str(error), error.group, error.rank))
    kind = MemberError
    if isinstance(error, ConfigError | TransportError):
        kind = _MemberConfigError if isinstance(error, ConfigError) else _MemberTransportError
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename in _RUNNERS:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(error)).strip()
    wrapped = kind(
        f"{address} raised {summary}{advice(summary)}",
        address.group,
        address.rank,
        trace,
    )
    return Failure(wrapped, _pickled(error))


def restore_error(failure: Failure) -> RaymeshError:
    if failure.pickled_cause is not None and isinstance(failure.error, MemberError):
        with contextlib.suppress(Exception):  # Its class may not exist here.
            failure.error.cause = failure.error.__cause__ = cloudpickle.loads(failure.pickled_cause)
    return failure.error


def _pickled(error: BaseException) -> bytes | None:
    """Pickle calls the class with `args`, which many constructors don't take, or format again."""
    with contextlib.suppress(Exception):
        pickled: bytes = cloudpickle.dumps(error)
        copy = cloudpickle.loads(pickled)
        if type(copy) is type(error) and str(copy) == str(error):
            return pickled
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(_WithoutConstructor(error)))
    return None


class _WithoutConstructor:
    """Unpickles as the error. What can't travel of its arguments and attributes becomes a repr."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: _travelling(value) for name, value in vars(self._error).items()}
        return _rebuild, (type(self._error), tuple(map(_travelling, self._error.args)), state)


def _travelling(value: object) -> object:
    try:
        cloudpickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)
    return value


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    # So that it travels the same way again, inside a `MemberError`.
    copyreg.pickle(kind, lambda each: _WithoutConstructor(each).__reduce__())
    return error
