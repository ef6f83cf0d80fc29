"""A group call's large arguments as a published value, which hosts relay and members share."""

import secrets
import weakref

from raymesh._event_loop import on_loop
from raymesh._future import Future, ignore_failure
from raymesh._publishing.service import PublishingService
from raymesh._values.serialize import Serialized, size_of

_SMALLEST = 1024 * 1024
_LEAST_SAVED = 64 * 1024 * 1024
"""The bytes that the driver's link must be spared, to pay for new pages and a plan on each host."""


class PublishedArguments:
    """They stay published for as long as this is referenced."""

    def __init__(self, publishing: PublishingService, serialized: Serialized) -> None:
        # A key serves once, so that a cancelled call can't fetch a later one's arguments.
        self.key = f"arguments of call {secrets.token_hex(8)}"
        self.listed = ignore_failure(publishing.publish(self.key, serialized, transient=True))
        ending = publishing.endpoint.loop, _unpublish, publishing, self.key, self.listed
        weakref.finalize(self, on_loop, *ending).atexit = False


def is_worth_publishing(serialized: Serialized, elsewhere: int) -> bool:
    """For this many members on other hosts than the driver's."""
    nbytes = size_of(serialized)
    return nbytes >= _SMALLEST and nbytes * (elsewhere - 1) >= _LEAST_SAVED


def _unpublish(publishing: PublishingService, key: str, listed: Future[int]) -> None:
    listed.add_done_callback(lambda _: ignore_failure(publishing.unpublish(key)))
