"""Trains a churn model on Parquet files, loses a member on the way, and gets the same model.

Needs the `tables` extra.
"""

import os
import signal
import tempfile

import numpy as np
import pandas as pd

import raymesh


def customers(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "plan": rng.choice(["free", "pro", "team"], rows),
            "country": rng.choice(["BR", "DE", "IN", "US", None], rows),
            "months": rng.integers(1, 60, rows),
            "tickets [30 days]": rng.poisson(1, rows),
        }
    )
    risk = 2 * (table["plan"] == "free") + table["tickets [30 days]"] - table["months"] / 12
    return table.assign(outcome=np.where(risk + rng.logistic(size=rows) > 0, "left", "stayed"))


def main():
    held_out = customers(5_000, seed=1)
    with tempfile.TemporaryDirectory() as folder, raymesh.start(num_cpus=3) as mesh:
        # One directory a plan, so that no member sees all of them.
        customers(50_000, seed=0).to_parquet(folder, partition_cols=["plan"])

        def train(members, on_round=None):
            return raymesh.lightgbm.train(
                mesh,
                {"objective": "binary", "metric": "auc", "early_stopping_round": 20},
                folder,
                scale=members,
                label="outcome",
                num_boost_round=500,
                valid_sets={"held out": held_out},
                on_round=on_round,
            ).result()

        def kill_a_member(iteration, metrics):
            if iteration == 5:
                print(f"round 5: {metrics}; killing a member")
                os.kill(mesh.status().result().groups[-1].members[1].pid, signal.SIGKILL)

        calm, disturbed = train(2), train(3, kill_a_member)

    auc = calm.evals["held out"]["auc"][calm.best_iteration - 1]
    print(f"AUC {auc:.3f} for {calm.classes[1]!r} at round {calm.best_iteration}")
    difference = np.abs(calm.predict(held_out) - disturbed.predict(held_out)).max()
    print(f"three members and {disturbed.restarts} restart differ from two by {difference:g}")


if __name__ == "__main__":
    main()
