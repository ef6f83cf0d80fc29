"""What a commit holds beside the module, its optimizer and its schedulers."""

from typing import Any

from raymesh.lightning import _private


def flush_logs(trainer: Any, package: Any) -> None:
    """A line from before a commit is never logged again, so it must be on disk first."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.save()
        if isinstance(logger, package.loggers.TensorBoardLogger):
            logger.experiment.flush()


def names_of_logs(trainer: Any) -> list[tuple[str, Any]] | None:
    """Only rank 0 is sure to know them."""
    if not trainer.is_global_zero:
        return None
    return [(type(logger).__name__, logger.version) for logger in trainer.loggers]


def reopen_logs(trainer: Any, package: Any, names: list[tuple[str, Any]]) -> None:
    for logger, (kind, version) in zip(trainer.loggers, names, strict=False):
        if type(logger).__name__ == kind and version is not None:
            _private.reopen_log(logger, version, package, is_writer=trainer.is_global_zero)


def save_hooks(trainer: Any, package: Any) -> dict[str, Any]:
    """The part of a Lightning checkpoint that the user's hooks and callbacks make."""
    plain = _plain_checkpoint(trainer, package)
    checkpoint = plain | {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
    _private.fill_checkpoint(trainer, package, checkpoint)
    if trainer.datamodule is not None:
        checkpoint["datamodule"] = trainer.datamodule.state_dict()
    return {
        key: each for key, each in checkpoint.items() if key not in plain or each is not plain[key]
    }


def load_hooks(trainer: Any, package: Any, saved: dict[str, Any]) -> None:
    if trainer.datamodule is not None and saved.get("datamodule"):
        trainer.datamodule.load_state_dict(saved["datamodule"])
    _private.load_checkpoint(trainer, package, _plain_checkpoint(trainer, package) | saved)


def has_starting_hooks(trainer: Any, package: Any) -> bool:
    """Whether the user's code runs as training or an epoch starts."""
    hooks = [
        getattr(type(owner), name)
        for owner in (trainer.lightning_module, *trainer.callbacks)
        for name in ("on_train_start", "on_train_epoch_start")
    ]
    return not all(hook.__module__.startswith(f"{package.__name__}.") for hook in hooks)


def _plain_checkpoint(trainer: Any, package: Any) -> dict[str, Any]:
    """The keys that a hook may expect. The commit has their contents elsewhere."""
    module = trainer.lightning_module
    return {
        "pytorch-lightning_version": package.__version__,
        "state_dict": module.state_dict(),
        "optimizer_states": [],
        "lr_schedulers": [],
        "hyper_parameters": dict(module.hparams),
    }
