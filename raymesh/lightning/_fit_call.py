"""One call of an elastic `trainer.fit()`: its place in the data, its commits and its restore.

Each hook gets Lightning's plain method first. To Lightning, a step is one batch however many
micro-batches it has, so nothing that it counts depends on the group's size.
"""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from raymesh._member.attempt import ends_only_the_attempt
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
from raymesh.errors import ConfigError
from raymesh.lightning import _extras, _private

_CALL = "trainer.fit"
_OWN_LOOP = "or write the loop yourself, with raymesh.State and raymesh.Batches"
_COUNTED_IN_BATCHES = ("limit_train_batches", "val_check_interval")
Plain = Callable[..., Any]


class FitCall:
    def __init__(
        self, trainer: Any, package: Any, global_batch_size: int, commit_every: int
    ) -> None:
        self.committed = begin_training(_CALL) or {}
        self.left_by: BaseException | None = None
        """The resize or the loss that has ended the fit, and that Lightning mustn't see."""
        self._trainer = trainer
        self._package = package
        self._me = context()
        self._global_batch_size = global_batch_size
        self._points = CommitPoints(self._me, commit_every)
        self._users_accumulation: int = trainer.accumulate_grad_batches
        self._order = RowOrder(**self.committed["order"]) if self.committed else None
        self._epoch, self._offset = self.committed.get("position", (0, 0))
        """Where the next step is."""
        self._unadded_sums = self.committed.get("epoch_sums")
        self._is_resuming = bool(self.committed)
        self._weight = 1.0
        self._sampler: MicroBatches
        self._state: State

    def run(self, plain: Plain, *args: Any, **options: Any) -> None:
        trainer = self._trainer
        _extras.reopen_logs(trainer, self._package, self.committed.get("logs", []))
        try:
            plain(*args, **options)
        except BaseException as error:
            if not ends_only_the_attempt(error):
                raise
            self.left_by = error
            _extras.flush_logs(trainer, self._package)
            if trainer.progress_bar_callback is not None:
                trainer.progress_bar_callback.teardown(trainer, trainer.lightning_module, "fit")
            _private.tear_down(trainer)

    def prepare_data(self, plain: Plain) -> None:
        """One member on each node does it, as with one process for each device."""
        self._refuse_what_cannot_resize()
        environment = self._trainer.strategy.cluster_environment
        with overridden(environment, shown_local_rank=self._me.local_rank):
            plain()

    def restore_hooks(self, plain: Plain, *args: Any, **options: Any) -> None:
        plain(*args, **options)
        if self.committed:
            self._load_hooks()

    def setup_data(self, plain: Plain) -> None:
        """The user has given these limits in batches, of which several were to make a step."""
        trainer, per_step = self._trainer, self._users_accumulation
        limits = {name: getattr(trainer, name) for name in _COUNTED_IN_BATCHES}
        steps = {name: -(-each // per_step) for name, each in limits.items() if type(each) is int}
        with _private.sharing_loaders(trainer, False), overridden(trainer, **steps):
            plain()

    def take_over_loader(self, plain: Plain) -> Any:
        trainer, loader = self._trainer, plain()
        own = order_of(loader, self._global_batch_size, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        self._order = agree_on(self._me, own, self._order)
        step = max(trainer.global_step, self.committed.get("step", 0))
        elastic, self._sampler = elastic_loader(self._me, loader, self._order, step)
        self._aim_sampler()
        return elastic

    def restore(self, plain: Plain) -> None:
        trainer = self._trainer
        plain()
        trainer.fit_loop.setup_data()
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step":
                config.frequency //= math.gcd(config.frequency, self._users_accumulation)
        self._state = State(
            model=trainer.strategy.model,
            optimizer=trainer.optimizers[0] if trainer.optimizers else None,
            schedulers=dict(enumerate(each.scheduler for each in trainer.lr_scheduler_configs)),
            precision=trainer.precision_plugin,
            random=own_generators(trainer.strategy.root_device),
            hooks=None,
            progress=None,
        )
        step = logged = trainer.global_step
        if self._me.restore(into=self._state) is not None:
            step = self.committed["step"]
            self._points.note_commit(step)
            logged = self.committed["logged_step"]
            trainer.should_stop = self.committed["should_stop"]
            for name, value in self.committed["metrics"].items():
                trainer.callback_metrics[name] = torch.tensor(value)
        elif step:  # The user has given a `ckpt_path`.
            self._epoch, self._offset = divmod(step, trainer.num_training_batches)
        _private.set_totals(trainer, epoch=self._epoch, step=step, logged=logged)

    def begin_epoch(self, plain: Plain) -> None:
        trainer = self._trainer
        plain()
        if trainer.current_epoch != self._epoch:  # The module has cut the last epoch short.
            self._epoch, self._offset = trainer.current_epoch, 0
        if self._is_resuming and _extras.has_starting_hooks(trainer, self._package):
            # They have run again, to set up what no commit holds. This undoes all else they did.
            self._load_hooks()
            self._me.restore(into=self._state)
        self._is_resuming = False
        self._aim_sampler()
        if self._offset:
            _private.skip_to(trainer, self._offset)

    def advance(self, plain: Plain, *args: Any) -> None:
        """The last step has been logged, validated and saved by now, so a commit skips nothing."""
        trainer = self._trainer
        if self._points.is_due(trainer.global_step):
            self._commit()
        weights = self._sampler.weights(self._offset)
        self._offset += 1
        if self._offset == trainer.num_training_batches:
            self._epoch += 1
            self._offset = 0
        for number, self._weight in enumerate(weights, 1):
            with _private.micro_batch(
                trainer, is_first=number == 1, is_last=number == len(weights)
            ):
                plain(*args)
        _private.count_rows_exactly(trainer)
        if self._unadded_sums:
            _private.add_epoch_sums(trainer, self._unadded_sums, self._me.size)
            self._unadded_sums = None

    def backward(self, plain: Plain, loss: torch.Tensor, *args: Any, **options: Any) -> Any:
        return plain(loss * self._weight, *args, **options)

    def save_checkpoint(self, plain: Plain, *args: Any, **options: Any) -> None:
        plain(*args, **options)
        self._points.has_saved = True

    def finish(self, plain: Plain) -> None:
        """The commit follows `on_train_end`, which a fit with no step left doesn't call."""
        plain()
        self._commit()

    def _commit(self) -> None:
        trainer = self._trainer
        assert self._order is not None
        _extras.flush_logs(trainer, self._package)
        known = trainer.callback_metrics.items()
        metrics = {name: float(value) for name, value in known if torch.numel(value) == 1}
        self._points.note_commit(trainer.global_step)
        self._state.hooks = _extras.save_hooks(trainer, self._package)
        self._state.progress = new_progress(_CALL, self._order) | {
            "position": (self._epoch, self._offset),
            "step": trainer.global_step,
            "logged_step": _private.logged_step(trainer),
            "should_stop": bool(trainer.should_stop),
            "metrics": metrics,
            "epoch_sums": self._me.all_gather(_private.epoch_sums(trainer)).result(),
            "logs": _extras.names_of_logs(trainer),
        }
        self._me.commit(self._state, metrics | {"step": trainer.global_step}, wait=False)
        self._state.hooks = None

    def _load_hooks(self) -> None:
        saved = self._me.restore(into=State(hooks=None), partial=True).hooks
        _extras.load_hooks(self._trainer, self._package, saved)

    def _aim_sampler(self) -> None:
        self._sampler.start = self._epoch * len(self._sampler.batches) + self._offset

    def _refuse_what_cannot_resize(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        scheduler = self._package.callbacks.GradientAccumulationScheduler
        if not module.automatic_optimization:
            raise ConfigError(
                "raymesh can't accumulate gradients under manual optimization. Set "
                f"automatic_optimization to True, {_OWN_LOOP}"
            )
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise ConfigError(f"give training_step a batch instead of dataloader_iter, {_OWN_LOOP}")
        if any(isinstance(callback, scheduler) for callback in trainer.callbacks):
            raise ConfigError("global_batch_size is fixed, so drop GradientAccumulationScheduler")
        if trainer.overfit_batches:
            raise ConfigError(
                "overfit_batches has its own sampler. Give a Subset of the data instead"
            )
