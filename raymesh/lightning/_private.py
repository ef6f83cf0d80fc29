"""Every private name of Lightning that raymesh uses."""

import contextlib
import csv
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from raymesh._training.overrides import overridden, require_names

_NEEDED = "Lightning 2.6 or a later 2.x"
_NAMES = (
    "_accelerator_connector.use_distributed_sampler",
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_checkpoint_connector.restore_training_state",
    "_data_connector.prepare_data",
    "_fit_impl",
    "_teardown",
    "fit_loop._data_fetcher",
    "fit_loop._data_source.dataloader",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.automatic_optimization._make_zero_grad_fn",
    "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total",
    "fit_loop.epoch_loop.batch_progress.total",
    "fit_loop.epoch_progress.total",
)


def check(trainer: Any, package: Any) -> None:
    require_names(trainer, _NAMES, f"{package.__name__} {package.__version__}", _NEEDED)


@contextlib.contextmanager
def hooked(trainer: Any, fit: Any) -> Iterator[None]:
    """Each of these steps of `fit()` goes to a method of `fit`, which also gets the plain step."""
    loop, checkpoints = trainer.fit_loop, trainer._checkpoint_connector
    hooks = [
        (trainer, "_fit_impl", fit.run),
        (trainer._data_connector, "prepare_data", fit.prepare_data),
        (checkpoints, "_restore_modules_and_callbacks", fit.restore_hooks),
        (checkpoints, "restore_training_state", fit.restore),
        (loop, "setup_data", fit.setup_data),
        (loop._data_source, "dataloader", fit.take_over_loader),
        (loop.epoch_loop, "reset", fit.begin_epoch),
        (loop.epoch_loop, "advance", fit.advance),
        (trainer.strategy, "backward", fit.backward),
        (trainer, "save_checkpoint", fit.save_checkpoint),
        (loop, "on_run_end", fit.finish),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(overridden(owner, **{name: _around(hook, getattr(owner, name))}))
        yield


def _around(hook: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: hook(plain, *args, **options)


def sharing_loaders(trainer: Any, is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Whether Lightning gives each rank a part of the loaders that it sets up meanwhile."""
    return overridden(trainer._accelerator_connector, use_distributed_sampler=is_on)


def skip_first_broadcast(strategy: Any) -> None:
    """DDP would send rank 0's weights to all, just before a restore replaces them."""
    if hasattr(strategy, "_ddp_kwargs"):
        strategy._ddp_kwargs = strategy._ddp_kwargs | {"init_sync": False}


def tear_down(trainer: Any) -> None:
    trainer._teardown()


def tensor_parallel_size(strategy: Any) -> Any:
    return getattr(strategy, "_tensor_parallel_size", 1)


@contextlib.contextmanager
def micro_batch(trainer: Any, *, is_first: bool, is_last: bool) -> Iterator[None]:
    """Only a step's first clears the gradients. Only its last steps the optimizer, and counts."""
    loop = trainer.fit_loop.epoch_loop
    later = {} if is_first else {"_make_zero_grad_fn": lambda *_: None}
    early: dict[str, Any] = {}
    if not is_last:
        early = {"_should_accumulate": lambda: True, "_num_ready_batches_reached": lambda: False}
        trainer.fit_loop._data_fetcher.fetched -= 1
    with overridden(loop.automatic_optimization, **later), overridden(loop, **early):
        yield
    if not is_last:
        loop.batch_progress.increment_by(-1)


def logged_step(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def set_totals(trainer: Any, *, epoch: int, step: int, logged: int) -> None:
    """Lightning's own way to resume would repeat some hooks, and skip others."""
    loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _set(loop.epoch_progress.total, epoch)
    _set(loop.epoch_progress.current, epoch)
    _set(epoch_loop.batch_progress.total, step)
    _set(epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, step)
    epoch_loop._batches_that_stepped = logged
    for each in (loop, epoch_loop, epoch_loop.val_loop):
        each.on_iteration_done()  # This forgets a restart from the user's `ckpt_path`.
    for callback in trainer.checkpoint_callbacks:
        callback._last_global_step_saved = step


def skip_to(trainer: Any, batches: int) -> None:
    """Call this once the epoch's counts have been reset."""
    _set(trainer.fit_loop.epoch_loop.batch_progress.current, batches)
    if trainer.current_epoch == 0:  # In any later epoch, Lightning begins the loader anew itself.
        iter(trainer.fit_loop._data_fetcher)


def _set(tracker: Any, count: int) -> None:
    tracker.load_state_dict(dict.fromkeys(tracker.state_dict(), count))


def hook_caller(package: Any) -> Any:
    return importlib.import_module(f"{package.__name__}.trainer.call")


def fill_checkpoint(trainer: Any, package: Any, checkpoint: dict[str, Any]) -> None:
    """Adds what the callbacks and the module's own hook would add to a checkpoint."""
    call = hook_caller(package)
    checkpoint["callbacks"] = call._call_callbacks_state_dict(trainer)
    call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
    call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)


def load_checkpoint(trainer: Any, package: Any, checkpoint: dict[str, Any]) -> None:
    call = hook_caller(package)
    call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
    call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
    call._call_callbacks_load_state_dict(trainer, checkpoint)


def epoch_sums(trainer: Any) -> dict[str, tuple[float, float]]:
    """The value and the count of rows so far, for each number that is logged with `on_epoch`."""
    return {
        key: (float(each.value), float(getattr(each, "cumulated_batch_size", 0)))
        for key, each in trainer.fit_loop.epoch_loop._results.items()
        if each.is_tensor and each.meta.on_epoch and not each.has_reset
    }


def count_rows_exactly(trainer: Any) -> None:
    """Lightning rounds the ranks' mean count of rows down, which is wrong for uneven shares."""
    for each in trainer.fit_loop.epoch_loop._results.values():
        if each.is_tensor and each.meta.on_epoch and each.meta.is_mean_reduction:
            each.cumulated_batch_size = each.cumulated_batch_size.to(each.value.dtype)


def add_epoch_sums(trainer: Any, of_ranks: list[dict[str, tuple[float, float]]], size: int) -> None:
    """Adds those of a commit to the numbers that have been logged since."""
    for key, each in trainer.fit_loop.epoch_loop._results.items():
        if not (sums := [own[key] for own in of_ranks if key in own]):
            continue
        values = [value for value, _ in sums]
        if each.meta.is_max_reduction:
            each.value = each.value.clamp(min=max(values))
        elif each.meta.is_min_reduction:
            each.value = each.value.clamp(max=min(values))
        else:
            each.value = each.value + sum(values) / size
        if each.meta.is_mean_reduction:
            rows = sum(count for _, count in sums) / size
            each.cumulated_batch_size = each.cumulated_batch_size + rows


def reopen_log(logger: Any, version: Any, package: Any, *, is_writer: bool) -> None:
    kinds = package.loggers
    if isinstance(logger, kinds.TensorBoardLogger | kinds.CSVLogger):
        logger._version = version
    if isinstance(logger, kinds.WandbLogger):
        logger._id = logger._wandb_init["id"] = version
    if isinstance(logger, kinds.MLFlowLogger):
        logger._run_id = version
    if isinstance(logger, kinds.CSVLogger) and is_writer and logger._experiment is None:
        writer = importlib.import_module(f"{package.__name__}.loggers.csv_logs").ExperimentWriter
        # The plain writer begins by deleting the metrics in its folder.
        appending = type("Appending", (writer,), {"_check_log_dir_exists": lambda _: None})
        opened = logger._experiment = appending(log_dir=logger.log_dir)
        if opened._fs.isfile(opened.metrics_file_path):
            with opened._fs.open(opened.metrics_file_path, "r", newline="") as file:
                opened.metrics_keys = next(csv.reader(file), [])
