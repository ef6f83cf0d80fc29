"""Which checkpoints stay."""

from collections.abc import Mapping


def best(scores: Mapping[int, float | None]) -> int | None:
    """The number with the lowest score, and the earliest of those that tie."""
    ranked = [(score, number) for number, score in scores.items() if score is not None]
    return min(ranked)[1] if ranked else None


def surplus(scores: Mapping[int, float | None], keep: int) -> set[int]:
    """The numbers that are neither among the `keep` newest, nor the best."""
    return set(sorted(scores)[:-keep]) - {best(scores)}
