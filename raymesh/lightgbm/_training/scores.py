"""The rows' scores at the start of a generation.

Predicting them from the committed trees takes longer with every round. So each member now and
then keeps its scores, and gives a copy to another, and only the trees since are predicted.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raymesh.lightgbm._data.shards import Share
from raymesh.lightgbm._engine.arrays import Array, spans, waves, writable
from raymesh.lightgbm._engine.c_api import Booster
from raymesh.lightgbm._engine.communicator import Crew
from raymesh.lightgbm._engine.model_text import Model, leaf_values
from raymesh.lightgbm._engine.params import Params


@dataclass(frozen=True)
class _Snapshot:
    rounds: int
    origin: tuple[int, int]
    hashes: list[Array]
    scores: list[Array]


_kept: list[_Snapshot] = []  # outlives a generation; a member's process serves one training


def remember(crew: Crew, rounds: int, shares: Sequence[Share], scores: list[Array]) -> None:
    """Call it only once `rounds` are committed."""
    _kept.clear()
    origin = crew.me.generation, crew.rank
    hashes = [share.columns["hash"] for share in shares]
    _kept.append(_Snapshot(rounds, origin, hashes, [some.copy() for some in scores]))
    if crew.size > 1:
        nodes = crew.allgather(crew.me.node_id)
        ring = sorted(range(crew.size), key=nodes.__getitem__)
        # Far enough round the ring to leave the node, where there is another.
        step = max(Counter(nodes).values()) % crew.size or 1
        after, before = (ring[(ring.index(crew.rank) + way) % crew.size] for way in (step, -step))
        _kept.extend(crew.trade({after: _kept[0]}, [before]))


def starting_scores(
    share: Share, bias: list[float], earlier: Model | None, params: Params
) -> Array:
    """A read-only view if all rows start alike, which takes no memory beside the raw rows."""
    scores = np.broadcast_to(np.array(bias)[:, None], (len(bias), len(share)))
    if "offset" in share.columns:
        scores = writable(scores)
        scores += share.columns.pop("offset").T
    if earlier is not None:
        scores = writable(scores)
        with Booster.load(earlier.text()) as booster:
            for span, matrix in share.blocks():
                scores[:, span] += booster.predict(matrix, params.only("num_threads")).T
    return scores


def catch_up(
    crew: Crew, shares: Sequence[Share], scores: list[Array], model: Model, params: Params
) -> None:
    """Turns starting scores into those after the model's trees, to the bit."""
    rounds, snapshots = _usable_snapshots(crew, len(model.trees) // model.classes)
    skipped = rounds * model.classes
    for number, (share, some) in enumerate(zip(shares, scores, strict=True)):
        unknown = np.ones(len(share), bool)
        if rounds:
            known = [(kept.hashes[number], kept.scores[number]) for kept in snapshots]
            _recall(crew, known, share.columns["hash"], some, unknown)
        _replay(
            dataclasses.replace(model, trees=model.trees[:skipped]), share, some, params, unknown
        )
        _replay(dataclasses.replace(model, trees=model.trees[skipped:]), share, some, params, None)


def _usable_snapshots(crew: Crew, committed: int) -> tuple[int, list[_Snapshot]]:
    """The round that most snapshots are of, and the ones that this rank is to hand out."""
    holders: dict[tuple[int, tuple[int, int]], int] = {}
    for rank, held in enumerate(crew.allgather([(kept.rounds, kept.origin) for kept in _kept])):
        holders |= {key: rank for key in held if key[0] <= committed}
    counts = Counter(rounds for rounds, _ in holders)
    best = max(counts, key=lambda rounds: rounds * counts[rounds], default=0)
    return best, [
        kept
        for kept in _kept
        if holders.get((best, kept.origin)) == crew.rank and kept.rounds == best
    ]


def _recall(
    crew: Crew, known: list[tuple[Array, Array]], hashes: Array, scores: Array, unknown: Array
) -> None:
    """Looks rows up by their hashes, at the rank that each hash falls to."""
    known = [*known, (hashes[:0], scores[:, :0])]
    for rows, *offered in zip(waves(hashes), *(waves(keys) for keys, _ in known), strict=True):
        pairs = list(zip(known, offered, strict=True))
        keys = np.concatenate([keys[some] for (keys, _), some in pairs])
        values = np.hstack([values[:, some] for (_, values), some in pairs])
        offers = crew.exchange([(keys[some], values[:, some]) for some in crew.split_by_hash(keys)])
        keys = np.concatenate([keys for keys, _ in offers])
        order = np.argsort(keys)
        keys, values = keys[order], np.hstack([values for _, values in offers])[:, order]

        rows = rows[np.argsort(hashes[rows])]  # sorted questions are answered from the cache
        owned = [rows[some] for some in crew.split_by_hash(hashes[rows])]
        answers = []
        for asked in crew.exchange([hashes[some] for some in owned]):
            places = np.searchsorted(keys, asked)
            found = places < np.searchsorted(keys, asked, "right")
            answers.append((found, values[:, places[found]]))
        for some, (found, recalled) in zip(owned, crew.exchange(answers), strict=True):
            scores[:, some[found]] = recalled
            unknown[some[found]] = False


def _replay(model: Model, share: Share, scores: Array, params: Params, only: Array | None) -> None:
    """Adds tree by tree, as training did: a sum of the trees would round differently."""
    if not model.trees or (only is not None and not only.any()):
        return
    values = [leaf_values(tree) for tree in model.trees]
    step = 64 * len(scores)
    for trees in spans(len(values), step):
        with Booster.load(dataclasses.replace(model, trees=model.trees[trees]).text()) as booster:
            for span, matrix in share.blocks():
                wanted = np.arange(matrix.shape[0]) if only is None else np.flatnonzero(only[span])
                for part in spans(len(wanted), 1 + 262_144 // step):
                    rows = wanted[part]
                    leaves = booster.predict(matrix[rows], params.only("num_threads"), leaves=True)
                    sums = scores[:, span.start + rows]
                    for number, leaf in enumerate(leaves.T.astype(np.intp, order="C")):
                        sums[number % len(scores)] += values[trees.start + number][leaf]
                    scores[:, span.start + rows] = sums
