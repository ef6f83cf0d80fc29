"""The events that wait for each driver's and member's long poll."""

from dataclasses import dataclass, field

from raymesh._control.core import instructions
from raymesh._event_loop import Signal
from raymesh._messages import Event, SlotOffer


@dataclass(eq=False)
class _Posting:
    """A link in the chain of events for everybody, which each mailbox follows at its own pace."""

    following: "tuple[Event, _Posting] | None" = None


@dataclass(eq=False)
class _Mailbox:
    last_posting: _Posting
    events: list[Event] = field(default_factory=list)
    taken: int = 0
    """How many earlier events the recipient has confirmed."""
    sent: int = 0
    """How many it may have seen."""
    arrived: Signal = field(default_factory=Signal)
    confirmed: Signal = field(default_factory=Signal)

    def catch_up(self) -> None:
        while self.last_posting.following:
            event, self.last_posting = self.last_posting.following
            self.events.append(event)


class Mailboxes:
    def __init__(self) -> None:
        self._boxes: dict[str, _Mailbox] = {}
        self._polling: set[_Mailbox] = set()
        self._last_posting = _Posting()

    def carry_out(self, instruction: instructions.MailInstruction) -> None:
        match instruction:
            case instructions.Post(recipient, event):
                if box := self._boxes.get(recipient):
                    self._post(box, event)
            case instructions.PostToAll(event):
                self._last_posting.following = event, (posting := _Posting())
                self._last_posting = posting
                while self._polling:
                    self._polling.pop().arrived.fire()
            case instructions.OpenMailbox(recipient):
                self._boxes[recipient] = _Mailbox(self._last_posting)
            case instructions.CloseMailbox(recipient):
                box = self._boxes.pop(recipient)
                self._polling.discard(box)
                box.confirmed.fire()
                box.arrived.fire()

    async def collect(self, recipient: str, taken: int) -> list[Event] | None:
        """Wait for events. `None` says that the recipient no longer belongs to the mesh.

        Events stay until the next call counts them as taken, since an answer can be lost.
        """
        while box := self._boxes.get(recipient):
            box.catch_up()
            del box.events[: max(taken - box.taken, 0)]
            box.taken = max(taken, box.taken)
            box.confirmed.fire()
            if box.events:
                box.sent = box.taken + len(box.events)
                return list(box.events)
            self._polling.add(box)
            await box.arrived.wait()
        return None

    async def until_taken(self, recipient: str) -> None:
        """Until it has dealt with the events posted to it so far, or is gone."""
        if box := self._boxes.get(recipient):
            posted = box.taken + len(box.events)
            while recipient in self._boxes and box.taken < posted:
                await box.confirmed.wait()

    def _post(self, box: _Mailbox, event: Event) -> None:
        box.catch_up()
        if isinstance(event, SlotOffer):  # It says all that an earlier one does, and can be large.
            unsent = slice(box.sent - box.taken, None)
            box.events[unsent] = [
                each
                for each in box.events[unsent]
                if not (isinstance(each, SlotOffer) and each.lease == event.lease)
            ]
        box.events.append(event)
        box.arrived.fire()
