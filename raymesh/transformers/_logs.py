"""Keeps a run in one log of TensorBoard, Weights & Biases or MLflow, whoever is rank 0."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback

from raymesh.transformers import _private


def names_of_logs(callbacks: list[Any]) -> dict[str, Any]:
    """Only rank 0 has any."""
    names: dict[str, Any] = {}
    for number, callback in enumerate(_of_kind(TensorBoardCallback, callbacks)):
        names[f"tensorboard {number}"] = callback.logging_dir
    if _of_kind(WandbCallback, callbacks) and (run := sys.modules["wandb"].run):
        names["wandb"] = run.id
    if _of_kind(MLflowCallback, callbacks) and (run := sys.modules["mlflow"].active_run()):
        names["mlflow"] = run.info.run_id
    return names


@contextlib.contextmanager
def logging_to(names: dict[str, Any], callbacks: list[Any]) -> Iterator[None]:
    """The callbacks reopen these logs. If training is left early, they stay open for the next."""
    boards = _of_kind(TensorBoardCallback, callbacks)
    for number, callback in enumerate(boards):
        callback.logging_dir = names.get(f"tensorboard {number}") or callback.logging_dir
    variables: dict[str, str] = {}
    if "wandb" in names:
        variables |= {"WANDB_RUN_ID": names["wandb"], "WANDB_RESUME": "allow"}
    mlflows = _of_kind(MLflowCallback, callbacks)
    was_open = bool(mlflows and sys.modules["mlflow"].active_run())
    is_ours = was_open and sys.modules["mlflow"].active_run().info.run_id in _left_open
    if "mlflow" in names and not was_open:
        variables["MLFLOW_RUN_ID"] = names["mlflow"]
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    except BaseException:
        for callback in boards:
            if callback.tb_writer is not None:
                callback.tb_writer.close()
        for callback in mlflows:
            _private.leave_mlflow_run_open(callback)
            if not was_open and (run := sys.modules["mlflow"].active_run()):
                _left_open.add(run.info.run_id)
        raise
    finally:
        for name in added:
            os.environ.pop(name, None)
    if is_ours:
        sys.modules["mlflow"].end_run()


_left_open: set[str] = set()
"""The MLflow runs that an earlier entry's callback has opened, and that no callback will end."""


def _of_kind(kind: type, callbacks: list[Any]) -> list[Any]:
    return [callback for callback in callbacks if isinstance(callback, kind)]
