"""`prepare`, and the class that it puts in front of a trainer's own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from raymesh._member.context import context
from raymesh._training.batches import whole_number
from raymesh._training.overrides import overridden
from raymesh.errors import ConfigError

try:
    from transformers import Trainer
except ImportError as error:
    raise ImportError(
        f"raymesh.transformers needs {error.name}. Install raymesh with its 'transformers' extra"
    ) from error

from raymesh.transformers import _private
from raymesh.transformers._logs import logging_to
from raymesh.transformers._train_call import TrainCall

T = TypeVar("T")


def prepare(trainer: T, *, global_batch_size: int, commit_every: int = 50) -> T:
    """Make a `Trainer`, or a subclass's instance, elastic. Its `train()` then resumes by itself.

    Call it in the function given to `mesh.run`, after `me.init_process_group()`.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"prepare() takes a transformers.Trainer, not {trainer!r:.80}")
    terms = (
        whole_number("global_batch_size", global_batch_size, least=1),
        whole_number("commit_every", commit_every, least=1),
    )
    _private.check(trainer)
    _refuse_what_cannot_resize(trainer)
    if not isinstance(trainer, Elastic):
        plain: Any = type(trainer)
        trainer.__class__ = _elastic_class(plain)
    vars(trainer)["raymesh_terms"] = terms
    return trainer


class Elastic(_private.PrivateHooks):
    """The public methods of `Trainer` that raymesh extends."""

    accelerator: Any
    args: Any
    callback_handler: Any
    raymesh_call: TrainCall | None = None
    raymesh_terms: tuple[int, int]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        call = TrainCall(self, *self.raymesh_terms)
        folder = None if call.is_resumed else resume_from_checkpoint
        logs = logging_to(call.committed.get("logs", {}), self.callback_handler.callbacks)
        quickly = _private.starting_quickly(self.accelerator, is_resumed=call.is_resumed)
        with overridden(self, raymesh_call=call), logs, quickly:
            return self._plain.train(folder, *args, **options)

    def get_train_dataloader(self) -> Any:
        call = self.raymesh_call
        if call is None:
            return self._plain.get_train_dataloader()
        if call.loader is None:
            with overridden(self.accelerator, prepare_data_loader=lambda loader, **_: loader):
                call.take_over(self._plain.get_train_dataloader())
        return call.loader

    def set_initial_training_values(self, *args: Any, **options: Any) -> Any:
        call = self.raymesh_call
        with call.counting_steps() if call else contextlib.nullcontext():
            return self._plain.set_initial_training_values(*args, **options)

    def get_total_train_batch_size(self, _args: Any) -> int:
        return self.raymesh_terms[0]

    def get_batch_samples(self, loading: Iterator[Any], _count: int, device: torch.device) -> Any:
        def count_items(batches: list[Any]) -> Any:
            return self._plain.get_batch_samples(iter(batches), len(batches), device)[1]

        assert self.raymesh_call is not None
        return self.raymesh_call.begin_step(loading, count_items)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step = functools.partial(self._plain.training_step, model)
        if self.raymesh_call is None:
            return step(inputs, num_items_in_batch)
        return self.raymesh_call.weighting.run_step(step, model, num_items_in_batch)

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        """Otherwise a batch's loss would depend on the number of ranks, and on their batches."""
        with overridden(self.args, average_tokens_across_devices=False):
            return self._plain.evaluation_loop(*args, **options)

    @property
    def _plain(self) -> Any:
        return super()


@functools.cache
def _elastic_class(plain: type) -> type:
    """It keeps the name, which model cards show."""
    return type(plain.__name__, (Elastic, plain), {"__module__": plain.__module__})


def _refuse_what_cannot_resize(trainer: Any) -> None:
    me, args = context(), trainer.args
    is_distributed = torch.distributed.is_initialized() and args.parallel_mode.name == "DISTRIBUTED"
    if not is_distributed or (args.process_index, args.world_size) != (me.rank, me.size):
        raise ConfigError(
            "this trainer doesn't know the group. In the function given to mesh.run, call "
            "raymesh.context().init_process_group() first, and then make the TrainingArguments"
        )
    if trainer.is_deepspeed_enabled:
        raise ConfigError("DeepSpeed's state can't be cut for another size. Use DDP or FSDP2")
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ConfigError(
            "an elastic Trainer gives every rank its own rows, so it can't use tensor, context or "
            "sequence parallelism. Use DDP or FSDP2, or write the loop with raymesh.State"
        )
    if args.auto_find_batch_size:
        raise ConfigError(
            "auto_find_batch_size starts training again on one rank alone. Turn it off, and set "
            "per_device_train_batch_size to what fits, which doesn't change the result"
        )
