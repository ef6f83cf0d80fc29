"""A group through all of its generations: fills the offered slots, and applies changes."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import anyio

from raymesh import _messages as messages
from raymesh._accelerators import check_bindings
from raymesh._driver.departures import see_off
from raymesh._driver.generation import Generation
from raymesh._driver.member_actor import (
    LOSS_TIMEOUT,
    MemberActor,
    MemberSpec,
    first_cause,
    ping_members,
)
from raymesh._driver.session import Session
from raymesh._driver.stuck import may_continue, silent, stays_stuck
from raymesh._event_loop import on_loop
from raymesh._future import FINISHED, Future, all_of, shield, until_ended, waiting
from raymesh._group.roster import Roster
from raymesh._messages.api import MemberApi
from raymesh._scaling.scale import (
    DoubledSlice,
    bundle_of,
    max_size,
    plain_scale,
    size_step,
)
from raymesh._tasks import TaskOwner
from raymesh.errors import CapacityError, ConfigError, MemberLostError, RaymeshError

_MAX_FAILED_STARTS = 3
_LEAVING_SECONDS = 5.0
"""The end of the grace period, in which a member that is still there hands its values over."""


class HeldState(Protocol):
    """A state that lives in the members, and must not go with those that the group lets go."""

    metrics: dict[str, float | str]
    """The last commit's, as `status` shows them."""

    def status(self) -> tuple[int, float] | None: ...
    async def before_close(self) -> None: ...
    def on_change(self) -> None: ...
    def dispensable(self, actors: Sequence[MemberActor]) -> list[MemberActor]: ...
    async def hand_over(self, stayers: Sequence[MemberActor]) -> None: ...


