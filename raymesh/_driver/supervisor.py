"""A group through all of its generations: fills the offered slots, and applies changes."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable

import anyio

from raymesh import _messages as messages
from raymesh._accelerators import check_bindings
from raymesh._driver.group import LOSS_PATIENCE, Group, first_cause, roll_call
from raymesh._driver.member_actor import Recipe, Seat
from raymesh._driver.session import Session
from raymesh._future import waiting
from raymesh._tasks import background
from raymesh.errors import CapacityError, ConfigError, MemberLostError, RaymeshError

_MAX_FAILED_STARTS = 3


class Crew:
    def __init__(self, session: Session, recipe: Recipe) -> None:
        self.session = session
        self.name, self.scale = recipe.group, recipe.scale
        self.log = session.log.bind(group=self.name)
        self.group: Group | None = None
        self.seats: list[Seat] = []
        """The current generation's, in rank order."""
        self.safe_points = 0
        self.failure: RaymeshError | None = None
        self._recipe = recipe
        self._lease = secrets.token_hex(8)
        self._offer = messages.Offer(self._lease, (), None)
        self._joiners: list[Seat] = []
        self._join_error: RaymeshError | None = None
        self._failed_starts = 0
        self._generation = 0
        self._changed = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None

    async def start(self) -> Group:
        self.session.tenants[self._lease] = self
        try:
            scale = self.scale._plain()
            request = messages.LeaseRequest(self._lease, self.session.id, self.name, scale)
            await self.session.coordinator.ask("request_lease", request)
            await self._until(self._all_open)
            self.seats, self._joiners = self._in_rank_order(self._joiners), []
            self._check_bindings(self.seats)
            roster = self._roster(self.seats, self._generation)
            await self.session.coordinator.ask("enter_generation", roster)
            with waiting("its members' __init__", self.log):
                await self._construct_all(roster)
        except BaseException:
            await self.close()
            raise
        return self._become(self.seats, roster)

    async def refresh(self, after: RaymeshError | None = None, *, restart: bool = False) -> Group:
        """The next generation. `after` is a failure that may have left members stuck.

        A `restart` always makes one, and needs every member's plain thread.
        """
        async with self._refreshing:
            self.pass_safe_point()
            settled, force = False, restart
            if self.failure is None and not restart:
                await roll_call(self.seats, LOSS_PATIENCE)
            while True:
                self._raise_pending_error()
                assert self.group is not None
                if not (force or after or self.wants_change()):
                    return self.group
                cause = after or next((seat.error() for seat in self.seats if seat.lost), None)
                if cause is not None and not settled:
                    await self._settle(cause, sparing=self.scale._spares_the_busy and not restart)
                    settled = True
                await self._until(self._is_viable)
                # Shielded, since members that have moved on can't move back.
                if group := await asyncio.shield(background(self._advance())):
                    return group
                force = True

    def pass_safe_point(self) -> None:
        self.safe_points += 1

    def wants_change(self) -> bool:
        return self._join_error is not None or self._next_seats() != self.seats

    def on_offer(self, offer: messages.Offer) -> None:
        if offer.waiting_for and offer.waiting_for != self._offer.waiting_for:
            self.log.warning("waiting for capacity", reason=offer.waiting_for)
        self._offer = offer
        self._reconcile()

    def on_loss(self, loss: messages.Loss) -> None:
        for seat in self.seats + self._joiners:
            if reason := loss.reasons.get(seat.address.id):
                seat.lose(reason, planned=loss.planned)

    async def close(self, failure: RaymeshError | None = None) -> None:
        if self._closing is None:
            self.failure = failure or RaymeshError(f"group {self.name!r} is closed")
            self._closing = background(self._close(failure))
        await asyncio.shield(self._closing)

    async def _close(self, failure: RaymeshError | None) -> None:
        seats = self.seats + self._joiners
        for seat in seats:
            seat.lose("its group was closed", planned=True, failure=failure)
        self._changed.set()
        if self.session.connected:
            with contextlib.suppress(RaymeshError), anyio.move_on_after(5):
                await self.session.coordinator.ask("cancel_lease", self._lease)
            if seats:
                await asyncio.wait([seat.ended for seat in seats], timeout=3)
        self.session.tenants.pop(self._lease, None)

    def _reconcile(self) -> None:
        """Start a joiner in each empty slot, and drop those whose slot was taken back."""
        self._changed.set()
        if self.failure is not None or self.session.failure is not None:
            return
        slots = self._offer.slots + self._offer.standby
        offered = {slot.id for slot in slots}
        unwanted = [seat for seat in self._joiners if seat.slot.id not in offered]
        self._joiners = [seat for seat in self._joiners if not seat.lost and seat not in unwanted]
        for seat in unwanted:
            seat.lose("its resources were taken back", planned=True)
        if self._join_error is not None or (self.seats and self.group is None):
            return
        taken = {seat.slot.id for seat in self.seats + self._joiners if not seat.lost}
        for slot in slots:
            if slot.id not in taken:
                try:
                    seat = Seat(self.session, self._recipe, slot, self._reconcile_soon)
                except (TypeError, ValueError) as error:
                    self._join_error = ConfigError(f"Ray refuses a member's options: {error}")
                    return
                self._joiners.append(seat)
                background(self._join(seat))

    def _reconcile_soon(self) -> None:
        self.session.loop.call_soon(self._reconcile)

    async def _join(self, seat: Seat) -> None:
        try:
            await seat.open(self._lease)
            if self.group is not None:
                # The place that it would have if everybody who is starting now were admitted.
                opened = [each for each in self._joiners if each.address.port and each is not seat]
                seats = [each for each in [*self.seats, *opened] if not each.lost] + [seat]
                self._check_bindings(seats)
                await seat.construct(self._roster(seats, self._generation + 1))
            self._failed_starts = 0
        except MemberLostError as error:
            self._failed_starts += not seat.planned_loss
            if self._failed_starts >= _MAX_FAILED_STARTS * self.scale._max:
                self._join_error = MemberLostError(
                    f"members of group {self.name!r} keep dying as they start. The last: {error}",
                    self.name,
                    error.rank,
                )
        except RaymeshError as error:
            self._join_error = error
            seat.lose("it failed to start", planned=True)
        self._changed.set()

    async def _construct_all(self, roster: messages.Roster) -> None:
        constructions = [background(seat.construct(roster)) for seat in self.seats]
        try:
            await asyncio.gather(*constructions)
        except RaymeshError as error:
            raise await first_cause(error, self.seats, patience=LOSS_PATIENCE) from None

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

    def _all_open(self) -> bool:
        opened = [seat for seat in self._joiners if seat.address.port and not seat.lost]
        return len(opened) == len(self._offer.slots) >= self.scale.min

    def _next_seats(self) -> list[Seat]:
        offered = {slot.id for slot in self._offer.slots}
        ready = self.seats + self._in_rank_order(self._joiners)
        seats = [seat for seat in ready if seat.ready and not seat.lost and seat.slot.id in offered]
        if self.scale.tpu is None:
            return seats
        filled = Counter(seat.slot.block for seat in seats)
        return [
            seat
            for seat in seats
            if seat in self.seats or filled[seat.slot.block] == self.scale._step
        ]

    def _is_viable(self) -> bool:
        size = len(self._next_seats())
        return size >= self.scale.min and size % self.scale._step == 0

    async def _settle(self, cause: RaymeshError, *, sparing: bool) -> None:
        async def is_spared(seat: Seat) -> bool:
            answer = asyncio.ensure_future(seat.ask("spare", cause))
            await asyncio.wait([answer], timeout=limit)
            # One that holds its GIL can't say, but the coordinator saw its meetings.
            if not answer.done() and await self.session.coordinator.ask("has_met", seat.address.id):
                answer.cancel()
                return False
            with waiting(f"{seat.address}, which holds its GIL", self.log):
                return bool(await answer)

        async def settle(seat: Seat) -> None:
            with contextlib.suppress(MemberLostError):
                if sparing and await is_spared(seat):
                    return
            with contextlib.suppress(MemberLostError), anyio.move_on_after(limit) as scope:
                await seat.ask("settle", cause)
            if scope.cancelled_caught:
                self.log.warning("replacing a stuck member", rank=seat.address.rank, after=limit)
                seat.lose(f"it stayed stuck for {limit:g} s after a failure")

        limit = max(self.scale.stuck_timeout, 0.1)
        await asyncio.gather(*(settle(seat) for seat in self.seats if not seat.lost))

    async def _advance(self) -> Group | None:
        """`None` if a member was lost on the way."""
        assert self.group is not None
        await self.group._retire(patience=self.scale.stuck_timeout)
        if not self._is_viable():
            return None
        seats = self._next_seats()
        for seat in self.seats:
            if seat not in seats:
                seat.lose("its group shrank", planned=True)
        self.seats = seats
        self._joiners = [seat for seat in self._joiners if seat not in seats]
        self._generation += 1
        roster = self._roster(seats, self._generation)
        with waiting(f"its members to enter generation {self._generation}", self.log):
            entries = [seat.ask("enter_generation", roster) for seat in seats]
            await self.session.coordinator.ask("enter_generation", roster)
            await asyncio.gather(*entries, return_exceptions=True)
        return None if any(seat.lost for seat in seats) else self._become(seats, roster)

    def _become(self, seats: list[Seat], roster: messages.Roster) -> Group:
        members = list(map(Seat.member, seats, roster.addresses))
        self.group = Group(self, roster.generation, members, seats)
        self.log.info("generation", generation=roster.generation, size=len(seats))
        self._reconcile()
        return self.group

    def _roster(self, seats: list[Seat], generation: int) -> messages.Roster:
        addresses = tuple(seat.address._replace(rank=rank) for rank, seat in enumerate(seats))
        node_ids = tuple(seat.slot.node_id for seat in seats)
        return messages.Roster(self._lease, generation, addresses, node_ids)

    def _in_rank_order(self, seats: Iterable[Seat]) -> list[Seat]:
        """Members of one node, and hosts of one slice, get neighbouring ranks."""
        place = {slot.id: index for index, slot in enumerate(self._offer.slots)}
        ordered = sorted(seats, key=lambda seat: place.get(seat.slot.id, 0))
        nodes = list(dict.fromkeys(seat.slot.node_id for seat in ordered))
        first = {node_id: index for index, node_id in enumerate(nodes)}
        return sorted(ordered, key=lambda seat: first[seat.slot.node_id])

    def _check_bindings(self, seats: list[Seat]) -> None:
        bindings = [
            (rank, seat.slot.node_id, seat.facts.binding) for rank, seat in enumerate(seats)
        ]
        check_bindings(bindings, gpus=self.scale.gpus, tpus=self.scale._bundle.get("TPU", 0))
