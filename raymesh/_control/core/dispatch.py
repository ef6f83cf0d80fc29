"""Acts on a message from a link, if its sender is one that may send it."""

from typing import Any

from raymesh import _messages as messages
from raymesh._control.core import adoption, guests, leases, members, ports
from raymesh._control.core.events import DriverMissing, Received
from raymesh._control.core.instructions import CheckPort, CloseLink, Respond
from raymesh._control.core.records import DriverRecord, GuestRecord, MemberRecord
from raymesh._control.core.state import CoordinatorState
from raymesh._messages.guests import GuestArrival, GuestLeft, Invite, StillHere
from raymesh._publishing import requests
from raymesh._publishing.protocol import Holding
from raymesh._queues.protocol import Borrowed, GiveBack, Inherit, Relist, ToLoans, ToMatcher
from raymesh.errors import RaymeshError
from raymesh.transport._messaging.negotiation import negotiate
from raymesh.transport._net.address import Address

_LATER: Any = object()
"""Stands for an answer that a later step gives, or that has been given already."""


def on_received(state: CoordinatorState, event: Received) -> None:
    sender, message, ticket = event
    state.suspect_ticket = ticket
    try:
        if member := state.members.get(sender):
            outcome = _from_member(state, member, message, ticket)
        elif driver := state.drivers.get(sender):
            outcome = _from_driver(state, driver, message, ticket)
        elif guest := state.guests.get(sender):
            outcome = _from_guest(state, guest, message, ticket)
        elif unplaced := state.learning.unplaced.get(sender):
            state.suspect = unplaced.arrival.lease
            if isinstance(message, messages.Returned | Relist):
                unplaced.address = unplaced.address._replace(rank=message.rank)
            outcome = _from_client(state, unplaced.address, message, ticket)
        else:
            outcome = _from_stranger(state, sender, message, ticket)
    except RaymeshError as error:
        outcome = error.with_traceback(None)
    if ticket is not None and outcome is not _LATER:
        state.answer(ticket, outcome)
    state.suspect = state.suspect_ticket = None


def on_link_broken(state: CoordinatorState, sender: str, reason: str) -> None:
    """Ray tells of a death with a better reason, but slowly if the whole node has died."""
    if guest := state.guests.get(sender):
        guests.lose(state, guest, reason)
    elif member := state.members.get(sender):
        state.emit(CheckPort(member.address, member.node.facts.id))
    elif sender in state.drivers:
        leases.on_driver_missing(state, DriverMissing(sender, 0))  # Unless Ray watches it.
    elif sender not in state.learning.unplaced:
        state.emit(CloseLink(sender, reason))


def _from_stranger(state: CoordinatorState, sender: str, message: Any, ticket: int | None) -> Any:
    match message:
        case messages.MemberArrival() if message.facts.address.id == sender:
            state.suspect = message.lease
            members.join(state, message)
            return messages.Loss(dict(state.losses))
        case GuestArrival() if (
            message.address.id == sender and sender not in state.losses and ticket is not None
        ):
            guests.arrive(state, ticket, message)
            return _LATER
        case messages.HeldLeases():
            state.emit(CloseLink(sender, "its mesh was closed, or it was found dead"))
    raise RaymeshError("this process has left the mesh, or was given up as lost")


def _from_driver(
    state: CoordinatorState, driver: DriverRecord, message: Any, ticket: int | None
) -> Any:
    match message:
        case messages.Renewal():
            leases.renew(state, driver, message)
        case messages.Loss(reasons, planned):
            for member in [each for each in reasons if each in state.members]:
                members.lose(state, [state.members[member]], reasons[member], planned=planned)
        case messages.NewGeneration():
            state.suspect = message.lease
            members.enter_generation(state, message)
        case messages.LeaseRequest():
            state.suspect = message.lease
            granted = leases.request(state, driver, message)
            adoption.refuse_if_blamed(state, granted)
            return granted.seniority
        case messages.HeldLeases():
            if driver.id in state.learning.absent:
                adoption.adopt(state, driver, message)
        case messages.CancelLease(lease) if ticket is not None:
            state.suspect = lease
            leases.remove(state, lease, "its group was closed")
            state.emit(Respond(ticket, None, after_clean_up=True))
            return _LATER
        case messages.Detach() if ticket is not None:
            leases.remove_driver(state, driver, "its mesh was closed")
            state.emit(Respond(ticket, state.closing, after_clean_up=True))
            return _LATER
        case messages.HandOver(leavers):
            state.directory.evacuate([each for each in leavers if each in state.members], ticket)
            return _LATER
        case messages.GetActivity(key):
            had_rendezvous = key in state.members and state.members[key].had_rendezvous
            is_unknown = key in state.learning.absent or key in state.learning.absent_lanes
            return messages.MemberActivity(had_rendezvous, is_unknown or state.queues.has_puts(key))
        case messages.DriverListening(address, port):
            driver.address, driver.service_port = address, port
            leases.note_driver(state, driver)
        case Invite():
            return guests.invite(state, driver, message)
        case ToLoans():
            state.queues.handle_run(driver.id, message)
        case _:  # It has the puts of those that left, and publishes the large arguments of calls.
            return _from_client(state, driver.address or Address(driver.id, "", 0), message, ticket)
    return None


