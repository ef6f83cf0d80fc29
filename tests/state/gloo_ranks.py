"""Three processes that form groups over Gloo, and commits among them without Ray or a driver."""

import contextlib
import datetime
import itertools
import multiprocessing
import pickle
import traceback
import warnings
from typing import NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from waiting import WAIT

from raymesh._commits.agreement import Agreement
from raymesh._commits.describing import Describer
from raymesh._commits.rank_view import RankView
from raymesh._commits.restoring import CommitReader
from raymesh._member import torch_state
from raymesh._memory.addresses import bare_view
from raymesh._memory.segments import Segment
from raymesh._publishing.neighbours import Opened
from raymesh._values.capture import fill_snapshot, plan_snapshot
from raymesh._values.split import splitter

SPLIT = splitter(cloudpickle.Pickler, numbered=True)
PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim", "raymesh"]


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gathered(value):
    values = [value] * place()[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


class Committed(NamedTuple):
    parts: list
    snapshots: list
    size_bound: str | None
    """The tensor for which an elastic run would have refused the commit."""

    @property
    def near(self):
        return frozenset(range(len(self.parts)))

    def open(self, plan, until):
        opened = {}
        for number, snapshot in enumerate(self.snapshots):
            segment = Segment(len(snapshot), is_shared=False)
            bare_view(segment.start, len(snapshot))[:] = snapshot
            opened[number] = Opened(segment, segment.start)
        return opened

    def restore(self, into=None, partial=False):
        return CommitReader(RankView(self.parts, *place()), self, SPLIT).restore(into, partial)


def commit(state):
    """Each rank does the driver's work too, and gets all of the commit."""
    described = Describer(SPLIT)(state)
    parts = gathered(described.part)
    agreement = Agreement(parts)
    division = agreement.divide(agreement.differing(gathered(described.samples(of_pieces=True))))
    absent = division.contributions[place()[0]].absent
    plan = plan_snapshot(described.packed, described.layout._replace(absent=absent))
    segment = Segment(plan.size, is_shared=False)
    fill_snapshot(segment, described.packed, plan, 1)
    snapshots = gathered(bytes(bare_view(segment.start, plan.size)))
    parts = division.parts(parts)
    return Committed(parts, [snapshots[part.ranks[0]] for part in parts], division.size_bound)


class Ranks:
    def __init__(self, folder):
        self._stores = (f"file://{folder}/{number}" for number in itertools.count())
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)
        self._pipes = []
        self._processes = []

    def run(self, size, function, *arguments):
        """The results of a module's function, on each rank of a new group."""
        while len(self._pipes) < size:
            ours, theirs = self._context.Pipe()
            self._pipes.append(ours)
            self._processes.append(self._context.Process(target=_serve, args=(theirs,)))
            self._processes[-1].start()
            theirs.close()
        store = next(self._stores)
        for rank in range(size):
            self._pipes[rank].send((store, rank, size, function, pickle.dumps(arguments)))
        try:
            answers = [_answer(pipe) for pipe in self._pipes[:size]]
        except BaseException:
            self.close()
            raise
        failures = [failure for failure, _ in answers if failure]
        assert not failures, "\n".join(failures)
        return [pickle.loads(result) for _, result in answers]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._pipes, self._processes = [], []


def _answer(pipe):
    assert pipe.poll(WAIT), "a rank hangs"
    return pipe.recv()


def _serve(pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=WAIT / 3)
    with contextlib.suppress(EOFError):
        while True:
            store, rank, size, function, arguments = pipe.recv()
            dist.init_process_group("gloo", store, timeout, size, rank)
            try:
                pipe.send((None, pickle.dumps(function(*pickle.loads(arguments)))))
            except BaseException:
                pipe.send((f"On rank {rank}: {traceback.format_exc()}", None))
            dist.destroy_process_group()
            torch_state.forget_groups()
