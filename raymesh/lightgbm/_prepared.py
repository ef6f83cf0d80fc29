"""`prepare`, the fits on its members, and `train`, which is one such fit."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from raymesh._driver.loop import driver_tasks
from raymesh._driver.mesh import Mesh, keep_members
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future
from raymesh._public_names import public_in
from raymesh._scaling.scale import ScaleLike
from raymesh.lightgbm._arguments import read_data_arguments
from raymesh.lightgbm._fitter import Callbacks, Fitter, Metrics
from raymesh.lightgbm._progress import OnRound
from raymesh.lightgbm._result import TrainResult
from raymesh.lightgbm._training.loop import fit

if TYPE_CHECKING:
    import lightgbm


def prepare(
    mesh: Mesh,
    data: Any,
    *,
    scale: ScaleLike,
    label: str | None = None,
    features: Sequence[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    init_score: str | Sequence[str] | None = None,
    categorical_feature: str | Sequence[str | int] = "auto",
    valid_sets: Mapping[str, Any] | None = None,
    fold: str | None = None,
) -> Future["Prepared"]:
    """Starts members and loads the rows, for many fits. docs/lightgbm.md has the arguments."""
    columns = features, label, weight, group, init_score, categorical_feature
    arguments = read_data_arguments(data, valid_sets, *columns, keeps_rows=True, fold=fold)
    return Fitter(lambda: keep_members(mesh, fit, scale), scale, arguments).load(Prepared)


def train(
    mesh: Mesh,
    params: Mapping[str, Any],
    data: Any,
    *,
    scale: ScaleLike,
    label: str | None = None,
    num_boost_round: int = 100,
    features: Sequence[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    init_score: str | Sequence[str] | None = None,
    categorical_feature: str | Sequence[str | int] = "auto",
    valid_sets: Mapping[str, Any] | None = None,
    feval: Metrics = None,
    init_model: "lightgbm.Booster | str | os.PathLike[str] | None" = None,
    on_round: OnRound | None = None,
    callbacks: Callbacks = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    max_failures: int = 3,
) -> Future[TrainResult]:
    """Trains one LightGBM model on an elastic group. docs/lightgbm.md describes the arguments."""
    columns = features, label, weight, group, init_score, categorical_feature
    # With no fit to follow, the rows are freed as they are binned.
    arguments = read_data_arguments(data, valid_sets, *columns, keeps_rows=False)
    fitter = Fitter(lambda: keep_members(mesh, fit, scale), scale, arguments)
    options: dict[str, Any] = {
        "checkpoint_dir": checkpoint_dir,
        "max_failures": max_failures,
        "then_close": True,
    }
    return fitter.train(params, num_boost_round, feval, init_model, on_round, callbacks, **options)


@public_in("raymesh.lightgbm")
class Prepared:
    """Members that hold the rows and their bins. Fits take turns."""

    def __init__(self, fitter: Fitter) -> None:
        self._fitter = fitter

    def train(
        self,
        params: Mapping[str, Any],
        *,
        num_boost_round: int = 100,
        feval: Metrics = None,
        init_model: "lightgbm.Booster | str | os.PathLike[str] | None" = None,
        on_round: OnRound | None = None,
        callbacks: Callbacks = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        max_failures: int = 3,
    ) -> Future[TrainResult]:
        """The model that `raymesh.lightgbm.train` would give."""
        options: dict[str, Any] = {"checkpoint_dir": checkpoint_dir, "max_failures": max_failures}
        return self._fitter.train(
            params, num_boost_round, feval, init_model, on_round, callbacks, **options
        )

    def cv(
        self,
        params: Mapping[str, Any],
        *,
        nfold: int | None = None,
        num_boost_round: int = 100,
        feval: Metrics = None,
        seed: int = 0,
        expanding: bool = False,
    ) -> Future[dict[str, list[float]]]:
        """Each metric's mean and deviation over the folds, by round, as from `lightgbm.cv`.

        The folds are those of `prepare`'s `fold`, or else `nfold` random ones, by default 5.
        """
        return self._fitter.cv(params, num_boost_round, feval, nfold, seed, expanding)

    def close(self) -> None:
        """Stop the members. A fit that is under way fails."""
        refuse_to_block("close() blocks, so it can't be called from a done callback")
        driver_tasks().launch(self._fitter.close()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Prepared stays in its driver: run trials in threads, not in processes")

    def __repr__(self) -> str:
        state = "closed" if self._fitter.is_closed else "open"
        return f"<Prepared: {self._fitter.num_rows} rows, {state}>"
