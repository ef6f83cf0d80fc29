"""What `mesh.status()` reports, and how it looks in a terminal and a notebook."""

import html
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raymesh._public_names import public

WAIT_WINDOW = 60
"""The seconds over which the waits for a rank are added up."""
_SHOWN_DECISIONS = 15
_SHOWN_MEMBERS = 6


@dataclass(frozen=True)
class NodeStatus:
    node_id: str
    address: str
    resources: dict[str, float]
    labels: dict[str, str]
    state: str
    """`alive`, `idle` (its agent has left), `silent` (its agent doesn't answer), `draining` or
    `lost`."""
    agent_pid: int | None
    deadline: float | None = None
    """When a draining node will go, in seconds since the epoch, if its notice says."""


@dataclass(frozen=True)
class MemberStatus:
    rank: int | None
    """`None` while a member is joining."""
    node_id: str
    """For a guest, its IP address."""
    pid: int
    devices: tuple[str, ...]
    state: str
    """`joining`, `alive` or `lost`."""


@dataclass(frozen=True)
class CommitStatus:
    number: int
    age: float
    """Seconds since it became safe."""


@dataclass(frozen=True)
class WaitStatus:
    rank: int
    seconds: float
    """For how long the other ranks have waited for it in the last minute."""


@dataclass(frozen=True)
class GroupStatus:
    name: str
    generation: int
    members: tuple[MemberStatus, ...]
    commit: CommitStatus | None = None
    """The last safe one, in a group of `mesh.run`."""
    guests: bool = False
    """Whether the group was invited, so that its members are guests."""
    metrics: dict[str, float | str] | None = None
    """Those of the last safe commit."""
    waited_for: WaitStatus | None = None
    """The rank that the others wait for most in raymesh's calls, such as `commit`."""


@dataclass(frozen=True)
class LeaseStatus:
    group: str
    requester: str
    min: int
    max: int
    resources: dict[str, float]
    labels: dict[str, str]
    priority: int
    expires_in: float
    reserved: int
    waiting_for: str | None


@dataclass(frozen=True)
class RouteStatus:
    source: str
    """The sending member, as `group[rank]`."""
    target: str
    transport: str
    rejected: dict[str, str]
    bytes_moved: int


@dataclass(frozen=True)
class KeyStatus:
    key: str
    version: int
    nbytes: int
    holders: tuple[str, ...]
    """The members that hold some of this version, each as `group[rank]`."""
    lag: dict[str, int]
    """For each member that has fetched the key, how many versions it is behind."""


@dataclass(frozen=True)
class QueueStatus:
    name: str
    puts: int
    """How many are pending, and so for `takes`."""
    takes: int


@dataclass(frozen=True)
class DecisionStatus:
    time: float
    """Seconds since the epoch."""
    subject: str
    """The group or node that was decided on."""
    action: str
    reason: str


@public
@dataclass(frozen=True)
class Status:
    """A snapshot of a mesh."""

    name: str
    coordinator_pid: int
    nodes: tuple[NodeStatus, ...]
    groups: tuple[GroupStatus, ...]
    leases: tuple[LeaseStatus, ...]
    routes: tuple[RouteStatus, ...]
    decisions: tuple[DecisionStatus, ...]
    published: tuple[KeyStatus, ...] = ()
    queues: tuple[QueueStatus, ...] = ()

    @property
    def members(self) -> tuple[MemberStatus, ...]:
        """The members of every group."""
        return tuple(member for group in self.groups for member in group.members)

    def __str__(self) -> str:
        parts = [self._heading()]
        for title, rows in self._tables():
            parts.append(f"{title}\n{text_table(rows)}" if len(rows) > 1 else f"{title}: none")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [f"<h4>{html.escape(self._heading())}</h4>"]
        for title, (head, *body) in self._tables():
            if body:
                rows = _html_row("th", head) + "".join(_html_row("td", row) for row in body)
                parts.append(f"<h5>{title}</h5><table>{rows}</table>")
        # Without these classes, Jupyter typesets what lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _heading(self) -> str:
        return f"Mesh {plain(self.name)} (coordinator pid {self.coordinator_pid})"

    def _tables(self) -> Iterator[tuple[str, list[Sequence[object]]]]:
        """Each table's title and rows, the column names first."""
        yield "Nodes", [_NODE_COLUMNS, *map(_node_row, self.nodes)]
        for title, columns, guests in (
            ("Members", _MEMBER_COLUMNS, False),
            ("Guests", _GUEST_COLUMNS, True),
        ):
            groups = [group for group in self.groups if group.guests == guests]
            yield title, [columns, *(row for group in groups for row in _member_rows(group))]
        yield "Commits", [_COMMIT_COLUMNS, *_commit_rows(self.groups)]
        yield "Waited for most", [_WAIT_COLUMNS, *_wait_rows(self.groups)]
        yield "Leases", [_LEASE_COLUMNS, *map(_lease_row, self.leases)]
        yield "Routes", [_ROUTE_COLUMNS, *map(_route_row, self.routes)]
        yield "Published", [_KEY_COLUMNS, *map(_key_row, self.published)]
        yield "Queues", [_QUEUE_COLUMNS, *((q.name, q.puts, q.takes) for q in self.queues)]
        recent = sorted(self.decisions, key=lambda decision: decision.time)[-_SHOWN_DECISIONS:]
        yield "Recent decisions", [_DECISION_COLUMNS, *map(_decision_row, recent)]


