"""Who is in one generation of a group, and where one of them stands in it."""

from dataclasses import dataclass

from raymesh.transport._net.address import Address


@dataclass(frozen=True)
class Roster:
    """One generation of a group. Each tuple is in rank order."""

    generation: int
    addresses: tuple[Address, ...]
    """Of each rank's main endpoint."""
    service_ports: tuple[int, ...]
    """Of each rank's service endpoint."""
    node_ids: tuple[str, ...]

    def service_address(self, rank: int) -> Address:
        return self.addresses[rank]._replace(port=self.service_ports[rank])


@dataclass(frozen=True)
class Position:
    generation: int
    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int = 0
    node_count: int = 1
    group: str = ""

    @staticmethod
    def of(member_id: str, roster: Roster) -> "Position":
        rank = next(each.rank for each in roster.addresses if each.id == member_id)
        node_id = roster.node_ids[rank]
        nodes = list(dict.fromkeys(roster.node_ids))
        return Position(
            generation=roster.generation,
            rank=rank,
            size=len(roster.addresses),
            local_rank=roster.node_ids[:rank].count(node_id),
            local_size=roster.node_ids.count(node_id),
            node_rank=nodes.index(node_id),
            node_count=len(nodes),
            group=roster.addresses[rank].group,
        )
