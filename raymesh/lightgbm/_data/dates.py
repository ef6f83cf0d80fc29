"""Dates and times as seconds since 1970 in UTC. Durations and times of day are seconds too.

Every kind of value becomes whole microseconds first, so that all give the same number to the bit.
"""

import datetime
import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

import numpy as np

from raymesh.lightgbm._engine.arrays import Array

DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"
ORDERS = frozenset((DAY_FIRST, MONTH_FIRST, YEAR_FIRST, "without doubt"))
"""The ways to read 01-02-03. Only a spelling that leaves no doubt fits them all."""
PLACEHOLDERS = frozenset(
    {"", "?", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", r"\n", "<na>", "nat", "nan", "-nan"}
    | {"na", "n/a", "n.a.", "null", "(null)", "none", "nil", "missing", "unknown", "#n/a", "#na"}
    | {"#n/a n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#nv"}
    | {
        "#wert!",
        "#zahl!",
        "#bezug!",
        "#n/d",
        "#valeur!",
        "#¡valor!",
        "#¡div/0!",
        "#error!",
        "[null]",
    }
    | {"..", "0000-00-00", "0000-00-00 00:00:00", *(f".{letter}" for letter in ascii_lowercase)}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)
"""In lower case, what stands for a null among dates or numbers."""

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = 86_400_000_000
_MONTHS = (
    *("jan(uary?)?", "feb(ruary?)?", "m[aä]r(ch|z)?|mrz", "apr(il)?", "ma[yi]", "jun[ei]?"),
    *("jul[yi]?", "aug(ust)?", "sep(t|tember)?", "o[ck]t(ober)?", "nov(ember)?", "de[cz](ember)?"),
)
_FILLERS = re.compile(r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of)\b")
_YEAR = r"(?P<year>(1[6-9]|2[0-2])\d\d|9999|0001)"
_ANY_YEAR = rf"({_YEAR}|(?P<short>\d\d))"
_NAME = r"(?P<name>[a-zä]{3,9})\.?"
_D, _M, _TH = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(st|nd|rd|th|\.)?"
_SPELLINGS = [
    (re.compile(pattern), orders)
    for pattern, orders in (
        (rf"{_YEAR}[-/._年] ?{_M}[-/._月] ?{_D}[.日]?", ORDERS),
        (rf"{_YEAR}[-/ ]{_NAME}[-/ ]{_D}", ORDERS),
        (rf"{_D}{_TH}[-/ ]*{_NAME}[-/, ]*{_ANY_YEAR}", ORDERS),
        (rf"{_NAME}[-/ ]+{_D}{_TH}[-/, ]+{_ANY_YEAR}", ORDERS),
        (rf"{_D}\. ?{_M}\. ?{_YEAR}\.?", ORDERS),
        (r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<short>\d\d)", ORDERS),
        (rf"{_D}[-/.]{_M}[-/.]{_YEAR}", {DAY_FIRST}),
        (rf"{_M}[-/]{_D}[-/]{_YEAR}", {MONTH_FIRST}),
        (rf"{_D}(/|-(?=\d\d)){_M}\2(?P<short>\d\d)", {DAY_FIRST}),
        (rf"{_M}(/|-(?=\d\d)){_D}\2(?P<short>\d\d)", {MONTH_FIRST}),
        (r"(?P<short>\d\d)([-/])(?P<month>\d\d)\2(?P<day>\d\d)", {YEAR_FIRST}),
        (rf"{_YEAR}[-/](?P<month>\d\d)", ORDERS),
        (rf"{_M}/{_YEAR}", ORDERS),
        (rf"(?P<month>\d\d)\.{_YEAR}", ORDERS),
        (rf"{_NAME}[- ]{_YEAR}", ORDERS),
    )
]
_CLOCK = "\N{ALARM CLOCK}"
"""Stands where a text had its time."""
_DURATION = re.compile(rf"((?P<days>-?\d{{1,5}}) days?,? \+?)?{_CLOCK}\+?")
_COMPACT = r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)"
_TIME = (
    r"t?(?P<hour>\d{1,3}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\s*(?:(?P<half>[ap])\.? ?m\.?)?\s*(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>[01]\d):?(?P<zone_minute>[0-5]\d)?)?"
)


def to_seconds(times: Array) -> Array:
    """For NumPy's `datetime64` and `timedelta64`."""
    micros = times.astype(f"{times.dtype.kind}8[us]").view(np.int64)
    return np.where(np.isnat(times), np.nan, micros / 1e6)


