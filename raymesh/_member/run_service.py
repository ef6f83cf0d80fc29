"""Answers what the driver of a run asks this member at each attempt and each commit."""

from typing import Any

from raymesh._commits.service import CommitService
from raymesh._member.attempt import Attempt, RunInstance
from raymesh._member.state import MemberState
from raymesh._messages import commits
from raymesh.errors import TransportError


class RunService:
    """It runs on the service loop, since a call through Ray would cost a commit milliseconds."""

    def __init__(self, state: MemberState, instance: RunInstance, service: CommitService) -> None:
        self._state = state
        self._instance = instance
        self._service = service
        for kind in commits.RunQuestion.__subclasses__():
            state.client.service_endpoint.answer(kind, lambda _, asked: self.answer(asked))

    async def answer(self, asked: commits.RunQuestion[Any]) -> Any:
        state = self._state
        is_current = asked.generation == state.client.membership.position.generation
        attempt = state.attempt if is_current else None
        match asked:
            case commits.BeginAttempt(setup=setup) if is_current:
                self._service.keep_only(setup.keep)
                attempt = Attempt(state.client, self._service, setup, state.facts.node_id)
                state.attempt = self._instance.attempt = attempt
            case commits.GetReport(reply=reply):
                return await attempt.report(reply) if attempt else "raised"
            case commits.GetMetrics() if attempt:
                return attempt.commits.bulky_metrics
            case commits.GetTakenPart():
                if attempt is None:
                    return TransportError("the group has moved on since the commit")
                taken = await attempt.commits.taken
                # A snapshot that has waited for an aborted kernel holds garbage.
                return state.process_group.aborted_by or taken
            case commits.TellSafe(safe=safe) if attempt:
                attempt.commits.on_safe(safe)
        return None
