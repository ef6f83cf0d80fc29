"""The counts that LightGBM keeps in 32 bits, and would let overflow."""

from raymesh.errors import ConfigError

_MAX_COUNT = 2**31 - 1


def check_row_count(rows: int, name: str) -> None:
    """The distributed learner adds up all members' rows, so more members don't help."""
    if rows > _MAX_COUNT:
        raise ConfigError(
            f"{name} has {rows:,} rows, but LightGBM counts at most 2**31 - 1; use a sample of them"
        )


def check_score_count(rows: int, classes: int, name: str, remedy: str) -> None:
    """For rows whose scores go to LightGBM in one call."""
    if rows * classes > _MAX_COUNT:
        raise ConfigError(
            f"{rows:,} rows of {name} with {classes} classes are on one member, but LightGBM "
            f"takes at most 2**31 - 1 scores there; {remedy}"
        )
