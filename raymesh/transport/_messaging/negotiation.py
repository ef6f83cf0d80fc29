"""Choosing a pair's transport, as a pure function."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raymesh._public_names import public
from raymesh.transport._interface import Ability, Host, OptInAbility, SharingAbility

SMALL_MESSAGE = 64 * 1024
"""Host bytes up to this ride the pair's own socket, which saves the round trip of a pull."""


@public
@dataclass(frozen=True)
class Route:
    """How large tensors travel from one member to another."""

    transport: str
    reason: str
    rejected: dict[str, str]
    """Each other transport, with the reason against it."""
    staged: bool = False
    """Whether the tensors pass through host memory on their way between devices."""


@dataclass(frozen=True)
class Abilities:
    """What one end brings to a negotiation."""

    host: Host
    transports: Mapping[str, Ability]
    devices: Mapping[str, frozenset[str]]


@dataclass(frozen=True)
class Negotiation:
    sender: Abilities
    receiver: Abilities
    device: str
    dropped: Mapping[str, str] = field(default_factory=dict)
    forced: str | None = None


def negotiate(case: Negotiation) -> Route:
    """The fastest transport that both ends can use; its name is empty if there is none."""
    direct = _choose(case, case.device)
    if direct.transport or case.device == "cpu" or case.forced:
        return direct
    host = _choose(case, "cpu")
    rejected = {
        name: direct.rejected[name] if case.device in _devices(case, name) else reason
        for name, reason in host.rejected.items()
    }
    reason = f"no transport carries {case.device} here, so it is staged through host memory"
    return Route(host.transport, f"{reason}; {host.reason}", rejected, staged=True)


def _choose(case: Negotiation, device: str) -> Route:
    names = dict.fromkeys([*case.sender.transports, *case.receiver.transports])
    rejected = {name: why for name in names if (why := _objection(case, name, device))}
    usable = {
        name: min(case.sender.transports[name], case.receiver.transports[name], key=_speed)
        for name in names
        if name not in rejected
    }
    if not usable:
        return Route("", "no transport works", rejected)
    best = max(usable, key=lambda name: usable[name].speed)
    for name, ability in usable.items():
        if name != best:
            rejected[name] = _noted(f"slower than {best}", ability)
    return Route(best, _noted("the fastest that both ends can use", usable[best]), rejected)


def _objection(case: Negotiation, name: str, device: str) -> str | None:
    if case.forced not in (None, name):
        return f"{case.forced} was asked for"
    if device not in _devices(case, name):
        return f"doesn't carry {device} tensors"
    for side, end in (("sender", case.sender), ("receiver", case.receiver)):
        if name not in end.transports:
            return f"not registered on the {side}"
        if problem := end.transports[name].problem:
            return f"on the {side}, {problem}"
        if isinstance(end.transports[name], OptInAbility) and not case.forced:
            return f"on the {side}, {end.transports[name].note}"
        if device not in ("cpu", end.host.device_type):
            return f"the {side} holds no {device} device"
    ours, theirs = case.sender.transports[name], case.receiver.transports[name]
    if ours.domain != theirs.domain:
        sharing = isinstance(ours, SharingAbility)
        return "the two ends don't share memory" if sharing else "the ends' domains differ"
    if ours.distinct_gpus and case.sender.host.gpu == case.receiver.host.gpu:
        return "both ends use the same GPU"
    if name in case.dropped and not case.forced:
        return f"dropped after it failed: {case.dropped[name]}"
    return None


def _devices(case: Negotiation, name: str) -> frozenset[str]:
    return case.sender.devices.get(name) or case.receiver.devices.get(name, frozenset())


def _speed(ability: Ability) -> int:
    return ability.speed


def _noted(reason: str, ability: Ability) -> str:
    return f"{reason} ({ability.note})" if ability.note else reason
