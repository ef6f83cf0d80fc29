"""Runs a step's micro-batches, weighted so that the gradient is the whole batch's at any size."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from raymesh._training.overrides import overridden
from raymesh.errors import ConfigError
from raymesh.transformers import _private

_IGNORED_LABEL = -100
_USES = frozenset(
    {"__float__", "__int__", "__rdiv__", "__rtruediv__", "__truediv__", "div", "div_"}
    | {"divide", "item", "pow", "reciprocal", "tolist", "true_divide", "__itruediv__", "__idiv__"}
)


class Weighting:
    """A loss is either a sum over `num_items_in_batch`, or the mean of its own micro-batch.

    The trainer guesses which from the model's signature. It is wrong for a model that takes any
    keyword and for many a `compute_loss`, so raymesh watches what the first pass does.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._divides_by_count: bool | None = None
        self._passes: list[tuple[Any, float]] = []
        self._shifts_labels = _private.shifts_labels(trainer)

    def begin_step(
        self, batches: list[Any], weights: list[float], count: Callable[[list[Any]], Any]
    ) -> Any:
        """Returns `num_items_in_batch`. `count` is the trainer's own way to find that."""
        args = self._trainer.args
        with overridden(args, average_tokens_across_devices=True):
            total = count([each for each, weight in zip(batches, weights, strict=True) if weight])
        if total is None or not self._divides_by_count:
            weights = self._by_labels(batches, weights)
        self._passes = list(zip(batches, weights, strict=True))
        # The ranks' gradients are averaged, so each rank divides by the mean count.
        return None if total is None else total / args.world_size

    def run_step(self, training_step: Callable[[Any, Any], Any], model: Any, count: Any) -> Any:
        """`training_step` takes a micro-batch and the count, and runs it forward and backward."""
        trainer = self._trainer
        loss = 0.0
        for number, (batch, weight) in enumerate(self._passes, 1):
            is_last = number == len(self._passes)
            with (
                contextlib.nullcontext()
                if is_last
                else _private.accumulating(trainer, model, batch)
            ):
                loss += self._run_pass(functools.partial(training_step, batch), weight, count)
        self._passes = []
        return loss

    def _run_pass(self, training_step: Callable[[Any], Any], weight: float, count: Any) -> Any:
        trainer = self._trainer
        uses: list[str] = []
        given = count
        if self._divides_by_count is None and isinstance(count, torch.Tensor):
            given = _watched(count, uses)

        factors: list[float] = []

        def backward(loss: torch.Tensor, **options: Any) -> None:
            if count is not None and self._divides_by_count is None:
                self._divides_by_count = bool(uses)
            is_weighted = count is not None and self._divides_by_count
            factors.append(float(weight > 0) if is_weighted else weight)
            plain_backward(loss.as_subclass(torch.Tensor) * factors[-1], **options)

        plain_backward = trainer.accelerator.backward
        # Nobody may divide the loss by the number of micro-batches as well. Beside a sum over the
        # count, that is right for a term that is a mean, such as TRL's loss for experts.
        may_be_a_sum = count is not None and self._divides_by_count is not False
        passes = len(self._passes) if may_be_a_sum else 1
        with (
            overridden(trainer, loss_is_scaled_for_ga=True),
            overridden(trainer, current_gradient_accumulation_steps=passes),
            overridden(trainer.accelerator, backward=backward),
        ):
            loss = training_step(given)
        if not factors:
            raise ConfigError(
                "raymesh weights each micro-batch in self.accelerator.backward(loss), and this "
                "training_step didn't call it. Call that instead of loss.backward()"
            )
        return loss.as_subclass(torch.Tensor) * factors[-1]

    def _by_labels(self, batches: list[Any], weights: list[float]) -> list[float]:
        """A mean over tokens counts by its labelled tokens, and any other by its rows."""
        counts = [self._count_labels(batch) for batch in batches]
        if None in counts:
            return weights
        own = [
            count if count and weight else 0 for count, weight in zip(counts, weights, strict=True)
        ]
        args = self._trainer.args
        total = self._trainer.accelerator.reduce(torch.tensor(sum(own), device=args.device), "sum")
        return [count * args.world_size / max(total.item(), 1) for count in own]

    def _count_labels(self, batch: Any) -> int | None:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return None
        if "shift_labels" in batch:
            labels = batch["shift_labels"]
        elif labels.ndim > 1 and self._shifts_labels:
            labels = labels[..., 1:]
        return int(labels.ne(_IGNORED_LABEL).sum())


def _watched(count: torch.Tensor, uses: list[str]) -> torch.Tensor:
    """The same number, which notes in `uses` when something divides by it or reads it."""

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            if getattr(func, "__name__", "") not in _USES:
                return result
            uses.append(func.__name__)
            return result.as_subclass(torch.Tensor) if isinstance(result, cls) else result

    return count.as_subclass(Watched)
