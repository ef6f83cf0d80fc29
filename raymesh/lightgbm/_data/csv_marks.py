"""A text file's decimal mark, which decides whether 1.250 has decimals or thousands."""

from collections.abc import Collection

from raymesh.errors import ConfigError
from raymesh.lightgbm._data.csv_cells import COMMA, MARKS, POINT, Spelling

_ADVICE = "Write all numbers with a decimal point and without thousands separators"


def decimal_mark(
    numbers: Collection[tuple[str, Spelling]], path: str, separator: str, trained: str | None
) -> str | None:
    """`None` if nothing shows one, and the point will do. `trained` is training's dialect.

    A column that is surely numbers decides. Otherwise all hints must agree.
    """
    showing = sorted((each for each in numbers if each[1].marks != MARKS), key=lambda each: each[0])
    shown = {mark: name for name, each in showing for mark in each.marks}
    if len(shown) == 2:
        raise ConfigError(
            f"{path} has decimal points in column {shown[POINT]!r}, and decimal commas in "
            f"{shown[COMMA]!r}. {_ADVICE}, or name a column of categories in categorical_feature"
        )
    clear = {name for name, _ in showing}
    doubtful = sorted(
        (name, each.doubtful, each.is_grouped)
        for name, each in numbers
        if each.doubtful and name not in clear
    )
    if not doubtful or any(each.is_sure for _, each in showing):
        return next(iter(shown), None)
    hints = {
        *shown,
        *(POINT if COMMA in cell else COMMA for _, cell, grouped in doubtful if grouped),
    }
    usual = COMMA if separator == ";" else POINT
    if trained is not None and trained[0] == separator:
        usual = trained[1]
        hints.add(usual)
    elif trained is not None and trained[1] == COMMA:
        hints.add(COMMA)
    if hints == {usual}:
        return usual
    for name, cell, _ in doubtful:
        if hints or usual == COMMA or COMMA in cell:
            raise ConfigError(
                f"column {name!r} of {path} holds {cell!r}, and nothing in the file shows for "
                f"sure whether that has decimals or thousands. {_ADVICE}, separate the columns "
                "with commas, and name columns of versions or lists in categorical_feature"
            )
    return None
