"""Keys that are objects name their tensors as well as strings do."""

import dataclasses
import enum
import pickle
import uuid
from collections import OrderedDict

import cloudpickle
import pytest
import torch
from local_commits import commit, load, restore, write
from local_mesh import publish_together
from waiting import WAIT

from raymesh import ConfigError, Slice
from raymesh._commits.agreement import Agreement
from raymesh._values import recipes
from raymesh._values.split import splitter


@dataclasses.dataclass(frozen=True)
class Expert:
    layer: int
    names: frozenset = frozenset()


class Role(enum.Enum):
    ACTOR = 1


class Stage(enum.Enum):
    FIRST = 1


KEYS = [uuid.UUID(int=1), uuid.UUID(int=2), Expert(0), Expert(1), (Expert(0), 1), (Expert(1), 1)]
KEYS += [Role.ACTOR, Stage.FIRST, (1,), Role, Stage, torch.float16, torch.bfloat16]
KEYS += [Expert(0, frozenset({"x" * 300, name})) for name in "yz"]


def numbered(keys, kind=dict):
    return kind((key, torch.tensor([float(KEYS.index(key))])) for key in keys)


def is_numbered(value):
    return {key: each.item() for key, each in value.items()} == {k: KEYS.index(k) for k in KEYS}


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_each_key_fills_its_own_tensor_in_any_order(deliver, kind):
    into = {key: torch.zeros(1) for key in reversed(KEYS)}
    assert is_numbered(deliver(numbered(KEYS, kind), into)) and is_numbered(into)
    with pytest.raises(ConfigError, match=r"value\[UUID\(int=[12]\)\]"):
        deliver(
            numbered(KEYS[:1], kind),
            {KEYS[1]: torch.zeros(1)},
        )


def test_classes_that_travel_by_value_are_told_apart(ends):
    ends.a.local.split = ends.b.local.split = splitter(cloudpickle.Pickler)
    keys = [enum.Enum(name, "ONE").ONE for name in ("Left", "Right")]
    into = {key: torch.zeros(1) for key in keys[::-1]}
    ends.pass_on({key: torch.ones(1) * n for n, key in enumerate(keys)}, into=into)
    assert [into[key].item() for key in keys] == [0, 1]


def test_ranks_keys_stay_apart_in_a_version_and_partial_leaves_them_out(local_mesh):
    ranks = local_mesh.group("a", "b")
    publish_together(ranks, "w", [numbered(KEYS[0::2]), numbered(KEYS[1::2])])
    assert is_numbered(ranks[0].fetch("w").result(WAIT).value)
    got = ranks[0].fetch("w", into={KEYS[3]: torch.zeros(1)}, partial=True).result(WAIT)
    assert got.value == {KEYS[3]: 3}


def states():
    for rank in range(2):
        yield {"w": Slice(torch.zeros(1), [rank], [2]), "own": numbered(KEYS[rank::2])}


def test_ranks_keys_stay_apart_in_a_commit_and_its_checkpoint(local_mesh, tmp_path):
    ranks = local_mesh.group("a", "a")
    state = commit(ranks, states())
    for source in (state, load(ranks[0], tmp_path, write(ranks, state, tmp_path))):
        assert is_numbered(restore(ranks[0], source)["own"])


def test_a_checkpoint_that_took_two_keys_for_one_is_refused(local_mesh, tmp_path, monkeypatch):
    ranks = local_mesh.group("a", "a")
    with monkeypatch.context() as release_0_2:
        release_0_2.setattr(recipes, "name_of", lambda *_: "()")
        release_0_2.setattr(Agreement, "differing", lambda *_: frozenset())
        files = write(ranks, commit(ranks, states()), tmp_path)
    with pytest.raises(ConfigError, match=r"the checkpoint lacks value\['own'\]\["):
        restore(ranks[0], load(ranks[0], tmp_path, files))


def test_a_key_that_holds_itself_or_equals_only_itself_has_a_name():
    one, other = Expert(0), Expert(0)
    for each in (one, other):
        vars(each)["peers"] = [each]
    steps = recipes.steps_to(dict.fromkeys(recipes.read_recipes(pickle.dumps([one, other]))))
    assert steps == [f"[Expert(layer=0, names={{}}, peers=[...]){end}]" for end in ("", " #1")]
