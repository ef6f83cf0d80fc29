"""Whether a column's text is dates, and in which order, judged from all members' rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.blocks import RowBlock
from raymesh.lightgbm._data.dates import ORDERS, YEAR_FIRST, date_orders, is_placeholder
from raymesh.lightgbm._engine.communicator import AllGather

_SHORT_DATE = re.compile(r"(\d\d)[-/]\d\d[-/](\d\d)\b")


@dataclass(frozen=True)
class DateSurvey:
    """`orders` are those that fit. `example` is a text that has ruled some out, with its source."""

    orders: frozenset[str] = ORDERS
    example: tuple[str, str] = ("", "")
    has_dates: bool = False
    is_declared: bool = False
    """Some table has given the column a type for categories."""
    ends: frozenset[tuple[int, str]] = frozenset()
    """Of dates such as 24/01/31, each first number with a 0, and each last one with a 1."""

    @property
    def likely(self) -> frozenset[str]:
        """Nearly any 31/01/24 also fits the year first, but a table has more days than years."""
        lasts = sum(is_last for is_last, _ in self.ends)
        if self.orders in (ORDERS, {YEAR_FIRST}) or lasts > len(self.ends) - lasts:
            return self.orders
        return self.orders - {YEAR_FIRST}

    @property
    def are_dates(self) -> bool:
        return self.has_dates and bool(self.orders) and not self.is_declared

    @property
    def is_clear(self) -> bool:
        return len(self.likely) in (1, len(ORDERS))

    def joined(self, other: "DateSurvey") -> "DateSurvey":
        orders = self.orders & other.orders
        return DateSurvey(
            orders,
            self.example if orders == self.orders else other.example,
            self.has_dates or other.has_dates,
            self.is_declared or other.is_declared,
            self.ends | other.ends,
        )

    def order(self, name: str, known: str | None) -> str | None:
        """`None` if it makes no difference. `known` is that of the training data."""
        is_as_trained = known in self.likely or (known == YEAR_FIRST and known in self.orders)
        if self.orders == ORDERS or is_as_trained:
            return known
        if self.is_clear:
            return min(self.likely)
        text, source = self.example
        problem = "which isn't a date like its other values"
        if self.orders:
            problem = f"and nothing shows whether it has the {' or the '.join(sorted(self.likely))}"
        raise ConfigError(
            f"column {name!r} of {source} holds {text!r}, {problem}. Write dates as in 2024-01-31. "
            "If they are categories, name the column in categorical_feature"
        )


def survey_dates(
    blocks: Sequence[RowBlock], names: Iterable[str], allgather: AllGather
) -> dict[str, DateSurvey]:
    mine = dict.fromkeys(names, DateSurvey())
    for name in mine:
        for block in blocks:
            if mine[name].orders and block.kinds.get(name) == "text":
                mine[name] = mine[name].joined(_survey(block, name, mine[name].orders))
    surveys = dict.fromkeys(mine, DateSurvey())
    for found in allgather(mine):
        surveys = {name: survey.joined(found[name]) for name, survey in surveys.items()}
    return surveys


def _survey(block: RowBlock, name: str, so_far: frozenset[str]) -> DateSurvey:
    texts = block.categories[name]
    orders = so_far & date_orders(texts)
    example = _first_to_narrow(texts, so_far, orders) if orders != so_far else ""
    has_dates = not all(map(is_placeholder, texts))
    short = filter(None, map(_SHORT_DATE.match, texts if orders and orders != ORDERS else ()))
    ends = frozenset(end for found in short for end in enumerate(found.groups()))
    return DateSurvey(orders, (example, block.source), has_dates, name in block.declared, ends)


def _first_to_narrow(texts: list[str], wide: frozenset[str], narrow: frozenset[str]) -> str:
    while len(texts) > 1:
        half = len(texts) // 2
        left = wide & date_orders(texts[:half])
        texts, wide = (texts[:half], wide) if left == narrow else (texts[half:], left)
    return texts[0]
