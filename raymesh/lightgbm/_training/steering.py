"""How rank 0 asks the driver whether to go on, and with which parameters.

Only the driver can call. So it keeps a call of `next_question` pending, and brings the answer
with the next. A question stands until it is answered, and the driver may hear it twice.
"""

import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from raymesh._client.call import fail_with_call
from raymesh._future import Future, finish, shield
from raymesh.lightgbm._engine.model_text import ModelText
from raymesh.lightgbm._training.metrics import Evals

_POLL_SECONDS = 0.5
"""After this long the driver calls again, since another member may have become rank 0."""


@dataclass(frozen=True)
class RoundsNews:
    """The metrics and the trees of the rounds after `start`, up to `stop`.

    A generation's first news starts at 0, and brings the model without those trees.
    """

    start: int
    stop: int
    is_last: bool
    evals: Evals
    higher_is_better: dict[str, bool]
    trees: list[str]
    bias: list[float]
    template: ModelText | None


class Directions(NamedTuple):
    """`changes` has the parameters of the next round that differ from the fit's first ones."""

    last_round: int
    best_round: int
    changes: dict[str, Any]


class _PendingNews(NamedTuple):
    job_id: str
    ticket: str
    news: RoundsNews
    answer: Future[Directions]


_question: _PendingNews | None = None
_asked: Future[None] = Future()
"""Ends when the next question is asked."""


def ask_driver(job_id: str, news: RoundsNews) -> Directions:
    """Blocks the member's plain thread until the driver answers, or the fit is interrupted."""
    global _question, _asked
    answer: Future[Directions] = Future("the driver's callbacks")
    fail_with_call(answer)
    _question = _PendingNews(job_id, secrets.token_hex(8), news, answer)
    asked, _asked = _asked, Future()
    finish(asked, None)
    try:
        return answer.result()
    finally:
        _question = None


async def next_question(
    _instance: object, job_id: str, answered: tuple[str, Directions] | None
) -> tuple[str, RoundsNews] | None:
    """Gives a question's ticket and its news, or `None` if there is none for a while."""
    with anyio.move_on_after(_POLL_SECONDS):
        while True:
            asked, question = _asked, _question  # In this order, no question is missed.
            if question is not None and question.job_id == job_id and not question.answer.done():
                if answered is None or answered[0] != question.ticket:
                    return question.ticket, question.news
                finish(question.answer, answered[1])
            await shield(asked)
    return None