def _from_member(
    state: CoordinatorState, member: MemberRecord, message: Any, ticket: int | None
) -> Any:
    state.suspect = member.arrival.lease
    match message:
        case messages.MemberReady():
            members.on_ready(state, member)
        case messages.Returned():
            _on_returned(state, member.address.id, message)
        case messages.MemberArrival():  # The last life's answer has been lost.
            return messages.Loss(dict(state.losses))
        case messages.EnteredRendezvous():
            if not member.had_rendezvous:
                member.had_rendezvous = True
                members.note(state, member)
        case messages.FindPorts(keys) if ticket is not None:
            ports.find(state, ticket, member.block.lease, keys)
            return _LATER
        case _:
            return _from_rank(state, member, message, ticket)
    return None


def _from_guest(
    state: CoordinatorState, guest: GuestRecord, message: Any, ticket: int | None
) -> Any:
    """raymesh didn't start this process, so its mistakes end only its own membership."""
    guest.heard_at = state.now
    if isinstance(message, StillHere):
        return None
    if isinstance(message, GuestLeft) and ticket is not None:
        guests.leave(state, guest, ticket)
        return _LATER
    if guest.ticket is None and isinstance(message, GuestArrival) and message == guest.arrival:
        return guests.admission(guest.invitation)  # The last life's answer has been lost.
    try:
        _check_claims(guest, message)
        if isinstance(message, Relist | requests.KeyHoldings) and not state.life:
            raise ValueError("no report is due")
        return _from_rank(state, guest, message, ticket)
    except RaymeshError:
        raise
    except Exception as error:
        reason = f"it sent a {type(message).__name__} that makes no sense ({error!r:.200})"
        guests.lose(state, guest, reason)
        raise RaymeshError(reason) from None


def _check_claims(guest: GuestRecord, message: Any) -> None:
    """A guest speaks only for itself on its own host, or for every rank of its generation."""
    named = [guest.address.id]
    is_sound = guest.ticket is None and not isinstance(message, Inherit | Borrowed | GiveBack)
    match message:
        case requests.Announce(parts=parts):
            named = [part.holding.holder.id for part in parts]
            is_sound &= len(parts) == len(message.layouts)
            is_sound &= message.owners <= set(range(len(parts)))
            is_sound &= all(part.holding.holder.group == guest.address.group for part in parts)
        case Relist(repeated=repeated):
            for each in repeated:
                _check_claims(guest, each)
        case requests.KeyHoldings(copies=copies, reads=reads):
            for request in [each.request for each in copies] + [each.request for each in reads]:
                _check_claims(guest, request)
        case requests.Locate():
            named = list(message.readers)
        case (
            requests.AddShares(keeper=holder, host=host)
            | requests.BeginCopy(holding=Holding(holder, host))
            | requests.EndTakeover(holding=Holding(holder, host))
        ):
            is_sound &= holder._replace(port=guest.address.port) == guest.address
            is_sound &= host == guest.arrival.memory_domain
    if named != [guest.address.id]:
        is_sound &= named == [each.address.id for each in guest.invitation.ranks]
    if not is_sound:
        raise PermissionError("it claims what isn't its own")


def _from_rank(
    state: CoordinatorState, client: MemberRecord | GuestRecord, message: Any, ticket: int | None
) -> Any:
    if isinstance(message, messages.Traffic):
        client.routes = message.routes
    elif isinstance(message, messages.WaitedFor):
        client.waited_for = message
    else:
        return _from_client(state, client.address, message, ticket)
    return None


def _from_client(state: CoordinatorState, client: Address, message: Any, ticket: int | None) -> Any:
    if isinstance(message, ToMatcher):
        state.queues.handle(client, message)
        if isinstance(message, Relist) and not state.learning.is_over:
            state.learning.absent_lanes.pop(client.id, None)
            state.learning.reported_lanes.add(client.id)
    elif isinstance(message, requests.Request):
        state.directory.handle(ticket, client.id, message)
        return _LATER
    elif isinstance(message, messages.Negotiate):
        return negotiate(message.case)
    elif isinstance(message, messages.Returned):
        _on_returned(state, client.id, message)
    else:
        raise TypeError(f"{client} has sent {type(message).__name__}")
    return None


def _on_returned(state: CoordinatorState, client: str, returned: messages.Returned) -> None:
    learning = state.learning
    learning.absent.pop(client, None)
    if returned.uses_queues and not (learning.is_over or client in learning.reported_lanes):
        learning.absent_lanes[client] = None
    if not state.losses:
        return
    planned = {key: why for key, why in state.losses.items() if key in state.planned_losses}
    others = {key: why for key, why in state.losses.items() if key not in planned}
    for missed in (messages.Loss(planned, planned=True), messages.Loss(others)):
        if missed.reasons:
            state.post(client, missed)
