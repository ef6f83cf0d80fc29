"""Every private name of transformers that raymesh uses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raymesh._training.overrides import overridden, require_names

_NEEDED = "transformers 5.27 or a later 5.x"
_NAMES = (
    "_defer_fsdp_gradient_reduction",
    "_evaluate",
    "_finalize_training",
    "_init_training_state",
    "_load_rng_state",
    "_loss_shifts_labels",
    "_prepare_for_training",
    "_run_epoch",
    "_save_checkpoint",
    "_track_num_input_tokens",
    "accelerator._models",
    "accelerator._optimizers",
    "accelerator.gradient_state._set_sync_gradients",
    "get_resumed_dataloader",
    "loss_is_scaled_for_ga",
)
_LOSS_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def check(trainer: Any, names: tuple[str, ...] = _NAMES) -> None:
    require_names(trainer, names, f"transformers {transformers.__version__}", _NEEDED)


class PrivateHooks:
    """Comes before the user's class, and passes the steps of `train()` to its `TrainCall`."""

    raymesh_call: Any

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **options)  # type: ignore[misc]
        position: tuple[int, int] = self.raymesh_call.first_position()
        return position

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **options)  # type: ignore[misc]
        self.raymesh_call.restore()
        return prepared

    def _run_epoch(self, *, epoch: int, epochs_trained: int, **options: Any) -> None:
        hidden = {}
        if self.raymesh_call.is_resumed:
            # The trainer goes on in the middle of an epoch only from a folder.
            options["resume_from_checkpoint"] = "the last commit"
            hidden["_load_rng_state"] = lambda _folder: None
        with self.raymesh_call.in_epoch(epoch), overridden(self, **hidden):
            super()._run_epoch(epoch=epoch, epochs_trained=epochs_trained, **options)  # type: ignore[misc]

    def _evaluate(self, *args: Any, skip_scheduler: bool = False, **options: Any) -> Any:
        if skip_scheduler and self.raymesh_call.is_resumed:
            return {}  # That is `eval_on_start`, which came before the first commit.
        return super()._evaluate(*args, skip_scheduler=skip_scheduler, **options)  # type: ignore[misc]

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        super()._save_checkpoint(*args, **options)  # type: ignore[misc]
        self.raymesh_call.points.has_saved = True

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        self.raymesh_call.finish()
        return super()._finalize_training(*args, **options)  # type: ignore[misc]


@contextlib.contextmanager
def accumulating(trainer: Any, model: Any, batch: Any) -> Iterator[None]:
    """Does what the trainer's loop does around a micro-batch that isn't its step's last."""
    gradients = trainer.accelerator.gradient_state
    if gradients.plugin_kwargs.get("sync_each_batch"):
        syncing = contextlib.nullcontext()
    elif trainer.is_distributed_loading_by_transformers and is_fsdp_managed_module(trainer.model):
        syncing = trainer._defer_fsdp_gradient_reduction()
    else:
        syncing = trainer.accelerator.no_sync(model)
    gradients._set_sync_gradients(False)
    with syncing:
        yield
    gradients._set_sync_gradients(True)
    trainer.current_flos += float(trainer.floating_point_ops(batch))
    trainer._track_num_input_tokens(batch)
    handler = trainer.callback_handler
    trainer.control = handler.on_substep_end(trainer.args, trainer.state, trainer.control)


@contextlib.contextmanager
def starting_quickly(accelerator: Any, *, is_resumed: bool) -> Iterator[None]:
    """Leaves out a garbage collection, and DDP's broadcast of weights that a restore replaces."""
    with contextlib.ExitStack() as stack:
        if not (accelerator._models or accelerator._optimizers):
            stack.enter_context(overridden(accelerator, free_memory=lambda: None))
        if is_resumed and accelerator.ddp_handler is not None:
            options = accelerator.ddp_handler.to_kwargs() | {"init_sync": False}
            stack.enter_context(overridden(accelerator.ddp_handler, to_kwargs=lambda: options))
        yield


def shifts_labels(trainer: Any) -> bool:
    """The trainer's own answer is no for GPT-2, and for a module that wraps a language model."""
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    kinds = {kind.__name__ for each in trainer.model.modules() for kind in type(each).__mro__}
    is_seq2seq = getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)
    return bool(trainer._loss_shifts_labels or (kinds & causal and not is_seq2seq))


def loss_sums(trainer: Any) -> dict[str, Any]:
    """What the next log line and the final `train_loss` are made of. Every rank calls it."""
    check(trainer, _LOSS_SUMS)
    return {
        "unlogged": trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean").item(),
        "logged": trainer._total_loss_scalar,
        "last_logged_step": trainer._globalstep_last_logged,
        "first_step": trainer._initial_global_step,
        "tokens": getattr(trainer, "_total_train_tokens", None),  # TRL's count.
    }


def load_loss_sums(trainer: Any, sums: dict[str, Any]) -> None:
    trainer._tr_loss.fill_(sums["unlogged"])
    trainer._total_loss_scalar = sums["logged"]
    trainer._globalstep_last_logged = sums["last_logged_step"]
    trainer._initial_global_step = sums["first_step"]
    if sums["tokens"] is not None:
        trainer._total_train_tokens = sums["tokens"]


def leave_mlflow_run_open(callback: Any) -> None:
    """The callback would end its run whenever it is collected, even if another has opened it."""
    callback._auto_end_run = False