def seconds_of(value: Any) -> float | None:
    """`None` if it is no date, time, duration or period of Python, NumPy or pandas."""
    value = getattr(value, "start_time", value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(to_seconds(np.array(value)))
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    if isinstance(value, datetime.datetime):
        value = value - _EPOCH.replace(tzinfo=value.tzinfo and datetime.UTC)
    elif isinstance(value, datetime.date):
        value = value - _EPOCH.date()
    if not isinstance(value, datetime.timedelta):
        return None
    return value // datetime.timedelta(microseconds=1) / 1e6


def date_orders(texts: Sequence[str]) -> frozenset[str]:
    """The orders in which each text is a date or a time, if it isn't a placeholder."""
    real = next((each for each in texts if not is_placeholder(each)), None)
    if real is None:
        return ORDERS
    # Most text is told apart without Arrow.
    if not (
        re.search(r":|\d \d\d?\.\d\d", real)
        or _day_in(real.lower())
        or re.match(_COMPACT, real.lower())
    ):
        return frozenset()
    if len(real) <= len("100:00:00") and _mixes_minutes_and_hours(texts):
        return frozenset()
    days, _, _ = _split(texts)
    return ORDERS.intersection(*(_day_in(day) for day in days if not is_placeholder(day)))


def text_seconds(texts: Sequence[str], order: str) -> Array:
    """For texts that fit the order. NaN stands for a placeholder."""
    days, positions, time = _split(texts)
    midnights = np.array([_day_in(day).get(order, np.nan) for day in days], np.float64)
    return np.asarray((midnights[positions] + np.nan_to_num(time)) / 1e6)


def is_placeholder(text: str) -> bool:
    return text.strip().lower() in PLACEHOLDERS


def _mixes_minutes_and_hours(texts: Sequence[str]) -> bool:
    """Beside 1:02:10, the time 58:30 may have minutes first."""
    patterns = re.compile(r"(2[5-9]|[3-5]\d):\d\d"), re.compile(r"\d+:\d\d:\d\d")
    return all(any(map(pattern.fullmatch, texts)) for pattern in patterns)


def _split(texts: Sequence[str]) -> tuple[list[str], Array, Array]:
    """The distinct texts without their time, each text's place among them, and its microseconds.

    NaN stands for no time. There are far fewer days than moments, so only days are read in Python.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    lower = pc.utf8_lower(pa.array(texts, pa.string()))
    for pattern, replacement in (
        (r"\p{Zs}", " "),
        (_COMPACT, r"\1-\2-\3 \4:\5:\6"),
        (r"([/a-z]\d{4}|\d[a-z]{3}\d\d):", r"\1 "),  # As a web server's log and SAS have it.
        (r"(\d\d \d\d?)\.(\d\d)\.(\d\d(\D|$))", r"\1:\2:\3"),  # As Oracle has it.
        (r"(\d{4} \d\d?)\.(\d\d)$", r"\1:\2"),
        (r"(gmt[-+]\d{4}) \(.*\)$", r"\1"),  # JavaScript names the zone as well.
    ):
        lower = pc.replace_substring_regex(lower, pattern, replacement)
    lower = pc.utf8_trim_whitespace(lower)
    # The zone's sign stays, since 08:00-10:00 without a day is a span and no time.
    days = pc.replace_substring_regex(lower, _TIME, rf"{_CLOCK}\6", max_replacements=1)
    days = days.dictionary_encode()
    found = pc.extract_regex(lower, _TIME)
    fields = dict(zip(found.type.names, found.flatten(), strict=True))

    def number(digits: Any) -> Array:
        """NaN where there is no time."""
        return _to_numpy(pc.utf8_lpad(digits, 1, "0").cast(pa.float64()).fill_null(np.nan))

    def has(field: str, text: str) -> Array:
        return _to_numpy(pc.equal(fields[field], text).fill_null(False).cast(pa.int8())) > 0

    hour = number(fields["hour"])
    hour = np.where(has("half", "a"), hour % 12, np.where(has("half", "p"), hour % 12 + 12, hour))
    zone = number(fields["zone_hour"]) * 60 + number(fields["zone_minute"])
    minutes = hour * 60 + number(fields["minute"]) + np.where(has("sign", "-"), zone, -zone)
    fraction = pc.utf8_slice_codeunits(pc.utf8_rpad(fields["fraction"], 6, "0"), 0, 6)
    time = (minutes * 60 + number(fields["second"])) * 1e6 + number(fraction)
    return days.dictionary.to_pylist(), _to_numpy(days.indices), time


def _to_numpy(array: Any) -> Array:
    """Arrow's `to_numpy` would import pandas."""
    return np.from_dlpack(array)


@functools.lru_cache(maxsize=1 << 16)
def _day_in(text: str) -> dict[str, int]:
    """By each order that fits, the day's first microsecond."""
    if duration := _DURATION.fullmatch(text):
        return dict.fromkeys(ORDERS, int(duration["days"] or 0) * _DAY)
    text = " ".join(re.sub(f"{_CLOCK}[-+]?", " ", _FILLERS.sub("", text)).split()).strip(", ")
    days: dict[str, int] = {}
    for pattern, orders in _SPELLINGS:
        if found := pattern.fullmatch(text):
            with suppress(ValueError):
                days = dict.fromkeys(orders, _midnight(found.groupdict())) | days
    return days


def _midnight(fields: dict[str, str]) -> int:
    if fields.get("short"):
        if 40 <= (short := int(fields["short"])) < 69:
            raise ValueError("either century is likely")
        fields["year"] = str(short + (2000 if short < 40 else 1900))
    if name := fields.get("name"):
        is_named = [bool(re.fullmatch(pattern, name)) for pattern in _MONTHS]
        fields["month"] = str(1 + is_named.index(True))
    day = datetime.date(int(fields["year"]), int(fields["month"]), int(fields.get("day", 1)))
    return (day - _EPOCH.date()).days * _DAY
