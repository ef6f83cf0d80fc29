"""What a rank tells the driver of the state that it commits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from raymesh._collector import collector_paused
from raymesh._commits.bystander import join_as_bystander
from raymesh._commits.orders import CommitPart
from raymesh._commits.parts import SMALL, describe_part
from raymesh._memory.addresses import bare_view
from raymesh._memory.segments import Segment
from raymesh._state.state import State, saved_form
from raymesh._values.capture import fill_snapshot, plan_snapshot
from raymesh._values.layout import Layout
from raymesh._values.packed import PackedValue, parts_around_own
from raymesh._values.samples import digest_leaves
from raymesh.errors import ConfigError


class Described(NamedTuple):
    part: CommitPart
    layout: Layout
    packed: PackedValue

    def samples(self, *, of_pieces: bool) -> bytes:
        """Ranks rarely hold the same piece, so those are sampled only when the driver asks."""
        places = self.layout.outline.places.values()
        leaves = {
            place.leaf
            for place in places
            if not place.is_per_rank and (of_pieces or not place.region)
        }
        return digest_leaves(self.packed, leaves)

    def small_snapshot(self) -> bytes | None:
        """One that can travel in a report, and so spares the driver asking for it."""
        if self.part.size > SMALL or any(self.packed.regions):
            return None
        segment = Segment(self.part.size, is_shared=False)
        fill_snapshot(segment, self.packed, plan_snapshot(self.packed, self.layout), 1)
        return bytes(bare_view(segment.start, self.part.size))


class Describer:
    def __init__(self, split: Callable[..., PackedValue]) -> None:
        self._split = split
        self._checked = ""
        """The digest of the last layout whose state was unpickled on trial."""

    def __call__(self, state: Any) -> Described:
        """Raises for a state that couldn't be restored."""
        with collector_paused():
            packed = self._split(saved_form(state) if isinstance(state, State) else state)
            part, described = describe_part(packed)
            if part.layout.digest != self._checked:
                _check_unpickling(packed)
                self._checked = part.layout.digest
        return Described(part, described.layout, packed)


def _check_unpickling(packed: PackedValue) -> None:
    try:
        join_as_bystander(packed.head[0], parts_around_own(packed.leaves))
    except Exception as error:
        raise ConfigError(
            f"the state could never be restored, since unpickling it raises {error!r}"
        ) from error
