"""The manual's way to stream a Ray Dataset through a queue, run as it is written."""

import collections
import itertools
import re
from pathlib import Path

import ray
from upsets import Upsets

import raymesh


def test_each_row_is_learned_once_although_ranks_are_killed(mesh, tmp_path):
    upsets = Upsets(tmp_path, kill_first=4, kill_last=13)

    def learn(state, batch, weight):
        upsets(state.step)
        own = [] if batch is None else batch["id"].tolist()
        for rows in raymesh.context().all_gather(own).result():
            state.rows += rows

    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    names = {"collections": collections, "itertools": itertools, "raymesh": raymesh, "mesh": mesh}
    names |= {"dataset": ray.data.range(12_000), "learn": learn, "__name__": "__main__"}
    names["build_state"] = lambda: raymesh.State(rows=[], step=0)
    exec(re.search(r"```python\n(class Feeder.*?)```", page, re.S)[1], names)
    assert sorted(names["trained"].rows) == list(range(12_000))
    assert (tmp_path / "kill_last").exists()
