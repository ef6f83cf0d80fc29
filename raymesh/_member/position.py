"""A member's place in one generation of its group."""

from dataclasses import dataclass

from raymesh._messages import MemberFacts, Roster


@dataclass(frozen=True)
class Position:
    generation: int
    rank: int
    size: int
    local_rank: int
    local_size: int

    @staticmethod
    def of(facts: MemberFacts, roster: Roster) -> "Position":
        rank = next(each.rank for each in roster.addresses if each.id == facts.address.id)
        local_rank = roster.node_ids[:rank].count(facts.node_id)
        local_size = roster.node_ids.count(facts.node_id)
        return Position(roster.generation, rank, len(roster.addresses), local_rank, local_size)
