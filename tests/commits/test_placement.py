from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from raymesh._commits.placement import dispensable, plan_copies


def after(holders, stayers):
    holders = [set(each) for each in holders]
    for part, member in plan_copies(holders, stayers):
        assert member in stayers and member not in holders[part]
        holders[part].add(member)
    return holders


@given(
    st.lists(st.sets(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=10),
    st.dictionaries(st.integers(0, 9), st.sampled_from("abc"), min_size=1),
)
def test_each_part_outlives_any_one_node_or_else_any_one_member(holders, stayers):
    holders = after(holders, stayers)
    for kept in (each & stayers.keys() for each in holders):
        assert len(kept) >= min(len(stayers), 2)
        assert len({stayers[each] for each in kept}) >= min(len({*stayers.values()}), 2)
    assert plan_copies(holders, stayers) == []


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=24))
def test_each_member_gets_one_copy_unless_one_node_has_most_members(nodes):
    holders = after([{rank} for rank in range(len(nodes))], dict(enumerate(nodes)))
    largest = max(Counter(nodes).values())
    others = len(nodes) - largest or largest
    assert max(Counter(m for each in holders for m in each).values()) == 1 + -(-largest // others)


def test_half_of_a_ring_can_go_at_once():
    ring = [{rank, (rank + 1) % 6} for rank in range(6)]
    assert dispensable(ring, range(6)) == [0, 2, 4]
    assert dispensable([{1}, {1, 2}], [1, 2]) == [2]
