"""Keeps a run in one log of TensorBoard, Weights & Biases or MLflow, whoever is rank 0."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback

from raymesh._member.attempt import ends_only_the_attempt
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
    if mlflows and sys.modules["mlflow"].active_run():
        mlflows = []  # The user has opened that run.
    if mlflows and "mlflow" in names:
        variables["MLFLOW_RUN_ID"] = names["mlflow"]
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    except BaseException as error:
        for callback in boards:
            if callback.tb_writer is not None:
                callback.tb_writer.close()
        for callback in mlflows if ends_only_the_attempt(error) else ():
            _private.leave_mlflow_run_open(callback)
            sys.modules["mlflow"].end_run(status="RUNNING")  # This process lets go of it.
        raise
    finally:
        for name in added:
            os.environ.pop(name, None)


def _of_kind(kind: type, callbacks: list[Any]) -> list[Any]:
    return [callback for callback in callbacks if isinstance(callback, kind)]
