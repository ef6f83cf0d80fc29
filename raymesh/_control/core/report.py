"""The core's state as `status` shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from raymesh._control.core.leases import LEASE_SECONDS
from raymesh._control.core.records import GuestRecord, Invitation, Lease, MemberRecord, NodeRecord
from raymesh._control.core.state import CoordinatorState
from raymesh._messages import ListedMember
from raymesh._scaling.scale import bundle_of, max_size
from raymesh._status import (
    CommitStatus,
    DecisionStatus,
    GroupStatus,
    KeyStatus,
    LeaseStatus,
    MemberStatus,
    NodeStatus,
    QueueStatus,
    Status,
    WaitStatus,
)

_Clients = dict[str, MemberRecord | GuestRecord]


def status_of(
    state: CoordinatorState, now: float, pid: int, decisions: Sequence[DecisionStatus]
) -> Status:
    leases = state.leases.values()
    clients: _Clients = {**state.members, **state.guests}
    groups = [_group(each, now) for each in leases if each.members or each.lost_members]
    groups += map(_guest_group, state.invitations.values())
    return Status(
        name=state.settings.mesh,
        coordinator_pid=pid,
        nodes=tuple(map(_node, state.nodes.values())),
        groups=tuple(groups),
        leases=tuple(_lease(each, now) for each in leases),
        routes=tuple(
            replace(route, source=clients[sender].label, target=client.label)
            for client in clients.values()
            for sender, route in client.routes.items()
            if sender in clients
        ),
        decisions=tuple(decisions),
        published=tuple(_keys(state, clients)),
        queues=tuple(QueueStatus(*each) for each in state.queues.report()),
    )


def members_of(state: CoordinatorState) -> list[ListedMember]:
    return [
        ListedMember(
            lease=member.arrival.lease,
            group=member.address.group,
            rank=member.address.rank if member.admitted else None,
            host=member.address.host,
            pid=member.arrival.facts.pid,
            actor=member.arrival.actor,
        )
        for member in state.members.values()
    ]


def _node(node: NodeRecord) -> NodeStatus:
    facts = node.facts
    condition = "draining" if node.draining and node.health != "lost" else node.health
    described = dict(facts.resources), dict(facts.labels), condition
    return NodeStatus(facts.id, node.address, *described, node.agent_pid, node.deadline)


def _lease(lease: Lease, now: float) -> LeaseStatus:
    scale = lease.scale
    return LeaseStatus(
        group=lease.group,
        requester=lease.driver.description,
        min=scale.min,
        max=max_size(scale),
        resources=bundle_of(scale),
        labels=dict(scale.labels or {}),
        priority=scale.priority,
        expires_in=max(lease.renewed_at + LEASE_SECONDS - now, 0),
        reserved=lease.held,
        waiting_for=lease.offer.waiting_for,
    )


def _group(lease: Lease, now: float) -> GroupStatus:
    members = [*lease.members.values(), *lease.lost_members]
    members.sort(key=lambda each: (not each.admitted, each.address.rank))
    commit = lease.commit and CommitStatus(lease.commit[0], now - lease.commit[1])
    generation = lease.generation or 0
    return GroupStatus(
        lease.group,
        generation,
        tuple(map(_member, members)),
        commit,
        metrics=lease.metrics or None,
        waited_for=_waited_for(members, generation),
    )


def _waited_for(
    clients: Sequence[MemberRecord | GuestRecord], generation: int
) -> WaitStatus | None:
    """The first client is rank 0."""
    news = clients[0].waited_for if clients else None
    if news is None or news.generation != generation or news.rank is None:
        return None
    return WaitStatus(news.rank, news.milliseconds / 1000)


def _member(member: MemberRecord) -> MemberStatus:
    facts = member.arrival.facts
    rank, state = (member.address.rank, "alive") if member.admitted else (None, "joining")
    state = "lost" if member.lost else state
    return MemberStatus(rank, facts.node_id, facts.pid, facts.binding.ids, state)


def _guest_group(invitation: Invitation) -> GroupStatus:
    guests = [each for each in invitation.ranks if not each.has_left]
    guests += [guest for _, guest in sorted(invitation.waiting.items())]
    generation = max(invitation.generation, 0)
    return GroupStatus(
        invitation.terms.group,
        generation,
        tuple(map(_guest, guests)),
        guests=True,
        waited_for=_waited_for(guests, generation),
    )


def _guest(guest: GuestRecord) -> MemberStatus:
    state = "lost" if guest.lost else "alive" if guest.ticket is None else "joining"
    return MemberStatus(guest.address.rank, guest.address.host, guest.arrival.pid, (), state)


def _keys(state: CoordinatorState, clients: _Clients) -> Iterator[KeyStatus]:
    for key, version, nbytes, holders, readers in state.directory.report():
        lag = {
            clients[each].label: version - read for each, read in readers.items() if each in clients
        }
        labels = tuple(clients[each].label for each in holders if each in clients)
        yield KeyStatus(key, version, nbytes, labels, dict(sorted(lag.items())))
