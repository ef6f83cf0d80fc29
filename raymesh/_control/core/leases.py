"""Drivers and their leases, from the request to the end."""

from collections import Counter

from raymesh import _messages as messages
from raymesh._control.core import blocks, guests, members, nodes
from raymesh._control.core.events import DriverMissing
from raymesh._control.core.instructions import (
    CloseLink,
    Exit,
    OpenLink,
    ReadNodes,
    WatchDriver,
)
from raymesh._control.core.records import DriverRecord, Lease
from raymesh._control.core.state import CoordinatorState
from raymesh._scaling.scale import bundle_of
from raymesh.errors import ConfigError, RaymeshError

LEASE_SECONDS = 15.0
FIRST_DRIVER_SECONDS = 10.0
"""A shared coordinator outlives a creator that dies before attaching. A slow one makes another."""
_DRIVER_TIMEOUT = 2.0
"""How long a driver whose presence has failed gets to show that it is alive."""
_RECHECK_SECONDS = 0.5


def attach(state: CoordinatorState, arrival: messages.DriverArrival) -> bool:
    """`False` if the last driver has just left, or if this one was given up meanwhile.

    Attached anew, it would never hear that its leases are gone.
    """
    if state.closing or not (arrival.is_first or arrival.driver in state.drivers):
        return False
    if (driver := state.drivers.get(arrival.driver)) is None:
        driver = state.drivers[arrival.driver] = DriverRecord(arrival.driver, arrival.description)
        state.emit(OpenLink(driver.id))
        note_driver(state, driver)
    driver.attachment, driver.missing_since = next(state.numbers), None
    state.emit(WatchDriver(arrival, driver.attachment))
    return True


def note_driver(state: CoordinatorState, driver: DriverRecord) -> None:
    state.note("driver", driver.id, (driver.description, driver.address, driver.service_port))


def on_driver_missing(state: CoordinatorState, event: DriverMissing) -> None:
    if (driver := state.drivers.get(event.driver)) and driver.attachment == event.attachment:
        driver.missing_since = state.now
        state.post(driver.id, messages.PresenceLost())
        state.check_by(driver, state.now + _DRIVER_TIMEOUT)


def check_driver(state: CoordinatorState, driver: DriverRecord) -> None:
    if driver.missing_since is None or driver.id not in state.drivers:
        return
    has_members = any(lease.members for lease in driver.leases.values())
    if has_members or state.now < driver.missing_since + _DRIVER_TIMEOUT:
        state.check_by(driver, state.now + _RECHECK_SECONDS)
    else:
        remove_driver(state, driver, "its driver died")


def remove_driver(state: CoordinatorState, driver: DriverRecord, reason: str) -> None:
    del state.drivers[driver.id]
    state.note("driver", driver.id, None)
    state.stop_expecting(driver.id)
    free_names(state, driver)
    drop_unclaimed(state, driver, reason)
    for lease in list(driver.leases):
        remove(state, lease, reason)
    guests.withdraw_invitations(state, driver, reason)
    state.emit(CloseLink(driver.id, reason))
    state.queues.on_lost(driver.id)
    if driver.address is not None:
        state.directory.on_lost(driver.address, reason, shrinking=False)
    close_if_unused(state)


def free_names(state: CoordinatorState, driver: DriverRecord) -> None:
    """Those of its groups in an earlier life."""
    names = state.learning.group_names
    for name in [name for name, owner in names.items() if owner == driver.id]:
        del names[name]
        state.note("group", name, None)


def drop_unclaimed(state: CoordinatorState, driver: DriverRecord, reason: str) -> None:
    """What an earlier life has given this driver ends, unless the driver has claimed it by now."""
    state.learning.absent.pop(driver.id, None)
    state.learning.has_news = True
    left = [each for each in state.learning.unplaced.values() if each.driver == driver.id]
    members.lose_unplaced(state, left, reason, planned=True)
    blocks.release_found(state)


def close_if_unused(state: CoordinatorState) -> None:
    if not (state.drivers or state.closing):
        state.closing = True
        state.note("closing", "", True)
        nodes.stop_agents(state)
        state.emit(Exit())


def request(state: CoordinatorState, driver: DriverRecord, asked: messages.LeaseRequest) -> Lease:
    if state.has_group(asked.group) or asked.group in state.invitations:
        raise ConfigError(f"this mesh already has a group named {asked.group!r}")
    now, offer = state.now, messages.SlotOffer(asked.lease, (), None)
    adoption = max(asked.scale.grace, 2.0)
    number = next(state.numbers)
    lease = Lease(asked.lease, driver, asked.group, asked.scale, now, now, offer, adoption, number)
    lease.considered_at = lease.progress_at = now
    state.leases[lease.id] = state.groups[lease.group] = driver.leases[lease.id] = lease
    state.note("group", lease.group, driver.id)
    state.asked_for.update(list(bundle_of(lease.scale)))
    state.check_by(lease, now + LEASE_SECONDS)
    state.emit(ReadNodes())
    return lease


def renew(state: CoordinatorState, driver: DriverRecord, renewal: messages.Renewal) -> None:
    for lease in driver.leases.values():
        if (safe_points := renewal.safe_points.get(lease.id)) is None:
            continue
        commit = renewal.commits.get(lease.id)
        lease.commit = commit and (commit[0], state.now - commit[1])
        lease.metrics = renewal.metrics.get(lease.id)
        if lease.expired or (lease.declined and safe_points > lease.safe_points):
            lease.expired = lease.declined = False
            lease.progress_at = state.now
            state.rebalance_by(state.now)
            state.check_by(lease, state.now + LEASE_SECONDS)
        lease.renewed_at, lease.safe_points = state.now, max(safe_points, lease.safe_points)


def check(state: CoordinatorState, lease: Lease) -> None:
    if lease.id not in state.leases or lease.expired:
        return
    # Members die with their driver, so live ones show that it is only paused.
    if state.now < (expiry := lease.renewed_at + LEASE_SECONDS) or lease.members:
        return state.check_by(lease, max(expiry, state.now + _RECHECK_SECONDS))
    lease.expired = True
    state.record(lease.group, "expire", "its driver stopped renewing the lease")
    blocks.release_all(state, lease)
    lease.offer = messages.SlotOffer(lease.id, (), "its driver")
    state.post(lease.driver.id, lease.offer)
    state.rebalance_by(state.now)


def refuse(state: CoordinatorState, lease: Lease, problem: str) -> None:
    close(state, lease, f"its Scale can't be served: {problem}", ConfigError)


def close(state: CoordinatorState, lease: Lease, reason: str, kind: type[RaymeshError]) -> None:
    error = kind(f"group {lease.group!r} is closed, since {reason}")
    state.post(lease.driver.id, messages.Refusal(lease.id, error))
    remove(state, lease.id, reason)


def remove(state: CoordinatorState, key: str, reason: str) -> None:
    if (lease := state.leases.pop(key, None)) is None:
        return
    del state.groups[lease.group], lease.driver.leases[key]
    state.note("group", lease.group, None)
    members.lose(state, lease.members.values(), reason, planned=True)
    state.directory.on_closed(lease.group, reason)
    blocks.release_all(state, lease)
    state.asked_for -= Counter(list(bundle_of(lease.scale)))
    state.record(lease.group, "release", reason)
    state.rebalance_by(state.now)
