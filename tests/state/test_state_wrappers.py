"""Training with a `State` goes on as if undisturbed, at other sizes and in other wrappers."""

import functools
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import commit, gathered, place
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from raymesh import ConfigError, PerRank, State

pytestmark = pytest.mark.slow

ROWS, STEPS = 6, 2
LATE_FROM = 3
"""The pass in which the late layer gets its first gradient, which is after the first commit."""


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5))


class Network(nn.Module):
    def __init__(self, has_frozen):
        super().__init__()
        self.first = nn.Linear(5, 5)
        self.block = Block()
        self.frozen = Block().requires_grad_(not has_frozen)
        self.late = Block()
        self.idle = Block()
        self.last = nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.register_buffer("offset", torch.randn(5))
        self.passes = 0

    def get_extra_state(self):
        return {"passes": self.passes, "marks": torch.ones(self.passes)}

    def set_extra_state(self, state):
        assert len(state["marks"]) == state["passes"]
        self.passes = state["passes"]

    def forward(self, features):
        self.passes += 1
        hidden = self.frozen(self.block(self.first(features) + self.offset))
        return self.last(self.late(hidden) if self.passes > LATE_FROM else hidden)


def ddp(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def fsdp1(model, **options):
    policy = ModuleWrapPolicy({Block})
    device = torch.device("cpu")
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=device, **options
    )


def fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (place()[1],))
    for module in [model.block, model.frozen, model.late, model.idle, model]:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    plan = {"block.0": ColwiseParallel(), "block.2": RowwiseParallel()}
    mesh = init_device_mesh("cpu", (1, place()[1]), mesh_dim_names=("data", "tensor"))
    return fsdp2(parallelize_module(model, mesh["tensor"], plan), mesh["data"])


def compiled(model):
    """Compiling takes seconds and changes no key, so `train` runs the model inside."""
    model.block = checkpoint_wrapper(model.block)
    return torch.compile(ddp(model), backend="eager")


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": ddp,
    "zero": ddp,
    "compiled": compiled,
    "fsdp1": fsdp1,
    "fsdp1 with original parameters": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1 unsharded": functools.partial(
        fsdp1, use_orig_params=True, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD
    ),
    "fsdp2": fsdp2,
    "tensor parallel": tensor_parallel,
}


def build(wrapper, seed, has_frozen=True):
    torch.manual_seed(seed)
    model = WRAPPERS[wrapper](Network(has_frozen).double())
    if wrapper == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return State(model=model, optimizer=optimizer, scheduler=scheduler, step=0)


