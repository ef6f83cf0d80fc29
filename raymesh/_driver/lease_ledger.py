"""A driver's leases as the coordinator has granted them, for its report to the next life."""

from collections.abc import Sequence
from typing import Any

from raymesh import _messages as messages
from raymesh._link import Ledger
from raymesh._queues.protocol import Settle
from raymesh.transport._messaging.protocol import Question


class LeaseLedger(Ledger):
    """It lives on the link's loop, so that a report has all that the last life has said."""

    def __init__(self) -> None:
        self._held: dict[str, messages.HeldLease] = {}
        self._refused: set[str] = set()
        """A refusal may come before the answer to its request."""

    def on_answer(self, question: Question[Any], result: Any) -> None:
        match question:
            case messages.LeaseRequest(lease) if lease not in self._refused:
                offer = messages.SlotOffer(lease, (), None)
                self._held[lease] = messages.HeldLease(question, result, offer, None)
            case messages.NewGeneration(lease, roster) if lease in self._held:
                self._held[lease] = self._held[lease]._replace(roster=roster)
            case messages.CancelLease(lease):
                self._held.pop(lease, None)
                self._refused.discard(lease)

    def on_notice(self, notice: object) -> None:
        match notice:
            case messages.SlotOffer(lease) if lease in self._held:
                self._held[lease] = self._held[lease]._replace(offer=notice)
            case messages.Refusal(lease):
                self._held.pop(lease, None)
                self._refused.add(lease)

    def report(self, unread: Sequence[Any]) -> list[Any]:
        settlements = [each for each in unread if isinstance(each, Settle)]
        return [*settlements, messages.HeldLeases(tuple(self._held.values()))]