def plain(value: object) -> str:
    """`value` on one line, with whatever a terminal would act on written out as an escape."""
    text = "-" if value is None or value == "" else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def text_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _html_row(tag: str, row: Sequence[object]) -> str:
    cells = (f'<{tag} style="text-align:left">{html.escape(plain(v))}</{tag}>' for v in row)
    return f"<tr>{''.join(cells)}</tr>"


_NODE_COLUMNS = ("node", "address", "state", "agent", "resources", "labels")
_MEMBER_COLUMNS = ("group", "generation", "rank", "state", "node", "pid", "devices")
_GUEST_COLUMNS = ("group", "generation", "rank", "state", "address", "pid", "devices")
_COMMIT_COLUMNS = ("group", "last safe commit", "age", "metrics")
_WAIT_COLUMNS = ("group", "rank", "in the last minute")
_LEASE_COLUMNS = (
    *("group", "requester", "size", "reserved", "each holds"),
    *("priority", "expires in", "waiting for"),
)
_ROUTE_COLUMNS = ("from", "to", "transport", "moved", "rejected")
_KEY_COLUMNS = ("key", "version", "size", "holders", "readers", "versions behind")
_QUEUE_COLUMNS = ("queue", "waiting puts", "waiting takes")
_DECISION_COLUMNS = ("time", "subject", "action", "reason")


def _node_row(node: NodeStatus) -> Sequence[object]:
    # Ray gives every node these; the fields keep them.
    usual = ("node:", "memory", "object_store_memory")
    resources = {k: v for k, v in node.resources.items() if not k.startswith(usual)}
    labels = {k: v for k, v in node.labels.items() if k != "ray.io/node-id"}
    state = node.state + (f" until {_clock(node.deadline)}" if node.deadline else "")
    identity = node.node_id[:8], node.address, state, node.agent_pid
    return *identity, _pairs(resources), _pairs(labels)


def _member_rows(group: GroupStatus) -> Iterator[Sequence[object]]:
    if not group.members:
        yield group.name, group.generation, None, "no members", None, None, None
    for member in group.members:
        where = member.node_id if group.guests else member.node_id[:8]
        process = where, member.pid, ",".join(member.devices)
        yield group.name, group.generation, member.rank, member.state, *process


def _commit_rows(groups: Sequence[GroupStatus]) -> Iterator[Sequence[object]]:
    for group in groups:
        if group.commit is not None:
            age = f"{group.commit.age:.0f} s"
            yield group.name, group.commit.number, age, _pairs(group.metrics or {})


def _wait_rows(groups: Sequence[GroupStatus]) -> Iterator[Sequence[object]]:
    for group in groups:
        if group.waited_for is not None:
            yield group.name, group.waited_for.rank, f"{group.waited_for.seconds:.1f} s"


def _lease_row(lease: LeaseStatus) -> Sequence[object]:
    size = lease.min if lease.min == lease.max else f"{lease.min} to {lease.max}"
    holds = _pairs(lease.resources) + (f" on {_pairs(lease.labels)}" if lease.labels else "")
    terms = lease.priority, f"{lease.expires_in:.0f} s", lease.waiting_for
    return lease.group, lease.requester, size, lease.reserved, holds, *terms


def _route_row(route: RouteStatus) -> Sequence[object]:
    rejected = "; ".join(f"{name}: {reason}" for name, reason in route.rejected.items())
    return route.source, route.target, route.transport, _size(route.bytes_moved), rejected


def _key_row(key: KeyStatus) -> Sequence[object]:
    furthest = sorted(key.lag.items(), key=lambda each: -each[1])
    behind = _some([f"{reader}: {lag}" for reader, lag in furthest if lag])
    return key.key, key.version, _size(key.nbytes), _some(key.holders), len(key.lag), behind


def _some(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_MEMBERS
    return ", ".join(names[:_SHOWN_MEMBERS]) + (f" and {more} more" if more > 0 else "")


def _decision_row(decision: DecisionStatus) -> Sequence[object]:
    return _clock(decision.time), decision.subject, decision.action, decision.reason


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{key}={_number(value)}" for key, value in sorted(values.items()))


def _number(value: object) -> str:
    """A whole number, such as a step, keeps all of its digits."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.15g}" if value.is_integer() else f"{value:g}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
