"""`Trainer`, which puts itself in front of the `Trainer` of whichever Lightning is in use."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from raymesh._member.context import context
from raymesh._public_names import public_in
from raymesh._training.batches import whole_number
from raymesh._training.overrides import overridden
from raymesh.lightning import _private
from raymesh.lightning._fit_call import FitCall
from raymesh.lightning._packages import likely_package, package_of
from raymesh.lightning._placement import placed, refuse_other_strategies


@public_in("raymesh.lightning")
class Trainer:
    """Lightning's `Trainer`, elastic. Make it in the function given to `mesh.run`.

    `fit()` resumes by itself. `options` are Lightning's own.
    """

    _package: Any

    def __init__(self, *, global_batch_size: int, commit_every: int = 50, **options: Any) -> None:
        self._terms = (
            whole_number("global_batch_size", global_batch_size, least=1),
            whole_number("commit_every", commit_every, least=1),
        )
        self._options = options
        me = context()
        if not torch.distributed.is_initialized():
            me.init_process_group()
        self._set_up(package_of(options.values()) or likely_package())

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        **options: Any,
    ) -> None:
        """`ckpt_path` is used only if the run has no commit."""
        self._match(model)
        fit = FitCall(self, self._package, *self._terms)
        changes: dict[str, Any] = {"accumulate_grad_batches": 1}
        if fit.committed:
            ckpt_path = None
            _private.skip_first_broadcast(self.strategy)
            changes["num_sanity_val_steps"] = 0
        with (
            _private.hooked(self, fit),
            self._evaluating(),
            overridden(self, **changes),
        ):
            self._plain.fit(
                model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, **options
            )
        if fit.left_by is not None:
            try:
                raise fit.left_by
            finally:
                fit.left_by = None  # Its traceback holds this frame.

    def validate(self, model: Any = None, *args: Any, **options: Any) -> Any:
        self._match(model)
        with self._evaluating():
            return self._plain.validate(model, *args, **options)

    def test(self, model: Any = None, *args: Any, **options: Any) -> Any:
        self._match(model)
        with self._evaluating():
            return self._plain.test(model, *args, **options)

    def predict(self, model: Any = None, *args: Any, **options: Any) -> Any:
        self._match(model)
        return self._plain.predict(model, *args, **options)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def _plain(self) -> Any:
        return super()

    def _evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Every rank evaluates all rows, or the result would depend on the group's size."""
        return _private.sharing_loaders(self, self._options.get("use_distributed_sampler", False))

    def _set_up(self, package: Any) -> None:
        front: Any = getattr(self, "_front", type(self))
        self.__class__ = _joined(front, package)
        self._plain.__init__(**placed(self._options, self._package, context()))
        _private.check(self, self._package)
        refuse_other_strategies(self.strategy, self._package)

    def _match(self, model: Any) -> None:
        """If both packages are imported and no option is of either, only the module tells which."""
        package = package_of([model])
        if package not in (None, self._package) and package_of(self._options.values()) is None:
            self._set_up(package)


@functools.cache
def _joined(front: type, package: Any) -> Any:
    names = {"__module__": front.__module__, "_front": front, "_package": package}
    return type(front.__name__, (front, package.Trainer), names)
