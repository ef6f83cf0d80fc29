"""The gradients of lambdarank and rank_xendcg, for many queries of a similar length at once."""

import functools
from collections.abc import Callable

import numpy as np

from raymesh.lightgbm._engine.arrays import Array, spans, uniform
from raymesh.lightgbm._engine.params import TrainParams

_BATCH = 32_768  # documents whose temporaries stay in the cache


class RankingObjective:
    """Each of `batches` takes the scores and a seed, and fills in its gradients and hessians.

    A batch has a column for each query, padded to a length that depends on that query alone, so a
    query's gradients are the same to the bit whichever others share its member.
    """

    def __init__(self, rows: dict[str, Array], params: TrainParams) -> None:
        self.label, self.hashes = rows["label"], rows["hash"]
        self.gains = np.array(params.numbers("label_gain") or 2.0 ** np.arange(31) - 1, np.float32)
        self.sigmoid = params.number("sigmoid", 1)
        self.normalize = params.flag("lambdarank_norm", True)
        self.depth = int(params.number("lambdarank_truncation_level", 30))
        # Equal scores are ranked in this order, which therefore mustn't be the rows' own.
        order = np.lexsort((rows["hash"], rows["query"])).astype(np.int32)
        _, starts, lengths = np.unique(rows["query"][order], return_index=True, return_counts=True)
        step = 2 ** np.maximum(np.frexp(lengths)[1] - 3, 0)
        padded = -(-lengths // step) * step
        method = self._lambdarank if params.objective == "lambdarank" else self._xendcg
        self.batches: list[Callable[[Array, int, Array, Array], None]] = []
        for length in np.unique(padded[lengths > 1]).tolist():
            queries = np.flatnonzero(padded == length)
            for span in spans(len(queries), max(16, _BATCH // length)):
                # NumPy would add up a single column in another order than one of several.
                batch = np.resize(queries[span], max(2, span.stop - span.start))
                places = np.arange(length)[:, None]
                real = places < lengths[batch]
                documents = order[starts[batch] + places * real]
                self.batches.append(functools.partial(method, documents, real))

    def _lambdarank(
        self,
        documents: Array,
        real: Array,
        scores: Array,
        _: int,
        gradients: Array,
        hessians: Array,
    ) -> None:
        ranking = np.argsort(np.where(real, -scores[documents], np.inf), axis=0, kind="stable")
        documents = np.ascontiguousarray(np.take_along_axis(documents, ranking, axis=0))
        score = ((scores[documents] - scores[documents[0]]) * real).astype(np.float32)
        gain = self.gains[self.label[documents].astype(np.intp)] * real
        discount = (1 / np.log2(np.arange(2, len(gain) + 2)[:, None])).astype(np.float32)
        present = real.astype(np.float32)
        gradient, hessian = np.zeros_like(score), np.zeros_like(score)
        lambda_sum = np.zeros(score.shape[1], np.float32)
        for top in range(min(self.depth, len(score) - 1)):
            rest = slice(top + 1, None)
            gain_gap = (gain[top] - gain[rest]) * present[rest]
            score_gap = score[top] - score[rest]
            error = 1 / (1 + np.exp(np.copysign(self.sigmoid * score_gap, gain_gap)))
            lambdas = gain_gap * (discount[top] - discount[rest]) * error
            if self.normalize:
                lambdas /= 0.01 + np.abs(score_gap)
            gradient[top] -= lambdas.sum(axis=0)
            gradient[rest] += lambdas
            np.abs(lambdas, out=lambdas)
            lambda_sum += lambdas.sum(axis=0)
            lambdas *= 1 - error
            hessian[top] += lambdas.sum(axis=0)
            hessian[rest] += lambdas
        best_dcg = (-np.sort(-gain, axis=0) * discount)[: self.depth].sum(axis=0, dtype=np.float64)
        scale = self.sigmoid / np.where(best_dcg > 0, best_dcg, np.inf)
        if self.normalize:
            scale *= np.where(score.any(axis=0), 1, 0.01)  # all tied: no division by the lead
            total = 2 * lambda_sum * scale
            scale *= np.where(total > 0, np.log2(1 + total) / total, 1)
        gradients[documents[real]] = (gradient * scale)[real]
        hessians[documents[real]] = (hessian * scale * self.sigmoid)[real]

    def _xendcg(
        self,
        documents: Array,
        real: Array,
        scores: Array,
        seed: int,
        gradients: Array,
        hessians: Array,
    ) -> None:
        probability = np.exp(scores[documents] - scores[documents].max(axis=0)) * real
        probability /= probability.sum(axis=0)
        target = (2.0 ** self.label[documents] - uniform(self.hashes[documents], seed)) * real
        term = probability - target / target.sum(axis=0)
        gradient = term.copy()
        for _ in range(2):  # the next terms of the series for the inverse Hessian
            term /= np.maximum(1 - probability, 1e-15)
            term = probability * (term.sum(axis=0) - term)
            gradient += term
        gradients[documents[real]] = gradient[real]
        hessians[documents[real]] = (probability * (1 - probability))[real]
