"""An exception in a member, on its way to the caller."""

import contextlib
import re
import traceback
from pathlib import Path

from ray import cloudpickle

from raymesh._messages import Failure
from raymesh.errors import ConfigError, MemberError, MemberLostError, RaymeshError, TransportError
from raymesh.transport._facade import Address

_RUNNER = str(Path(__file__).with_name("call_runner.py"))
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
class _MemberConfigError(MemberError, ConfigError):
    pass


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
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == _RUNNER:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(error)).strip()
    wrapped = kind(
        f"{address} raised {summary}{advice(summary)}",
        address.group,
        address.rank,
        trace,
    )
    try:
        return Failure(wrapped, cloudpickle.dumps(error))
    except Exception:
        return Failure(wrapped)


def restore_error(failure: Failure) -> RaymeshError:
    if failure.pickled_cause is not None and isinstance(failure.error, MemberError):
        with contextlib.suppress(Exception):  # Its class may not exist here.
            failure.error.cause = cloudpickle.loads(failure.pickled_cause)
    return failure.error
