"""How a coordinator that has come back learns its state, and what waits until it has.

The notes say whose reports are due. A client that is frozen, or whose code holds the GIL, mustn't
stop the others. So they wait only for a moment, and a report that comes later still counts.
"""

import math
from collections.abc import Mapping
from typing import Any

from raymesh import _messages as messages
from raymesh._control.core import blocks, dispatch, guests, leases, members
from raymesh._control.core.events import BlocksFound, Received
from raymesh._control.core.instructions import (
    CloseLink,
    FindBlocks,
    KillMember,
    OpenLink,
    WatchMember,
)
from raymesh._control.core.records import DriverRecord, Learning, UnplacedMember
from raymesh._control.core.state import CoordinatorState
from raymesh._messages.guests import StillHere
from raymesh._publishing.requests import KeyHoldings, Request
from raymesh._queues.protocol import Relist, ToLoans, ToMatcher

_PATIENCE_SECONDS = 2.0
"""After the last report."""
_FIRST_DIAL_SECONDS = 60.0
"""For a driver that had attached, and has yet to open its link."""
_NEVER_HELD = ToMatcher | ToLoans | KeyHoldings | StillHere | messages.DriverListening
"""The link would count a notice as read while it is held, and a next life would never get it."""
_REPORTS = messages.Returned | Relist
_OF_LEASES = messages.HeldLeases | messages.Loss


def begin(state: CoordinatorState, notes: Mapping[str, Mapping[Any, Any]]) -> None:
    learning = state.learning = Learning(is_over=False, is_waiting=True)
    learning.refusals = dict(notes["refusal"])
    learning.group_names = dict(notes["group"])
    state.rested_at = math.inf
    for key, (reason, planned) in notes["loss"].items():
        state.losses.add(key, reason)
        if planned:
            state.planned_losses.add(key, reason)
        state.emit(CloseLink(key, reason))
    for arrival in notes["ending"].values():
        state.emit(WatchMember(arrival))
        state.emit(KillMember(arrival.actor))
    for key, (description, address, port) in notes["driver"].items():
        driver = state.drivers[key] = DriverRecord(key, description, address, port)
        state.emit(OpenLink(key, address=address._replace(port=port) if address else None))
        if address is None:
            driver.missing_since = state.now + _FIRST_DIAL_SECONDS
            state.check_by(driver, driver.missing_since)
    for key, (arrival, driver_id, had_rendezvous) in notes["member"].items():
        address = arrival.facts.address
        learning.unplaced[key] = UnplacedMember(arrival, address, driver_id, had_rendezvous)
        state.emit(OpenLink(key, address=address._replace(port=arrival.facts.service_port)))
    guests.restore(state, notes)
    learning.absent = dict.fromkeys([*state.drivers, *learning.unplaced, *state.guests])
    state.directory.restore(notes)
    state.queues.restore(notes)
    for lease, problem in learning.refusals.items():  # Their reports may hold the same again.
        blamed = [each for each in learning.unplaced.values() if each.arrival.lease == lease]
        members.lose_unplaced(state, blamed, f"its group is closed, since {problem}", planned=True)
    state.emit(FindBlocks())
    _be_patient(state)
    if notes["closing"]:
        leases.close_if_unused(state)


def on_found(state: CoordinatorState, event: BlocksFound) -> None:
    state.learning.found = {each.placed.block: each for each in event.blocks}
    state.learning.has_news = True
    blocks.release_found(state)


def on_received(state: CoordinatorState, event: Received) -> None:
    if _must_wait(state, event):
        return state.learning.held.append(event)
    dispatch.on_received(state, event)
    if isinstance(event.message, _REPORTS) and state.queues.is_paused:
        _be_patient(state)


def advance(state: CoordinatorState) -> None:
    """After each event, until nobody is expected any more."""
    learning = state.learning
    _release_held(state)
    if not (is_late := state.now >= learning.patient_until):
        state.check_by(learning, learning.patient_until)
        if learning.absent:
            return
    if learning.is_waiting and _knows_cluster(state) and (is_late or not learning.absent):
        learning.is_waiting, learning.has_news = False, True
        state.rested_at = 0.0
        state.record("the coordinator", "restart", _summary(state))
        _release_held(state)
    if state.queues.is_paused and (is_late or not (learning.absent or learning.absent_lanes)):
        state.queues.resume()
    if not (learning.is_waiting or learning.absent or learning.absent_lanes):
        state.learning = Learning(refusals=learning.refusals)
        state.directory.stop_awaiting({*state.groups, *state.invitations})
        for event in learning.held:
            dispatch.on_received(state, event)


def _be_patient(state: CoordinatorState) -> None:
    state.learning.patient_until = state.now + _PATIENCE_SECONDS


def _knows_cluster(state: CoordinatorState) -> bool:
    return state.learning.found is not None and (state.read_at > -math.inf or state.closing)


def _summary(state: CoordinatorState) -> str:
    absent = len(state.learning.absent)
    return "it has died, and is back" + f". It goes on while {absent} have yet to report" * (
        absent > 0
    )


def _release_held(state: CoordinatorState) -> None:
    learning = state.learning
    while learning.has_news:
        held, learning.held, learning.has_news = learning.held, [], False
        for event in held:
            on_received(state, event)


def _must_wait(state: CoordinatorState, event: Received) -> bool:
    learning, (sender, message, _) = state.learning, event
    if type(message) is messages.Returned:
        return sender in state.drivers and not _knows_cluster(state)
    if type(message) is messages.MemberReady and sender in state.members:
        return False
    if isinstance(message, _NEVER_HELD):
        return False
    if isinstance(message, _OF_LEASES):
        return not _knows_cluster(state)
    if learning.is_waiting:
        return True
    if sender in learning.unplaced:
        return not isinstance(message, Request | messages.Negotiate)
    if isinstance(message, messages.MemberArrival) and message.lease not in state.leases:
        return any(driver in learning.absent for driver in state.drivers)
    return False
