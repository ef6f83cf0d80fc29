"""Sharded commits among the members of a `LocalMesh`, with the test in the driver's place."""

import pickle
from pathlib import Path

from waiting import WAIT

from raymesh._commits import orders
from raymesh._commits.parts import divide_ownership
from raymesh._commits.service import CommitService
from raymesh._publishing.requests import distinct_skeletons


def service_of(member):
    if not hasattr(member, "commits"):
        member.commits = CommitService(member.service.state, pickle.Pickler)
    return member.commits


def carry_out(member, order):
    answer = service_of(member).carry_out(order).result(WAIT)
    if isinstance(answer, Exception):
        raise answer
    return answer


def commit(ranks, states, number=1):
    """Each part's copy goes to the next rank. `states` may make each one as it is asked for."""
    state = orders.ShardedState([], [])
    for me, own, neighbour in zip(ranks, states, [*ranks[1:], ranks[0]], strict=True):
        described = service_of(me).describe(own)
        holding = service_of(me).take(number, described, 1)
        copy = carry_out(neighbour, orders.CopyPart(number, described.part.size, [holding]))
        state.parts.append(described.part)
        state.holdings.append([holding, copy])
    for me in ranks:
        service_of(me).keep_only(orders.KeepOnly(number, number))
    return state


def without(state, *members):
    gone = {member.id for member in members}
    left = [[h for h in each if h.holder.id not in gone] for each in state.holdings]
    return state._replace(holdings=left)


def restore(member, state, into=None, partial=False):
    return service_of(member).restore(state, into, partial, 1, lambda _: None)


def write(ranks, state, directory):
    """From the copies, which must serve as well as the ranks' own."""
    members, owned = {me.id: me for me in ranks}, divide_ownership(state.parts)
    files, entries = [], {}
    for number, (part, holdings) in enumerate(zip(*state, strict=True)):
        path, first = Path(directory, f"{number}.distcp"), number in distinct_skeletons(state.parts)
        order = orders.WritePart(str(path), holdings[-1].snapshot, part, owned[number], first)
        file, entries[path.name] = carry_out(members[holdings[-1].holder.id], order)
        files.append(file)
    carry_out(ranks[0], orders.WriteMetadata(str(Path(directory, ".metadata")), entries))
    return files


def load(member, directory, files):
    loaded = [carry_out(member, orders.LoadPart(99, str(directory), file)) for file in files]
    return orders.ShardedState([part for part, _ in loaded], [[holding] for _, holding in loaded])