class GroupSupervisor:
    def __init__(self, session: Session, spec: MemberSpec, held: HeldState | None = None) -> None:
        self.session = session
        self.name, self.scale = spec.group, spec.scale
        self.log = session.log.bind(group=self.name)
        self._current: Generation | None = None
        self.actors: list[MemberActor] = []
        """The current generation's, in rank order."""
        self.safe_points = 0
        self.failure: RaymeshError | None = None
        self._spec = spec
        self.held = held
        self._lease = secrets.token_hex(8)
        self._offer = messages.SlotOffer(self._lease, (), None)
        self._joiners: list[MemberActor] = []
        self._notices: dict[MemberActor, Future[None]] = {}
        """Maps each member whose slot was taken back to the task that ends it in time."""
        self._join_error: RaymeshError | None = None
        self._failed_starts = 0
        self._number = 0
        self._changed = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._tasks = TaskOwner(session.loop, self._on_task_error)
        self._advancing: Future[Any] = FINISHED
        self._closing: Future[None] | None = None
        self.refreshes: set[Future[Any]] = set()
        """Those that the user has started, and that haven't ended."""
        self.followers: set[Callable[[], None]] = set()
        """Each is called on the loop after a refresh, and when the group closes."""

    @property
    def current(self) -> Generation:
        assert self._current is not None
        return self._current

    @property
    def has_started(self) -> bool:
        return self._current is not None

    def note_refresh(self, refresh: Future[Any]) -> None:
        def on_end(_: object) -> None:
            self.refreshes.discard(refresh)
            on_loop(self.session.loop, self._tell_followers)

        self.refreshes.add(refresh)
        refresh.add_done_callback(on_end)

    def _tell_followers(self) -> None:
        for follower in list(self.followers):
            follower()

    async def start(self) -> Generation:
        self.session.lease_holders[self._lease] = self
        try:
            scale = plain_scale(self.scale)
            request = messages.LeaseRequest(self._lease, self.name, scale)
            await self.session.link.request(request)
            await self._until(self._all_open)
            self.actors, self._joiners = self._in_rank_order(self._joiners), []
            self._check_bindings(self.actors)
            roster = self._roster(self.actors, self._number)
            await self.session.link.request(messages.NewGeneration(self._lease, roster))
            with waiting("its members' __init__", self.log):
                await self._construct_all(roster)
        except BaseException:
            await self.close()
            raise
        return self._make_current(self.actors, roster)

    async def refresh(
        self, after: RaymeshError | None = None, *, restart: bool = False
    ) -> Generation:
        """The next generation. `after` is a failure that may have left members stuck.

        A `restart` always makes one, and needs every member's plain thread.
        """
        async with self._refreshing:
            self.pass_safe_point()
            await until_ended([self._advancing])  # That of a refresh that was cancelled.
            checked = False
            if self.failure is None and not restart:
                await ping_members(self.actors, LOSS_TIMEOUT)
            while True:
                self._raise_pending_error()
                assert self._current is not None
                after = after or self._current.group_error
                if not (restart or after or self._current.replaced or self.wants_change()):
                    return self._current
                cause = after or next((actor.error() for actor in self.actors if actor.lost), None)
                if cause is not None and not checked:
                    await self._replace_stuck(cause, keep_busy=not restart)
                    checked = True
                await self._until(lambda: self._is_viable() and self._has_replacements())
                # Shielded, since members that have moved on can't move back.
                self._advancing = advancing = self._tasks.start(self._advance())
                if generation := await shield(advancing):
                    return generation

    def pass_safe_point(self) -> None:
        self.safe_points += 1

    def wants_change(self) -> bool:
        return self._join_error is not None or self._next_actors() != self.actors

    def stayers(self) -> tuple[list[MemberActor], list[MemberActor]]:
        """The members that will stay, and all of them."""
        staying = self._next_actors()
        if not self._offer.draining:  # Otherwise joiners may be all that outlasts the notice.
            staying = [*filter(set(self.actors).__contains__, staying)]
        return staying, self.actors

    def last_commit(self) -> tuple[int, float] | None:
        return self.held.status() if self.held else None

    def last_metrics(self) -> dict[str, float | str]:
        return dict(self.held.metrics) if self.held else {}

    def on_offer(self, offer: messages.SlotOffer) -> None:
        if offer.waiting_for and offer.waiting_for != self._offer.waiting_for:
            self.log.warning("waiting for capacity", reason=offer.waiting_for)
        if isinstance(offer.tpu, DoubledSlice) and offer.tpu != self.scale.tpu:
            self.scale = dataclasses.replace(self.scale, tpu=offer.tpu)
            self._spec = dataclasses.replace(self._spec, scale=self.scale)
        self._offer = offer
        self._note_notices()
        self._reconcile()

    def on_loss(self, loss: messages.Loss) -> None:
        for actor in self.actors + self._joiners:
            if reason := loss.reasons.get(actor.address.id):
                actor.lose(reason, planned=loss.planned, by_coordinator=True)

    async def close(self, failure: RaymeshError | None = None) -> None:
        if self._closing is None:
            self.failure = failure or RaymeshError(f"group {self.name!r} is closed")
            # The session's, since it outlasts both the caller and this group's own tasks.
            self._closing = self.session.tasks.start(self._close(failure))
        await shield(self._closing)

    async def _close(self, failure: RaymeshError | None) -> None:
        if self.held is not None:
            await self.held.before_close()
        actors = self.actors + self._joiners
        if self.session.has_receivers:
            await see_off(actors, self.session, whole_group=True)
        for actor in actors:
            actor.lose("its group was closed", planned=True, failure=failure)
        self._changed.set()
        self._tell_followers()
        if self.session.connected:
            with contextlib.suppress(RaymeshError), anyio.move_on_after(5):
                await self.session.link.request(messages.CancelLease(self._lease))
            with anyio.move_on_after(3):
                await until_ended(actor.ended for actor in actors)
        self._tasks.close(self.failure)
        self.session.lease_holders.pop(self._lease, None)

    def _on_task_error(self, error: BaseException) -> None:
        # A RaymeshError is the coordinator's, and reaches whoever waits for the group.
        if not isinstance(error, RaymeshError):
            self.log.task_failed(error)

    def _reconcile(self) -> None:
        """Start a joiner in each empty slot, and drop those whose slot was taken back."""
        self._changed.set()
        if self.failure is not None or self.session.failure is not None:
            return
        if self.held is not None:
            self.held.on_change()
        slots = self._offer.slots + self._offer.standby
        offered = {slot.id for slot in slots}
        unwanted = [actor for actor in self._joiners if actor.slot.id not in offered]
        self._joiners = [
            actor for actor in self._joiners if not actor.lost and actor not in unwanted
        ]
        for actor in unwanted:
            actor.lose("its resources were taken back", planned=True)
        if self._join_error is not None or (self.actors and self._current is None):
            return
        taken = {actor.slot.id for actor in self.actors + self._joiners if not actor.lost}
        for slot in slots:
            if slot.id not in taken:
                try:
                    actor = MemberActor(
                        self.session, self._spec, slot, self._tasks, self._reconcile_soon
                    )
                except (TypeError, ValueError) as error:
                    self._join_error = ConfigError(f"Ray refuses a member's options: {error}")
                    return
                self._joiners.append(actor)
                self._tasks.start(self._join(actor))

    def _reconcile_soon(self) -> None:
        self.session.loop.call_soon(self._reconcile)

    async def _join(self, actor: MemberActor) -> None:
        try:
            await actor.open(self._lease)
            self._changed.set()
            if self._current is not None:
                # The place that it would have if everybody who is starting now were admitted.
                opened = [each for each in self._joiners if each.address.port and each is not actor]
                actors = [each for each in [*self.actors, *opened] if not each.lost] + [actor]
                self._check_bindings(actors)
                await actor.construct(self._roster(actors, self._number + 1))
            self._failed_starts = 0
            if self.held is not None and self._offer.draining:
                self.held.on_change()
        except MemberLostError as error:
            self._failed_starts += not actor.planned_loss
            if self._failed_starts >= _MAX_FAILED_STARTS * max_size(self.scale):
                self._join_error = MemberLostError(
                    f"members of group {self.name!r} keep dying as they start. The last: {error}",
                    self.name,
                    error.rank,
                )
        except RaymeshError as error:
            self._join_error = error
            actor.lose("it failed to start", planned=True)
        self._changed.set()

    async def _construct_all(self, roster: Roster) -> None:
        try:
            await all_of([self._tasks.launch(actor.construct(roster)) for actor in self.actors])
        except RaymeshError as error:
            first = await first_cause(error, self.actors, timeout=LOSS_TIMEOUT)
            raise first from first.__cause__

    def _raise_pending_error(self) -> None:
        if self.failure is not None:
            raise self.failure
        if (error := self._join_error) is not None:
            self._join_error, self._failed_starts = None, 0
            self._reconcile_soon()
            raise error

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait. The time-out runs only while the capacity is missing, not while members start."""
        short_since = None
        with waiting(f"{self.scale.min} members", self.log):
            while not condition():
                self._raise_pending_error()
                self._changed.clear()
                if len(self._offer.slots) >= self.scale.min:
                    short_since = None
                    await self._changed.wait()
                    continue
                short_since = short_since or time.monotonic()
                # A first answer takes a moment even from a cluster with room.
                timeout = self.scale.timeout + (0 if self._offer.waiting_for else 2)
                with anyio.move_on_after(short_since + timeout - time.monotonic()) as scope:
                    await self._changed.wait()
                if scope.cancelled_caught:
                    reason = self._offer.waiting_for or "other groups or actors hold the resources"
                    raise CapacityError(
                        f"group {self.name!r} didn't get its {self.scale.min} members in "
                        f"{self.scale.timeout:g} s: {reason}. Add nodes, or lower the Scale."
                    )

    def _open_in_slots(self) -> list[MemberActor]:
        offered = {slot.id for slot in self._offer.slots}
        opened = [each for each in self.actors + self._joiners if each.address.port]
        return [actor for actor in opened if not actor.lost and actor.slot.id in offered]

    def _all_open(self) -> bool:
        return len(self._open_in_slots()) == len(self._offer.slots) >= self.scale.min

    def _next_actors(self) -> list[MemberActor]:
        offered = {slot.id for slot in self._offer.slots}
        ready = self.actors + self._in_rank_order(self._joiners)
        actors = [
            actor for actor in ready if actor.ready and not actor.lost and actor.slot.id in offered
        ]
        if self.scale.tpu is None:
            return actors
        filled = Counter(actor.slot.block for actor in actors)
        return [
            actor
            for actor in actors
            if actor in self.actors or filled[actor.slot.block] == size_step(self.scale)
        ]

    def _is_viable(self) -> bool:
        size = len(self._next_actors())
        return size >= self.scale.min and size % size_step(self.scale) == 0

    def _has_replacements(self) -> bool:
        return len(self._next_actors()) >= self._offer.awaited

    @property
    def _stuck_timeout(self) -> float:
        return max(self.scale.stuck_timeout, 0.1)

    def _dispensable(self, actors: Sequence[MemberActor]) -> list[MemberActor]:
        return list(actors) if self.held is None else self.held.dispensable(actors)

    async def _replace_stuck(self, cause: RaymeshError, *, keep_busy: bool) -> None:
        async def check(actor: MemberActor) -> None:
            if keep_busy and await may_continue(actor, cause, limit, self.session, self.log):
                return
            if await stays_stuck(actor, cause, limit):
                stuck.append(actor)

        def replace(actors: Iterable[MemberActor]) -> None:
            for actor in [each for each in actors if not each.lost]:
                self.log.warning("replacing a stuck member", rank=actor.address.rank, after=limit)
                actor.lose(f"it stayed stuck for {limit:g} s after a failure")

        limit = self._stuck_timeout
        stuck: list[MemberActor] = []
        await all_of([self._tasks.launch(check(actor)) for actor in self.actors if not actor.lost])
        if self.held is not None and self.held.dispensable(stuck) != stuck:
            # In two waves, so that the first one's successors can copy from the second.
            replace(await silent(stuck, limit))
            replace(self.held.dispensable(stuck))
            if not all(actor.lost for actor in stuck):
                await self._until(self._all_open)
                others = [actor for actor in self._open_in_slots() if actor not in stuck]
                await self.held.hand_over(others)
        replace(stuck)

    async def _advance(self) -> Generation | None:
        """`None` if a member was lost on the way, or the offer has changed."""
        assert self._current is not None
        await self._current.retire(timeout=self.scale.stuck_timeout)
        if not self._is_viable():
            return None
        actors = self._next_actors()
        if leavers := [actor for actor in self.actors if not (actor.lost or actor in actors)]:
            await self._hand_over(leavers, actors)
            if actors != self._next_actors():
                return None
        await self._let_go(leavers, "its group shrank")
        self.actors = actors
        self._joiners = [actor for actor in self._joiners if actor not in actors]
        self._number += 1
        roster = self._roster(actors, self._number)
        with waiting(f"its members to enter generation {self._number}", self.log):
            entries = [actor.ask(MemberApi.enter_generation, roster) for actor in actors]
            await self.session.link.request(messages.NewGeneration(self._lease, roster))
            await until_ended(entries)
        for actor, entry in zip(actors, entries, strict=True):
            try:
                entry.result()
            except RaymeshError as error:
                if not actor.lost:  # It may have kept the last generation's state.
                    self.log.warning("replacing a member that failed to go on", error=str(error))
                    actor.lose(f"it failed to enter generation {self._number}")
        return None if any(actor.lost for actor in actors) else self._make_current(actors, roster)

    async def _let_go(self, leavers: list[MemberActor], reason: str) -> None:
        await see_off(leavers, self.session, whole_group=False)
        for actor in leavers:
            if not actor.lost:
                actor.lose(reason, planned=True)

    async def _leave_before_grace_ends(self, actor: MemberActor) -> None:
        """Without a safe point, the coordinator would end this member with all that it holds."""
        await anyio.sleep(self.scale.grace - min(self.scale.grace / 4, _LEAVING_SECONDS))
        reason = "another group took its resources after the grace period"
        await shield(self._tasks.start(self._let_go([actor], reason)))

    def _note_notices(self) -> None:
        offered = {slot.id for slot in self._offer.slots + self._offer.standby}
        on_notice = {actor for actor in self.actors if actor.slot.id not in offered}
        if self._offer.draining:  # The node's deadline applies then, and not the grace.
            on_notice.clear()
        for actor in self._notices.keys() - on_notice:
            self._notices.pop(actor).cancel()
        for actor in on_notice - self._notices.keys():
            self._notices[actor] = self._tasks.start(self._leave_before_grace_ends(actor))

    async def _hand_over(self, leavers: list[MemberActor], stayers: list[MemberActor]) -> None:
        if self.held is not None:
            await self.held.hand_over(stayers)
        if self._offer.draining:
            with waiting("published versions to move off a draining node", self.log):
                members = [actor.address.id for actor in leavers]
                await self.session.link.request(messages.HandOver(members))

    def _make_current(self, actors: list[MemberActor], roster: Roster) -> Generation:
        self._current = Generation(
            roster,
            actors,
            self.session,
            self._tasks,
            self.log,
            lambda: self.failure,
            self._stuck_timeout,
            self._dispensable,
        )
        self.log.info("generation", generation=roster.generation, size=len(actors))
        self._reconcile()
        self._tell_followers()
        return self._current

    def _roster(self, actors: list[MemberActor], generation: int) -> Roster:
        addresses = tuple(actor.address._replace(rank=rank) for rank, actor in enumerate(actors))
        service_ports = tuple(actor.facts.service_port for actor in actors)
        node_ids = tuple(actor.slot.node_id for actor in actors)
        return Roster(generation, addresses, service_ports, node_ids)

    def _in_rank_order(self, actors: Iterable[MemberActor]) -> list[MemberActor]:
        """Members of one node, and hosts of one slice, get neighbouring ranks."""
        place = {slot.id: index for index, slot in enumerate(self._offer.slots)}
        ordered = sorted(actors, key=lambda actor: place.get(actor.slot.id, 0))
        nodes = list(dict.fromkeys(actor.slot.node_id for actor in ordered))
        first = {node_id: index for index, node_id in enumerate(nodes)}
        return sorted(ordered, key=lambda actor: first[actor.slot.node_id])

    def _check_bindings(self, actors: list[MemberActor]) -> None:
        bindings = [
            (rank, actor.slot.node_id, actor.facts.binding) for rank, actor in enumerate(actors)
        ]
        check_bindings(bindings, gpus=self.scale.gpus, tpus=bundle_of(self.scale).get("TPU", 0))
