"""What a `State` holds in one process, and how it refuses a commit that doesn't match."""

import copy
import dataclasses
import pickle
import random
from collections import deque, namedtuple

import numpy
import pytest
import torch
from gloo_ranks import commit
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler, swa_utils

from raymesh import ConfigError, PerRank, Slice, State
from raymesh._state.state import saved_form

FEATURES = torch.linspace(-1, 1, 12).view(3, 4)
Pair = namedtuple("Pair", "model count")


def new_model(seed=0, width=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def learn(model, optimizer, scheduler=None, steps=3):
    def loss():
        optimizer.zero_grad()
        value = (model(FEATURES.to(next(model.parameters()).dtype)) - 1).square().mean()
        value.backward()
        return value

    for _ in range(steps):
        optimizer.step(loss)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        elif scheduler is not None:
            scheduler.step()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_goes_on_alike(build):
    """`build(seed)` gives a model, its optimizer, and perhaps a scheduler."""
    names = ("model", "optimizer", "scheduler")
    old, new = (State(**dict(zip(names, build(seed), strict=False))) for seed in (0, 1))
    learn(*vars(old).values())
    commit(old).restore(new)
    learn(*vars(old).values())
    learn(*vars(new).values())
    assert_same(new.model.state_dict(), old.model.state_dict())


class MasterWeights(optim.Optimizer):
    """It keeps float32 state for any parameter, with other shapes and values that are no tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state |= {"exact": parameter.detach().float(), "count": 0, "mode": "plain"}
                state["norms"] = [torch.zeros(7)]
            assert state["mode"] == "plain"
            state["count"] += 1
            state["norms"][0] += parameter.grad.norm() / 3
            state["exact"] -= parameter.grad / state["count"] / (1 + state["norms"][0].sum()) / 9
            parameter.data.copy_(state["exact"])


OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, lr=0.01),
    "momentum": lambda parameters: optim.SGD(parameters, lr=0.01, momentum=0.9),
    "amsgrad": lambda parameters: optim.Adam(parameters, amsgrad=True, foreach=True),
    "fused": lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.01), fused=True),
    "NAdam": optim.NAdam,
    "ASGD": optim.ASGD,
    "Adagrad": optim.Adagrad,
    "Adafactor": optim.Adafactor,
    "Rprop": optim.Rprop,
    "LBFGS": lambda parameters: optim.LBFGS(parameters, lr=0.01, max_iter=2),
    "MasterWeights": MasterWeights,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_goes_on_exactly(kind, dtype):
    def build(seed):
        model = new_model(seed)
        model.append(nn.PReLU())
        model[3].weight = nn.Parameter(torch.rand(()))  # Its moments look like counters.
        return model.to(dtype), OPTIMIZERS[kind](model.parameters())

    assert_goes_on_alike(build)


SCHEDULERS = {
    "lambda": lambda each: lr_scheduler.LambdaLR(each, lambda step: 1 / (step + 1)),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, [0.1, 0.2], total_steps=9),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=3),
    "milestones": lambda each: lr_scheduler.MultiStepLR(each, [2, 4]),
    "sequence": lambda each: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, 5)], [4]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_any_scheduler_goes_on_exactly_with_groups_of_parameters(kind):
    def build(seed):
        model = new_model(seed)
        groups = [{"params": model[2].parameters(), "lr": 0.1}, {"params": model[0].parameters()}]
        optimizer = optim.Adam(groups)
        return model, optimizer, SCHEDULERS[kind](optimizer)

    assert_goes_on_alike(build)


def test_a_lazy_module_is_restored_before_its_first_pass():
    def build(seed):
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
        return model, optim.Adam(model.parameters())

    assert_goes_on_alike(build)


def test_a_compiled_model_goes_on_from_a_plain_ones_commit_and_after_it_has_run():
    model = new_model()
    compiled = torch.compile(new_model(1), backend="eager")
    compiled(FEATURES)
    commit(State(model=model)).restore(State(model=compiled))
    assert_same(compiled(FEATURES), model(FEATURES))


def test_a_commit_has_torchs_keys_and_changes_nothing():
    model = new_model()
    optimizer = optim.Adam(model.parameters())
    state = State(model=torch.compile(model, backend="eager"), optimizer=optimizer, step=3)
    assert commit(state).restore()["optimizer"]["state"] == {} and not optimizer.state
    learn(model, optimizer)
    saved = commit(state).restore()
    weights, moments = get_state_dict(model, optimizer)
    assert list(saved) == ["model", "optimizer", "step"] and list(saved["model"]) == list(weights)
    assert_same([saved["model"], saved["optimizer"]["state"]], [weights, moments["state"]])
    assert saved["optimizer"]["param_groups"] == moments["param_groups"]
    assert saved_form(state)["model"]["0.weight"].data_ptr() == model[0].weight.data_ptr()


def test_a_restore_removes_the_state_that_an_optimizer_has_made_since():
    model = new_model()
    state = State(model=model, optimizer=optim.Adam(model.parameters()))
    saved = commit(state)
    learn(model, state.optimizer)
    saved.restore(state)
    assert not state.optimizer.state
    assert_same(model.state_dict(), new_model().state_dict())


@pytest.mark.parametrize("numbered", [True, False])
def test_a_state_reads_a_commit_of_state_dicts(numbered):
    def build(seed):
        model = new_model(seed)
        return State(model=model, optimizer=optim.Adam(model.parameters()), step=seed)

    old, new = build(0), build(1)
    learn(old.model, old.optimizer)
    weights, moments = get_state_dict(old.model, old.optimizer)
    moments = old.optimizer.state_dict() if numbered else moments
    commit({"model": weights, "optimizer": moments, "step": 3}).restore(new)
    assert new.step == 3
    assert_same(new.optimizer.state_dict()["state"], old.optimizer.state_dict()["state"])


def test_a_scaler_keeps_its_scale_and_its_count():
    def scaled_steps(state, count):
        for _ in range(count):
            state.scaler.scale(state.model(FEATURES).sum()).backward()
            state.scaler.step(optim.SGD(state.model.parameters()))
            state.scaler.update()
        return state.scaler.get_scale()

    old, new = (
        State(model=new_model(), scaler=torch.amp.GradScaler("cpu", 4.0, growth_interval=2))
        for _ in range(2)
    )
    scaled_steps(old, 3)
    commit(old).restore(new)
    assert scaled_steps(new, 1) == 16


def test_one_optimizer_may_serve_several_models_and_loose_tensors():
    def build(seed):
        actor, critic = new_model(seed), new_model(seed + 5)
        named, unnamed = (torch.rand(2, requires_grad=True) for _ in range(2))
        optimizer = optim.Adam([*actor.parameters(), *critic.parameters(), named, unnamed])
        average = swa_utils.AveragedModel(actor)
        nets = {"actor": actor, "critics": [critic, new_model(seed)], "pair": Pair(average, seed)}
        return State(nets=nets, named=named, optimizer=optimizer)

    def step(state):
        parameters = state.optimizer.param_groups[0]["params"]
        sum(each.sin().sum() for each in parameters).backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.nets["pair"].model.update_parameters(state.nets["actor"])
        return [*parameters, *state.nets["pair"].model.parameters(), state.nets["pair"].count]

    old, new = build(0), build(1)
    nets, actor, named = new.nets, new.nets["actor"], new.named
    step(old)
    commit(old).restore(new)
    assert new.nets is nets and nets["actor"] is actor and new.named is named
    assert_same(step(new), step(old))


@dataclasses.dataclass
class Progress:
    best: torch.Tensor
    recent: deque


class Replay:
    def __init__(self):
        self.rows = torch.zeros(0, 2)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def test_other_values_come_back_whatever_they_were_at_the_start():
    old = State(best=None, losses=[], total=0, progress=None, rows=None, random=None, none=1)
    new = State(**vars(old) | {"rows": torch.zeros(1), "losses": [torch.ones(9)] * 5})
    old.best = new_model().state_dict()
    old.losses += [1.5, torch.ones(2), {"a": numpy.arange(3)}]
    old.total = torch.tensor(2.0)
    old.progress = Progress(torch.ones(3), deque([1], maxlen=4))
    old.rows = torch.rand(5, 2)
    old.random = random.Random(1), numpy.random.default_rng(1)
    old.none = None
    assert commit(old).restore(new) is new
    for name in ("best", "losses", "total", "rows", "none"):
        assert_same(getattr(new, name), getattr(old, name))
    assert new.progress.recent.maxlen == 4 and new.progress.best.tolist() == [1, 1, 1]
    assert [each.random() for each in new.random] == [each.random() for each in old.random]


def test_tensors_arrays_generators_and_stateful_objects_are_updated_in_place():
    def build(seed):
        return State(
            tensor=torch.full((2,), seed),
            array=numpy.full(2, seed),
            nested={"tensor": torch.full((2,), seed)},
            piece=Slice(torch.full((2,), seed), [0], [2]),
            generator=torch.Generator().manual_seed(seed),
            replay=Replay(),
            losses=[0.5] * seed,
            own=PerRank(torch.full((2,), seed)),
        )

    old, new = build(1), build(2)
    held, inner = dict(vars(new)), new.nested["tensor"]
    old.replay.rows = torch.ones(3, 2)
    commit(old).restore(new)
    assert all(getattr(new, name) is each for name, each in held.items())
    assert new.nested["tensor"] is inner
    assert {*new.tensor.tolist(), *new.array, *inner.tolist(), *new.piece.tensor.tolist()} == {1}
    assert new.replay.rows.shape == (3, 2) and new.losses == [0.5] and new.own.tolist() == [1, 1]
    assert_same(new.generator.get_state(), old.generator.get_state())


def test_one_tensor_under_two_names_may_have_become_two():
    zero = torch.zeros(2)
    saved = commit(State(low=torch.ones(2), high=torch.full((2,), 2.0)))
    state = saved.restore(State(low=zero, high=zero))
    assert (state.low.tolist(), state.high.tolist()) == ([1, 1], [2, 2])
    empty = []
    state = commit(State(low=[1], high=[2])).restore(State(low=empty, high=empty))
    assert (state.low, state.high) == ([1], [2])


def test_a_per_rank_value_reads_bare_and_stays_per_rank():
    state = State(position=PerRank(1), step=0)
    state.position += 1
    assert state.position == 2 and saved_form(state)["position"].value == 2
    restored = commit(state).restore(State(position=PerRank(0), step=5))
    for each in (restored, copy.copy(restored), pickle.loads(pickle.dumps(restored))):
        assert (each.position, each.step) == (2, 0)
        assert isinstance(saved_form(each)["position"], PerRank)


def training(model=None, kind=optim.Adam, scheduler=lr_scheduler.LinearLR, **others):
    model = model or new_model(1)
    optimizer = kind(model.parameters())
    named = {"model": model, "optimizer": optimizer, "scheduler": scheduler(optimizer), "step": 0}
    return State(**{name: each for name, each in (named | others).items() if each is not ...})


def in_two_groups(parameters):
    first, *rest = parameters
    return optim.Adam([{"params": [first]}, {"params": rest}])


MISMATCHES = {
    r"the State has 'epoch', and the commit has only": lambda: training(epoch=0),
    r"the commit has state.step, .*partial=True": lambda: training(step=...),
    r"\['0.weight'\] the commit has a float32 \[3, 4\], and the State a float32 \[5, 4\]": (
        lambda: training(new_model(1, width=5))
    ),
    r"and the State a float64": lambda: training(new_model(1).double()),
    r"the State has state.model\['3.weight'\]": lambda: training(new_model(1).append(nn.PReLU())),
    r"the commit has state.model\['2.bias'\]": lambda: training(new_model(1)[:2]),
    r"state.optimizer has the settings .*momentum": lambda: training(kind=optim.SGD),
    r"groups its parameters in another way": lambda: training(kind=in_two_groups),
    r"the parameter '0.weight' in state.optimizer": (
        lambda: training(kind=lambda parameters: optim.Adam(list(parameters)[1:]))
    ),
    r"state.scheduler is a StepLR": (
        lambda: training(scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 1))
    ),
    r"state.step is a Replay, and the commit has a int": lambda: training(step=Replay()),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_and_changes_nothing(message):
    old, new = training(new_model(0)), MISMATCHES[message]()
    learn(old.model, old.optimizer, old.scheduler)
    before = copy.deepcopy(new.model.state_dict())
    with pytest.raises(ConfigError, match=message):
        commit(old).restore(new)
    assert_same(new.model.state_dict(), before)
    assert not new.optimizer.state and new.scheduler.last_epoch == 0


def test_partial_restores_only_the_names_that_the_state_has():
    old = training(new_model(0), step=7, progress=Progress(torch.ones(1), deque()))
    new = commit(old).restore(State(model=new_model(1), step=0), partial=True)
    assert list(vars(new)) == ["model", "step"] and new.step == 7
    assert_same(new.model.state_dict(), old.model.state_dict())


def test_a_commit_that_is_no_dictionary_is_refused():
    with pytest.raises(ConfigError, match="the commit is a list"):
        commit([1]).restore(State(step=0))


def test_a_name_must_be_given_at_the_start():
    state = State(step=0)
    with pytest.raises(AttributeError, match=r"no 'setp'\. Give State\(\) every name"):
        state.setp = 1
    with pytest.raises(AttributeError, match=r"no 'setp'\. It has step"):
        _ = state.setp
    assert repr(State(step=0, model=new_model())) == "State(step=0, model=<Sequential>)"


def test_a_model_that_could_only_be_restored_as_a_copy_is_refused():
    with pytest.raises(ConfigError, match=r"state\.progress has a Sequential inside a Progress"):
        State(progress=Progress(new_model(), deque()))


def test_a_model_that_the_new_state_doesnt_hold_yet_is_refused():
    """Otherwise the name would silently get a dictionary of weights in place of a model."""
    state = State(teacher=None)
    with pytest.raises(ConfigError, match=r"state\.teacher was None.*from the start"):
        state.teacher = new_model()
    state = State(teacher=new_model())
    state.teacher = new_model(1)
    assert_same(commit(state).restore()["teacher"], new_model(1).state_dict())


def test_pieces_that_the_new_state_has_no_place_for_are_refused():
    state = State(best=None)
    with pytest.raises(ConfigError, match=r"state\.best was None.*come back whole"):
        state.best = {"rows": Slice(numpy.ones(2), (0,), (4,))}
    assert state.best is None
