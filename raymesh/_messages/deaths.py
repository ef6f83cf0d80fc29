"""Which of Ray's errors tell of an actor's death, and the cause that they give."""

import re
import textwrap

from ray import exceptions

from raymesh._link import coordinator_died
from raymesh._messages import PROCESS_ENDED
from raymesh._redaction import without_secrets
from raymesh.errors import RaymeshError

_DEATHS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.ActorUnschedulableError,
)

_PREAMBLE = re.compile(
    rf"{re.escape(exceptions.ActorDiedError.BASE_ERROR_MSG)}"
    r"|^\t(class_name|actor_id|pid|name|namespace|ip): .*"
    r"|The actor is dead because its worker process has died\..*Worker exit detail:",
    re.MULTILINE,
)
# After these come Ray's guesses, its ids, and its tables, which quote other processes' arguments.
_APPENDIX = re.compile(r"Some common causes include|Placement group id:|Object store memory usage")
_LONGEST = 600


def is_death(error: BaseException | None) -> bool:
    """A method that raises another actor's death has not died itself."""
    return isinstance(error, _DEATHS) and not isinstance(error, exceptions.RayTaskError)


def rays_cause(error: BaseException | None) -> str:
    """A remark in brackets to append to the news of a death. It is empty if Ray gives no cause."""
    if error is None or isinstance(error, exceptions.ActorUnavailableError):
        return ""
    cause = _PREAMBLE.sub("", _APPENDIX.split(str(error))[0])
    cause = textwrap.shorten(without_secrets(cause), _LONGEST).rstrip(".")
    return f" (Ray says: {cause})" if cause else ""


def why_ended(error: BaseException | None) -> str:
    """The reason for the loss of a member whose call failed with `error`."""
    return PROCESS_ENDED + rays_cause(error)


def coordinator_error(mesh: str, error: BaseException) -> RaymeshError:
    """For a call to the coordinator's actor that has failed with Ray's `error`."""
    if isinstance(error, exceptions.RayTaskError):
        return RaymeshError(f"the coordinator failed: {error}")
    return coordinator_died(mesh, rays_cause(error))
