"""One call of an elastic `trainer.train()`: its place in the data, its commits and its restore."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer_callback import ExportableState

from raymesh._member.context import context
from raymesh._state.state import State
from raymesh._training.commit_points import (
    CommitPoints,
    begin_training,
    new_progress,
    own_generators,
)
from raymesh._training.loaders import RowOrder, agree_on, elastic_loader, order_of
from raymesh._training.micro_batches import MicroBatches
from raymesh._training.overrides import overridden
from raymesh.transformers import _private
from raymesh.transformers._logs import names_of_logs
from raymesh.transformers._weighting import Weighting

_CALL = "trainer.train"
_KEPT_FIELDS = (
    "best_global_step",
    "best_metric",
    "best_model_checkpoint",
    "epoch",
    "global_step",
    "log_history",
    "num_input_tokens_seen",
    "total_flos",
)
"""Those of `TrainerState`. The rest come from the arguments and from the rank."""


class TrainCall:
    def __init__(self, trainer: Any, global_batch_size: int, commit_every: int) -> None:
        self.committed = begin_training(_CALL) or {}
        self.is_resumed = bool(self.committed)
        self.loader: Any = None
        self.weighting = Weighting(trainer)
        self._trainer = trainer
        self._me = context()
        self._global_batch_size = global_batch_size
        self.points = CommitPoints(self._me, commit_every)
        self._unloaded_sums = self.committed.get("loss_sums")
        self._next = 0
        """The next step of the `Batches`. It passes `global_step` if an epoch is cut short."""
        self._order: RowOrder
        self._sampler: MicroBatches
        self._state: State

    def take_over(self, loader: Any) -> None:
        args = self._trainer.args
        seed = args.seed if args.data_seed is None else args.data_seed
        earlier = RowOrder(**self.committed["order"]) if self.committed else None
        self._order = agree_on(self._me, order_of(loader, self._global_batch_size, seed), earlier)
        step = self.committed.get("next", 0)
        self.loader, self._sampler = elastic_loader(self._me, loader, self._order, step)

    def counting_steps(self) -> contextlib.AbstractContextManager[None]:
        """The user's arguments are changed only for a while, since loggers record them."""
        return overridden(self._trainer.args, gradient_accumulation_steps=1)

    def first_position(self) -> tuple[int, int]:
        """The epoch to begin with, and how many of its steps are done."""
        state = self._trainer.state
        self._next = state.global_step  # It is 0 unless the user has given a checkpoint's folder.
        if self.committed:
            self._next = self.committed["next"]
            vars(state).update(self.committed["trainer"])
            if not os.path.isdir(state.best_model_checkpoint or "."):
                state.best_model_checkpoint = None  # As the trainer does when it resumes.
        if self.committed.get("has_stopped") or state.global_step >= state.max_steps:
            return state.num_train_epochs, 0
        epoch, offset = divmod(self._next, len(self._sampler.batches))
        return epoch, offset

    def restore(self) -> None:
        trainer = self._trainer
        self._state = State(
            model=trainer.model_wrapped,
            optimizer=getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
            random=own_generators(trainer.args.device),
            progress=None,
        )
        if self._me.restore(into=self._state) is None:
            return
        self.points.note_commit(trainer.state.global_step)
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in self.committed["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    @contextlib.contextmanager
    def in_epoch(self, epoch: int) -> Iterator[None]:
        trainer = self._trainer
        self._load_sums()
        self._next = self._sampler.start = max(self._next, epoch * len(self._sampler.batches))
        if hasattr(trainer.train_dataset, "set_epoch"):
            trainer.train_dataset.set_epoch(epoch)
        with (
            self.counting_steps(),
            overridden(trainer.args, average_tokens_across_devices=False, ignore_data_skip=False),
            overridden(trainer, get_resumed_dataloader=lambda loader, _skipped: loader),
        ):
            yield

    def begin_step(self, loading: Iterator[Any], count: Callable[[list[Any]], Any]) -> Any:
        """The last step has been logged, evaluated and saved by now, so a commit skips nothing.

        The trainer gets only the last micro-batch, since it can't vary their number by the step.
        """
        if self.points.is_due(self._trainer.state.global_step):
            self._commit(has_stopped=False)
        weights = self._sampler.weights(self._next)
        batches = [next(loading) for _ in weights]
        self._next += 1
        return batches[-1:], self.weighting.begin_step(batches, weights, count)

    def finish(self) -> None:
        state = self._trainer.state
        self._load_sums()
        if state.global_step != self.points.last_step:
            self._commit(has_stopped=state.global_step < state.max_steps)

    def _commit(self, *, has_stopped: bool) -> None:
        trainer = self._trainer
        trainer.store_flos()
        callbacks = self._stateful_callbacks().items()
        self._state.progress = new_progress(_CALL, self._order) | {
            "next": self._next,
            "has_stopped": has_stopped,
            "trainer": {name: getattr(trainer.state, name) for name in _KEPT_FIELDS},
            "loss_sums": _private.loss_sums(trainer),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in callbacks},
            "logs": names_of_logs(trainer.callback_handler.callbacks),
        }
        step = trainer.state.global_step
        self.points.note_commit(step)
        latest = {key: value for line in trainer.state.log_history for key, value in line.items()}
        self._me.commit(self._state, latest | {"step": step}, wait=False)

    def _load_sums(self) -> None:
        """The trainer sets them to zero after the restore."""
        if self._unloaded_sums is not None:
            _private.load_loss_sums(self._trainer, self._unloaded_sums)
            self._unloaded_sums = None

    def _stateful_callbacks(self) -> dict[str, Any]:
        """By their class, and their place among its instances."""
        named: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                number = sum(type(each) is type(callback) for each in named.values())
                named[f"{type(callback).__name__} {number}"] = callback
        return named
