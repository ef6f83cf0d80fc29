"""The rows' scores at the start of a generation.

Predicting them from the committed trees takes longer with every round. So each member now and
then keeps its scores, and gives a copy to another, and only the trees since are predicted.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raymesh.lightgbm._data.shards import Shard
from raymesh.lightgbm._engine.arrays import Array, hash_buckets, spans, writable
from raymesh.lightgbm._engine.c_api import NativeBooster
from raymesh.lightgbm._engine.communicator import RankCommunicator
from raymesh.lightgbm._engine.model_text import ModelText, leaf_values
from raymesh.lightgbm._engine.params import TrainParams


@dataclass(frozen=True)
class _ScoreSnapshot:
    rounds: int
    origin: tuple[int, int]
    hashes: list[Array]
    scores: list[Array]


_snapshots: list[_ScoreSnapshot] = []
"""They outlive a generation, and are those of the fit `_job_id`."""
_job_id = ""


def keep_only_scores_of(job_id: str) -> None:
    global _job_id
    if job_id != _job_id:
        _job_id = job_id
        _snapshots.clear()


def snapshot_scores(
    comm: RankCommunicator, rounds: int, shards: Sequence[Shard], scores: list[Array]
) -> None:
    """Call it only once `rounds` are committed."""
    _snapshots.clear()
    origin = comm.me.generation, comm.rank
    hashes = [shard.columns["hash"] for shard in shards]
    _snapshots.append(_ScoreSnapshot(rounds, origin, hashes, [some.copy() for some in scores]))
    if comm.size > 1:
        nodes = comm.allgather(comm.me.node_id)
        ring = sorted(range(comm.size), key=nodes.__getitem__)
        # Far enough round the ring to leave the node, where there is another.
        step = max(Counter(nodes).values()) % comm.size or 1
        after, before = (ring[(ring.index(comm.rank) + way) % comm.size] for way in (step, -step))
        _snapshots.extend(comm.send_recv({after: _snapshots[0]}, [before]))


def starting_scores(
    shard: Shard, bias: list[float], init_model: ModelText | None, params: TrainParams
) -> Array:
    """A read-only view if all rows start alike, which takes no memory beside the raw rows."""
    scores = np.broadcast_to(np.array(bias)[:, None], (len(bias), len(shard)))
    if "offset" in shard.columns:
        scores = writable(scores)
        scores += shard.columns.pop("offset").T
    if init_model is not None:
        scores = writable(scores)
        with NativeBooster.load(init_model.text()) as booster:
            for span, matrix in shard.blocks():
                scores[:, span] += booster.predict(matrix, params.only("num_threads")).T
    return scores


def restore_scores(
    comm: RankCommunicator,
    shards: Sequence[Shard],
    scores: list[Array],
    model: ModelText,
    params: TrainParams,
) -> None:
    """Turns starting scores into those after the model's trees, to the bit."""
    rounds, snapshots = _usable_snapshots(comm, len(model.trees) // model.classes)
    skipped = rounds * model.classes
    for number, (shard, some) in enumerate(zip(shards, scores, strict=True)):
        unknown = np.ones(len(shard), bool)
        if rounds:
            known = [(snapshot.hashes[number], snapshot.scores[number]) for snapshot in snapshots]
            _look_up_scores(comm, known, shard.columns["hash"], some, unknown)
        _add_trees(
            dataclasses.replace(model, trees=model.trees[:skipped]), shard, some, params, unknown
        )
        _add_trees(
            dataclasses.replace(model, trees=model.trees[skipped:]), shard, some, params, None
        )


def _usable_snapshots(comm: RankCommunicator, committed: int) -> tuple[int, list[_ScoreSnapshot]]:
    """The round that most snapshots are of, and the ones that this rank is to hand out."""
    holders: dict[tuple[int, tuple[int, int]], int] = {}
    for rank, held in enumerate(
        comm.allgather([(snapshot.rounds, snapshot.origin) for snapshot in _snapshots])
    ):
        holders |= {key: rank for key in held if key[0] <= committed}
    counts = Counter(rounds for rounds, _ in holders)
    best = max(counts, key=lambda rounds: rounds * counts[rounds], default=0)
    return best, [
        snapshot
        for snapshot in _snapshots
        if holders.get((best, snapshot.origin)) == comm.rank and snapshot.rounds == best
    ]


def _look_up_scores(
    comm: RankCommunicator,
    known: list[tuple[Array, Array]],
    hashes: Array,
    scores: Array,
    unknown: Array,
) -> None:
    """Looks rows up by their hashes, at the rank that each hash falls to."""
    known = [*known, (hashes[:0], scores[:, :0])]
    for rows, *known_rows in zip(
        hash_buckets(hashes), *(hash_buckets(keys) for keys, _ in known), strict=True
    ):
        pairs = list(zip(known, known_rows, strict=True))
        keys = np.concatenate([keys[some] for (keys, _), some in pairs])
        values = np.hstack([values[:, some] for (_, values), some in pairs])
        received = comm.all_to_all(
            [(keys[some], values[:, some]) for some in comm.split_by_hash(keys)]
        )
        keys = np.concatenate([keys for keys, _ in received])
        order = np.argsort(keys)
        keys, values = keys[order], np.hstack([values for _, values in received])[:, order]

        rows = rows[np.argsort(hashes[rows])]  # sorted questions are answered from the cache
        owned = [rows[some] for some in comm.split_by_hash(hashes[rows])]
        answers = []
        for asked in comm.all_to_all([hashes[some] for some in owned]):
            places = np.searchsorted(keys, asked)
            found = places < np.searchsorted(keys, asked, "right")
            answers.append((found, values[:, places[found]]))
        for some, (found, looked_up) in zip(owned, comm.all_to_all(answers), strict=True):
            scores[:, some[found]] = looked_up
            unknown[some[found]] = False


def _add_trees(
    model: ModelText, shard: Shard, scores: Array, params: TrainParams, only: Array | None
) -> None:
    """Adds tree by tree, as training did: a sum of the trees would round differently."""
    if not model.trees or (only is not None and not only.any()):
        return
    values = [leaf_values(tree) for tree in model.trees]
    step = 64 * len(scores)
    for trees in spans(len(values), step):
        with NativeBooster.load(
            dataclasses.replace(model, trees=model.trees[trees]).text()
        ) as booster:
            for span, matrix in shard.blocks():
                wanted = np.arange(matrix.shape[0]) if only is None else np.flatnonzero(only[span])
                for part in spans(len(wanted), 1 + 262_144 // step):
                    rows = wanted[part]
                    leaves = booster.predict(matrix[rows], params.only("num_threads"), leaves=True)
                    sums = scores[:, span.start + rows]
                    for number, leaf in enumerate(leaves.T.astype(np.intp, order="C")):
                        sums[number % len(scores)] += values[trees.start + number][leaf]
                    scores[:, span.start + rows] = sums
