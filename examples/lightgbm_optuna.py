"""Tunes LightGBM with Optuna on members that keep the rows, and prunes the trials that lag.

Needs `optuna` and the `tables` extra.
"""

import tempfile
from pathlib import Path

import numpy as np
import optuna
import pandas as pd

import raymesh
from raymesh.lightgbm import StopTraining, load, prepare

FIXED = {"objective": "binary", "metric": "auc"}
TRIALS, ROUNDS = 12, 30


def loans(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 6))).add_prefix("x")
    table["region"] = rng.choice(["north", "south", "west"], rows)
    risk = table["x0"] * table["x1"] + np.sin(2 * table["x2"]) + (table["region"] == "west")
    return table.assign(outcome=np.where(2 * risk + rng.logistic(size=rows) > 1, "late", "paid"))


def score(prepared, trial):
    def on_round(iteration, metrics):
        trial.report(metrics["held"]["auc"], iteration)
        if trial.should_prune():
            raise StopTraining

    params = {
        "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.5, log=True),
        "num_leaves": trial.suggest_int("num_leaves", 3, 63, log=True),
    }
    result = prepared.train(FIXED | params, num_boost_round=ROUNDS, on_round=on_round).result()
    if len(aucs := result.evals["held"]["auc"]) < ROUNDS:
        raise optuna.TrialPruned
    return aucs[-1]


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=5),
    )
    options = {"scale": 2, "label": "outcome", "valid_sets": {"held": loans(2_000, seed=1)}}
    with (
        raymesh.start(num_cpus=2) as mesh,
        prepare(mesh, loans(10_000, seed=0), **options).result() as prepared,
    ):
        study.optimize(lambda trial: score(prepared, trial), n_trials=TRIALS)
        best = FIXED | study.best_params
        folds = prepared.cv(best, nfold=3, num_boost_round=ROUNDS).result()
        result = prepared.train(best, num_boost_round=ROUNDS).result()

    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {TRIALS} trials were pruned; the best has {study.best_params}")
    print(f"AUC {study.best_value:.3f} held out, {folds['valid auc-mean'][-1]:.3f} over the folds")
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "loans.json"))
        model = load(path)
    print(f"chances of {model.classes[1]!r}: {model.predict(loans(3, seed=2)).round(2)}")


if __name__ == "__main__":
    main()
