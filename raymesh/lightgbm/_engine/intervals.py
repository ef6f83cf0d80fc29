"""The intervals of `pd.cut`, which a model knows by their text."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

_TEXT = re.compile(r"([(\[])([-\d][^,]*), ?([-\di][^,]*)([)\]])")


class IntervalText(str):
    """The text of a category that was an interval, and not text, in the user's table."""

    __slots__ = ()


class Interval(NamedTuple):
    """An edge that isn't a number, such as a time, stays text. A time with a zone is in UTC."""

    left: float | str
    right: float | str
    has_left: bool
    has_right: bool

    def overlaps(self, other: "Interval") -> bool:
        try:
            return self.left < other.right and other.left < self.right  # type: ignore[operator]
        except TypeError:
            return False


def parse_interval(text: str) -> Interval | None:
    """Equal intervals parse alike, whether their edges are written as 30 or as 30.0."""
    found = _TEXT.fullmatch(text)
    if found is None:
        return None
    return Interval(_edge(found[2]), _edge(found[3]), found[1] == "[", found[4] == "]")


def _edge(text: str) -> float | str:
    with suppress(ValueError):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(text)
        if time.tzinfo is not None:
            return str(time.astimezone(UTC))
    return text
