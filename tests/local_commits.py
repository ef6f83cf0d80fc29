"""Commits among the members of a `LocalMesh`, with the test in the driver's place."""

import contextlib
from types import SimpleNamespace

import cloudpickle
from waiting import WAIT

from raymesh._checkpoints.directory import Checkpoints
from raymesh._checkpoints.finding import find_checkpoints
from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import Contents
from raymesh._commits import orders
from raymesh._commits.agreement import Agreement
from raymesh._commits.parts import divide_ownership
from raymesh._commits.service import CommitService
from raymesh._log import Log
from raymesh._publishing.requests import distinct_skeletons


def service_of(member):
    if not hasattr(member, "commits"):
        member.commits = CommitService(member.service.state, cloudpickle.Pickler)
    return member.commits


def carry_out(member, order):
    answer = service_of(member).carry_out(order).result(WAIT)
    if isinstance(answer, Exception):
        raise answer
    return answer


def divide(described):
    agreement = Agreement([each.part for each in described])
    samples = [each.samples(of_pieces=agreement.compares_pieces) for each in described]
    return agreement.divide(agreement.differing(samples))


def commit(ranks, states, number=1):
    """Each part's copy goes to the next rank. `states` may make each one as it is asked for."""
    described = [service_of(me).describe(own) for me, own in zip(ranks, states, strict=True)]
    state = orders.HeldCommit(divide(described).parts([each.part for each in described]), [])
    for part in state.parts:
        rank = part.ranks[0]
        holding = service_of(ranks[rank]).take(described[rank], part.absent, 1, lambda: number)
        neighbour = ranks[(rank + 1) % len(ranks)]
        copy = carry_out(neighbour, orders.CopyPart(number, part.size, [holding]))
        state.holdings.append([holding, copy])
    for me in ranks:
        service_of(me).keep_only(orders.KeepOnly(number, number))
    return state


def without(state, *members):
    gone = {member.id for member in members}
    left = [[h for h in each if h.holder.id not in gone] for each in state.holdings]
    return state._replace(holdings=left)


def restore(member, state, into=None, partial=False, *, rank=0, size=None):
    """The group has the size that it had at the commit, unless `size` is given."""
    if size is None:
        size = 1 if isinstance(state, bytes) else sum(len(part.ranks) for part in state.parts)
    me = SimpleNamespace(rank=rank, size=size or 1, local_size=1)
    return service_of(member).restore(state, into, partial, me, lambda _: None)


def write(ranks, state, directory):
    """From the copies, which must serve as well as the ranks' own."""
    members, owned = {me.id: me for me in ranks}, divide_ownership(state.parts)
    folder, files, entries = Folder.at(directory), [], {}
    for number, (part, holdings) in enumerate(zip(*state, strict=True)):
        name, first = f"__{number}_0.distcp", number in distinct_skeletons(state.parts)
        order = orders.WritePart(folder, name, holdings[-1].snapshot, part, owned[number], first)
        file, entries[name] = carry_out(members[holdings[-1].holder.id], order)
        files.append(file)
    return Contents(files, carry_out(ranks[0], orders.WriteMetadata(folder, entries)), {})


def load(member, directory, contents):
    folder = Folder.at(directory)
    loaded = [carry_out(member, orders.LoadPart(99, folder, file)) for file in contents.files]
    return orders.HeldCommit([part for part, _ in loaded], [[holding] for _, holding in loaded])


def save(ranks, state, directory):
    """Makes `state` the newest checkpoint of `directory`, and returns its path."""
    with contextlib.closing(Checkpoints(directory, Log())) as checkpoints:
        number = checkpoints.highest_number() + 1
        folder = checkpoints.begin(number)
        checkpoints.complete(number, folder, write(ranks, state, folder), None)
    return directory / folder.name


def resume(member, directory):
    """The newest checkpoint of any format, as `restore` takes it."""
    found = next(find_checkpoints(directory, Log()))
    is_pickle = isinstance(found.contents, bytes)
    return found.contents if is_pickle else load(member, found.folder, found.contents)
