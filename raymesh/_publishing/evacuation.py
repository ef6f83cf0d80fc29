"""Has the parts of the newest versions copied off members whose nodes are about to go."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from raymesh._publishing.keys import KeyRecord
from raymesh._publishing.requests import EndTakeover, TakeOver


@dataclass
class _Takeovers:
    """Of one version. The next waits for them, so that quick versions don't pile up."""

    number: int
    running: dict[int, str] = field(default_factory=dict)
    """By part, the member that copies it."""
    failed: set[tuple[int, str]] = field(default_factory=set)


class Evacuation:
    def __init__(
        self, post: Callable[[str, TakeOver], None], staying: Callable[[str], Sequence[str]]
    ) -> None:
        """`staying` gives the members that a group is going to keep."""
        self.leaving: set[str] = set()
        self.handed_over: set[str] = set()
        """Those that may publish no more, or their newest version would go with them."""
        self._post, self._staying = post, staying
        self._takeovers: dict[KeyRecord, _Takeovers] = {}

    def start(self, key: KeyRecord) -> bool:
        """Returns whether it has to be called again."""
        version = None if key.transient else key.newest
        takeovers = self._takeovers.get(key)
        if takeovers and takeovers.running and not (version and version.number == takeovers.number):
            return True
        urgent = version.held_by(self.leaving) if version else []
        # A reader only stands in until the publisher's group has a member that stays.
        ranks = sorted({*urgent, *version.held_by(version.stand_ins)}) if version else []
        if version is None or not ranks:
            if takeovers and not takeovers.running:
                del self._takeovers[key]
            return False
        if takeovers is None or takeovers.number != version.number:
            takeovers = self._takeovers[key] = _Takeovers(version.number)
        if ranks := [rank for rank in ranks if rank not in takeovers.running]:
            own = [m for m in self._staying(version.publisher.group) if m not in self.leaving]
            readers = sorted(key.readers.keys() - self.leaving)
        for rank in ranks:
            in_turn = (
                members[(rank + step) % len(members)]
                for members in ((own, readers) if rank in urgent else (own,))
                for step in range(len(members))
            )
            if member := next((m for m in in_turn if (rank, m) not in takeovers.failed), None):
                takeovers.running[rank] = member
                key.users.add(member)
                self._post(member, TakeOver(key.name, version.number, rank, version.parts[rank]))
        return bool(urgent or takeovers.running)

    def end(self, key: KeyRecord, member: str, end: EndTakeover) -> bool:
        """Returns whether the copy is listed."""
        takeovers, version = self._takeovers.get(key), key.versions.get(end.number)
        running = takeovers.running if takeovers and takeovers.number == end.number else {}
        if takeovers and running.get(end.rank) == member:
            del running[end.rank]
            if end.holding is None:
                takeovers.failed.add((end.rank, member))
            elif version is not None:
                version.move(end.rank, end.holding)
        return version is not None and end.holding in version.places(end.rank)

    def is_busy_for(self, members: Collection[str]) -> bool:
        return any(
            takeovers.running and key.newest and key.newest.held_by(members)
            for key, takeovers in self._takeovers.items()
        )

    def on_lost(self, member: str) -> None:
        self.leaving.discard(member)
        self.handed_over.discard(member)
        for takeovers in self._takeovers.values():
            if member in takeovers.running.values():
                takeovers.running = {r: m for r, m in takeovers.running.items() if m != member}
