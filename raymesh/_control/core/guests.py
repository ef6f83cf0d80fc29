"""Guests: their invitations, their generations and their loss. Nothing here ends a process."""

from collections.abc import Mapping
from typing import Any

from raymesh import _messages as messages
from raymesh._control.core.instructions import CloseLink, OpenLink, PostToAll
from raymesh._control.core.records import DriverRecord, GuestRecord, Invitation
from raymesh._control.core.state import CoordinatorState
from raymesh._group.roster import Roster
from raymesh._messages.guests import Admission, GuestArrival, InvitationTerms, Invite
from raymesh.errors import ConfigError, MemberLostError

_BEAT = 0.2
"""As a share of `node_timeout`."""
_BATCH_SECONDS = messages.EXPLANATION_SECONDS / 2


def invite(state: CoordinatorState, driver: DriverRecord, asked: Invite) -> InvitationTerms:
    known = state.invitations.get(asked.group)
    if state.has_group(asked.group) or (known and known.driver is not driver):
        raise ConfigError(f"this mesh already has a group named {asked.group!r}")
    if known is None:
        beat = state.settings.node_timeout * _BEAT
        terms = InvitationTerms(asked.id, asked.group, asked.size, beat)
        known = state.invitations[asked.group] = Invitation(terms, driver)
        _note(state, known)
    if known.terms.size != asked.size:
        raise ConfigError(
            f"group {asked.group!r} was invited with size={known.terms.size}. "
            f"Choose another name for a group of {asked.size}."
        )
    return known.terms


def arrive(state: CoordinatorState, ticket: int, arrival: GuestArrival) -> None:
    address = arrival.address
    invitation = state.invitations.get(address.group)
    if invitation is None or invitation.terms.id != arrival.invitation:
        raise ConfigError(
            f"the ticket for group {address.group!r} has expired, since the driver that made it "
            "has closed its mesh. Get a new one from mesh.invite()."
        )
    size = invitation.terms.size
    if not 0 <= address.rank < size:
        raise ConfigError(f"group {address.group!r} has ranks 0 to {size - 1}, not {address.rank}")
    is_whole = invitation.live == size
    rival = invitation.ranks[address.rank] if is_whole else invitation.waiting.get(address.rank)
    if rival is not None:
        raise ConfigError(
            f"{address} has already joined, as pid {rival.arrival.pid} on {rival.address.host}. "
            "Give each process its own rank, or have that one leave() first."
        )
    guest = GuestRecord(arrival, address, invitation, ticket, heard_at=state.now)
    state.guests[address.id] = invitation.waiting[address.rank] = guest
    state.emit(OpenLink(address.id, is_guest=True))
    check(state, guest)
    if len(invitation.waiting) == size:
        _begin_generation(state, invitation)


def admission(invitation: Invitation) -> Admission:
    ranks = invitation.ranks
    roster = Roster(
        invitation.generation,
        addresses=tuple([guest.address for guest in ranks]),
        service_ports=tuple([guest.arrival.service_port for guest in ranks]),
        node_ids=tuple([guest.arrival.memory_domain for guest in ranks]),
    )
    return Admission(roster, invitation.driver.address)


def restore(state: CoordinatorState, notes: Mapping[str, Mapping[Any, Any]]) -> None:
    """Those that still waited to be admitted ask again."""
    for terms, driver, generation, arrivals in notes["invitation"].values():
        invitation = Invitation(terms, state.drivers[driver], generation)
        state.invitations[terms.group] = invitation
        for arrival in arrivals:
            key = arrival.address.id
            guest = GuestRecord(arrival, arrival.address, invitation, None, heard_at=state.now)
            invitation.ranks.append(guest)
            if key in notes["guest"]:
                state.guests[key] = guest
                invitation.live += 1
                state.emit(OpenLink(key, True, guest.address._replace(port=arrival.service_port)))
                check(state, guest)
            else:
                guest.lost, guest.has_left = notes["loss"].get(key, ("it has left", True))


def leave(state: CoordinatorState, guest: GuestRecord, ticket: int) -> None:
    invitation = guest.invitation
    ranks = range(invitation.terms.size if guest.ticket is not None else 0)
    state.answer(ticket, [rank for rank in ranks if rank not in invitation.waiting])
    lose(state, guest, "it has left", planned=True)


def check(state: CoordinatorState, guest: GuestRecord) -> None:
    deadline = guest.heard_at + state.settings.node_timeout * (1 + _BEAT / 2)
    if guest.address.id in state.departed:
        state.emit(PostToAll(messages.Loss(state.departed, planned=True)))
        state.departed = {}
    elif guest.lost is None and state.now < deadline:
        state.check_by(guest, deadline)
    elif guest.lost is None:
        lose(state, guest, f"it was silent for {state.now - guest.heard_at:.0f} s")


def lose(
    state: CoordinatorState, guest: GuestRecord, reason: str, *, planned: bool = False
) -> None:
    address = guest.address
    invitation = guest.invitation
    guest.lost = reason
    guest.has_left = planned
    del state.guests[address.id]
    state.emit(CloseLink(address.id, reason))
    if guest.ticket is not None:
        del invitation.waiting[address.rank]
        error = MemberLostError(f"{address} couldn't join: {reason}", address.group, address.rank)
        state.answer(guest.ticket, error)
        return  # Nobody else has heard of it.
    state.note_loss(address.id, reason, planned=planned)
    state.note("guest", address.id, None)
    loss = messages.Loss({address.id: reason}, planned)
    if planned:
        # Guests may come and go often, so all but their own group hear of them in batches.
        for other in invitation.ranks:
            state.post(other.address.id, loss)
        state.departed[address.id] = reason
        state.check_by(guest, state.now + _BATCH_SECONDS)
    else:
        state.record(address.group, "lose", f"{guest.label}: {reason}")
        state.emit(PostToAll(loss))
    state.queues.on_lost(address.id)
    state.directory.on_lost(address, reason, shrinking=False)
    invitation.live -= 1
    if not invitation.live:
        state.directory.on_closed(address.group, reason)


def withdraw_invitations(state: CoordinatorState, driver: DriverRecord, reason: str) -> None:
    for invitation in [each for each in state.invitations.values() if each.driver is driver]:
        del state.invitations[invitation.terms.group]
        state.note("invitation", invitation.terms.group, None)
        for guest in [*invitation.waiting.values(), *invitation.ranks]:
            if guest.lost is None:
                lose(state, guest, reason, planned=True)


def _begin_generation(state: CoordinatorState, invitation: Invitation) -> None:
    invitation.generation += 1
    for earlier in invitation.ranks:
        if earlier.lost is None:
            reason = f"its group went on to generation {invitation.generation}"
            lose(state, earlier, reason, planned=True)
    ranks = [guest for _, guest in sorted(invitation.waiting.items())]
    invitation.ranks = ranks
    invitation.live = len(ranks)
    invitation.waiting = {}
    _note(state, invitation)
    admitted = admission(invitation)
    for guest in ranks:
        assert guest.ticket is not None
        state.note("guest", guest.address.id, True)
        state.answer(guest.ticket, admitted)
        guest.ticket = None


def _note(state: CoordinatorState, invitation: Invitation) -> None:
    arrivals = tuple([guest.arrival for guest in invitation.ranks])
    noted = invitation.terms, invitation.driver.id, invitation.generation, arrivals
    state.note("invitation", invitation.terms.group, noted)