def batch_at(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(ROWS, 5, dtype=torch.float64, generator=generator)


def train(wrapper, last):
    """Each entry starts from other weights, so only a restore can make them right."""
    rank, size = (0, 1) if wrapper in ("plain", "tensor parallel") else place()
    state = build(wrapper, 0 if last is None else 100 + place()[1])
    if last is not None:
        assert last.restore(state) is state
    model = getattr(state.model, "_orig_mod", state.model)
    for _ in range(STEPS):
        features = batch_at(state.step)[rank::size]
        (model(features) - features.sin()).square().mean().backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.scheduler.step()
        state.step += 1
    return commit(state)


def undisturbed(entries):
    state = build("plain", 0)
    for step in range(entries * STEPS):
        (state.model(batch_at(step)) - batch_at(step).sin()).square().mean().backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.scheduler.step()
    return get_state_dict(state.model, state.optimizer)


def run_through(ranks, entries):
    last = None
    for wrapper, size in entries:
        last = ranks.run(size, train, wrapper, last)[0]
        assert last.size_bound is None
    weights, moments = undisturbed(len(entries))
    saved = last.restore()
    assert saved["step"] == len(entries) * STEPS
    torch.testing.assert_close(saved["model"], weights, rtol=0, atol=1e-9)
    torch.testing.assert_close(saved["optimizer"]["state"], moments["state"], rtol=0, atol=1e-9)
    assert saved["optimizer"]["param_groups"][0]["lr"] == moments["param_groups"][0]["lr"]
    (group,) = saved["optimizer"]["param_groups"]
    assert sorted(group["params"]) == sorted(moments["param_groups"][0]["params"])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_goes_on_through_resizes(ranks, wrapper):
    run_through(ranks, [(wrapper, size) for size in (3, 2, 1, 3)])


def test_each_wrapper_goes_on_from_anothers_commit(ranks):
    wrappers = ["fsdp1", "zero", "fsdp2", "fsdp1 with original parameters", "compiled", "fsdp1"]
    run_through(ranks, list(zip(wrappers, [2, 3] * 3, strict=True)))


def go_back(wrapper):
    state = build(wrapper, 0)
    features = batch_at(0)

    def learn():
        losses = []
        for _ in range(STEPS):
            loss = state.model(features).square().mean()
            loss.backward()
            state.optimizer.step()
            state.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    learn()
    saved = commit(state)
    first = learn()
    state.model(features)  # FSDP keeps what this has gathered.
    saved.restore(state)
    return first, learn()


@pytest.mark.parametrize("wrapper", ["zero", "fsdp1", "fsdp1 with original parameters", "fsdp2"])
def test_a_model_that_has_gone_on_returns_to_its_commit(ranks, wrapper):
    for first, second in ranks.run(2, go_back, wrapper):
        assert first == second


def lack_a_layer(wrapper):
    saved = commit(build(wrapper, 0))
    model = Network(True).double()
    model.idle[2] = nn.Identity()
    state = State(model=WRAPPERS[wrapper](model))
    fresh = build(wrapper, 1)
    lacking = State(**vars(fresh) | {"model": state.model, "optimizer": None, "scheduler": None})
    with pytest.raises(ConfigError, match=r"commit has state.model\['idle.2.bias'\].*partial=True"):
        saved.restore(lacking)
    saved.restore(state, partial=True)
    return [each.restore()["model"]["first.weight"] for each in (commit(state), saved)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_a_model_that_lacks_a_layer_needs_partial(ranks, wrapper):
    for restored, committed in ranks.run(3, lack_a_layer, wrapper):
        assert torch.equal(restored, committed)


def layers_of(stage, stages, seed):
    torch.manual_seed(seed)
    layers = [(f"layer{number}", Block().double()) for number in range(6)]
    return nn.Sequential(OrderedDict(layers[stage * 6 // stages : (stage + 1) * 6 // stages]))


def train_stage(last):
    rank, size = place()
    stage = PipelineStage(layers_of(rank, size, 0 if last is None else 1), rank, size, "cpu")
    optimizer = torch.optim.Adam(stage.submod.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    state = State(model=stage, optimizer=optimizer, scheduler=scheduler, step=0)
    if last is not None:
        last.restore(state)
    schedule = ScheduleGPipe(stage, 3, loss_fn=nn.functional.mse_loss)
    for _ in range(STEPS):
        features = batch_at(state.step)
        schedule.step(*[features][: rank == 0], target=features.sin())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state.step += 1
    return commit(state)


def undisturbed_layers(steps):
    model = layers_of(0, 1, 0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(steps):
        nn.functional.mse_loss(model(batch_at(step)), batch_at(step).sin()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.state_dict()


def test_a_pipeline_is_cut_anew_at_each_size(ranks):
    last = None
    for size in (3, 2, 1, 2, 3):
        last = ranks.run(size, train_stage, last)[0]
        assert last.size_bound is None
    torch.testing.assert_close(last.restore()["model"], undisturbed_layers(5 * STEPS))


def train_several_stages(last):
    """Each layer is a stage that learns alone, with its own optimizer and its own rate."""
    rank, size = place()
    numbers = range(rank, 6, size)
    stages = [layers_of(number, 6, 0 if last is None else 1) for number in numbers]
    optimizers = [torch.optim.Adam(stage.parameters(), lr=0.05) for stage in stages]
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 - number / 10 * (last is None))
        for number, optimizer in zip(numbers, optimizers, strict=True)
    ]
    state = State(stages=stages, optimizers=optimizers, schedulers=schedulers)
    if last is not None:
        last.restore(state)
    for stage, optimizer, scheduler in zip(stages, optimizers, schedulers, strict=True):
        stage(batch_at(0)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return commit(state)


def test_a_rank_may_hold_several_stages(ranks):
    last = expected = None
    for size in (2, 3, 1, 2):
        last = ranks.run(size, train_several_stages, last)[0]
        expected = train_several_stages(expected)
    torch.testing.assert_close(last.restore()["stages"], expected.restore()["stages"])


def keep_statistics(last):
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)).double()
    model.register_buffer("latest", torch.zeros(2))
    state = State(model=DistributedDataParallel(model))
    if last is not None:
        last.restore(state)
        return model.state_dict()
    state.model(batch_at(place()[0]))
    model.latest += place()[0] + 1
    return commit(state), model.state_dict()


def test_buffers_that_ddp_would_broadcast_dont_bind_a_commit_to_its_size(ranks):
    (saved, first), (_, second) = ranks.run(2, keep_statistics, None)
    assert saved.size_bound is None
    expected = [first, second | {"latest": first["latest"]}, first]
    torch.testing.assert_close(ranks.run(3, keep_statistics, saved), expected, rtol=0, atol=0)


def train_own_expert(last):
    rank, _ = place()
    torch.manual_seed(rank if last is None else 7)
    expert, generator = nn.Linear(5, 1).double(), torch.Generator().manual_seed(torch.seed())
    optimizer = torch.optim.Adam(expert.parameters())
    state = State(
        expert=PerRank(expert), optimizer=optimizer, random=PerRank(generator), seen=PerRank([])
    )
    if last is None:
        expert(batch_at(rank)).square().sum().backward()
        optimizer.step()
        state.seen = [torch.full((rank + 1,), rank)]
        last = commit(state)
    else:
        last.restore(state)
        assert state.expert is expert and state.random is generator
    moments = optimizer.state_dict()["state"]
    return last, (expert.state_dict(), moments, torch.rand(2, generator=generator), state.seen)


def test_each_rank_gets_its_own_values_back_at_any_size(ranks):
    (saved, first), (_, second) = ranks.run(2, train_own_expert, None)
    assert saved.size_bound is None
    *old, (_, moments, _, seen) = [own for _, own in ranks.run(3, train_own_expert, saved)]
    torch.testing.assert_close(old, [first, second], rtol=0, atol=0)
    assert not moments and seen is None
    torch.testing.assert_close(train_own_expert(saved)[1], first, rtol=0, atol=0)


def commit_unlike_models():
    torch.manual_seed(dist.get_rank())
    model = nn.Linear(2, 2)
    saved = commit(State(model=model))
    restored = saved.restore(State(model=nn.Linear(2, 2)))
    return saved, gathered(torch.equal(restored.model.bias, model.bias))


def test_models_that_differ_between_ranks_are_bound_to_their_size(ranks):
    saved, are_own = ranks.run(2, commit_unlike_models)[0]
    assert are_own == [True, True] and saved.size_bound == "value['model']['bias']"
    with pytest.raises(ConfigError, match="only a group of 2"):
        saved.restore(State(model=nn.Linear(2, 2)))


def use_sharded_tensors(last):
    torch.manual_seed(0 if last is None else 1)
    model = nn.Sequential(Block(), nn.Linear(5, 1))  # Its last layer has rows for only one rank.
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    weights = get_model_state_dict(fsdp1(model))
    if last is not None:
        restored = last.restore({"model": weights})
        assert all(restored["model"][name] is each for name, each in weights.items())
    return commit({"model": weights}), expected


def test_fsdp1s_own_state_dict_is_restored_at_any_size(ranks):
    last, expected = ranks.run(3, use_sharded_tensors, None)[0]
    for size in (2, 3):
        last, _ = ranks.run(size, use_sharded_tensors, last)[0]
    torch.testing.assert_close(last.restore()["model"], expected, rtol=0, atol=0)
