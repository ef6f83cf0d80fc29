"""Which checkpoints stay."""

from collections.abc import Collection, Mapping


def best(scores: Mapping[int, float | None]) -> int | None:
    """The number with the lowest score, and the earliest of those that tie."""
    ranked = [(score, number) for number, score in scores.items() if score is not None]
    return min(ranked)[1] if ranked else None


def surplus(scores: Mapping[int, float | None], keep: int, with_nans: Collection[int]) -> set[int]:
    """The numbers that aren't among the `keep` newest, the best, or the newest without NaNs."""
    sound = max(scores.keys() - with_nans, default=None)
    return set(sorted(scores)[:-keep]) - {best(scores), sound}
