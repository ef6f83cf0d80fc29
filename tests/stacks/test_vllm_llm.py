"""An `LLM` with two worker subprocesses, fed by two FSDP2 ranks."""

import os
import signal
import threading

import pytest
import torch
import transformers
from policies import (
    FROM_NOTHING,
    LONG,
    PROMPT,
    SMALL,
    ask,
    assert_is,
    distance,
    saved,
    shut_down,
    spawn_policy,
    step_and_publish,
)
from waiting import until

import raymesh
from raymesh import ConfigError, MemberLostError, RaymeshError

LAYER = "model.layers.1."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = transformers.Qwen2Config(**SMALL, tie_word_embeddings=True)
    return saved(config, tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="module")
def llm(folder, mesh):
    import vllm

    llm = vllm.LLM(
        folder, tensor_parallel_size=2, distributed_executor_backend="mp", **FROM_NOTHING
    )
    yield llm
    shut_down(llm)


@pytest.fixture(scope="module")
def policy(mesh, folder):
    with spawn_policy(mesh, folder) as policy:
        yield policy


@pytest.fixture
def engine(llm, mesh):
    with raymesh.vllm.connect(llm, mesh.invite("engine", size=2)) as engine:
        yield engine


@pytest.fixture
def current(engine, policy):
    """What the engine says, with the newest version loaded."""
    version, expected = step_and_publish(policy, "policy")
    assert engine.update("policy").result(LONG) == version
    return expected


def test_a_first_version_is_checked_although_vllm_knows_no_names_yet(llm, engine, policy):
    before = llm.collective_rpc("probe_weights")
    policy.call("publish", "first", without=["model.norm.weight"]).result(LONG)
    with pytest.raises(ConfigError, match=r"lacks the engine's model\.norm\.weight"):
        engine.update("first").result(LONG)
    assert llm.collective_rpc("probe_weights") == before


def test_the_log_probabilities_are_the_trainers_after_each_update(llm, engine, policy):
    earlier = None
    for _ in range(3):
        version, expected = step_and_publish(policy, "policy")
        assert engine.update("policy", min_version=version).result(LONG) == version
        assert_is(ask(llm), expected, earlier)
        assert llm.generate([{"prompt_token_ids": PROMPT}], use_tqdm=False)[0].num_cached_tokens
        earlier = expected
    assert llm.get_weight_version() == str(version)


def test_each_worker_reads_only_its_regions_straight_into_its_weights(llm, engine, policy, current):
    before = llm.collective_rpc("probe_received")
    engine.update("policy").result(LONG)
    after = llm.collective_rpc("probe_received")
    for [old], [new], worker in zip(
        before, after, llm.collective_rpc("probe_process"), strict=True
    ):
        assert 0.9 * worker["nbytes"] < new - old < 1.1 * worker["nbytes"]
    for plan in llm.collective_rpc("probe_plan"):
        assert plan["whole"] == []
        assert LAYER + "self_attn.k_proj.bias" in plan["direct"]
        assert "lm_head.weight" not in plan["direct"]


@pytest.mark.parametrize(
    "options", [{"without": ["lm_head.weight"]}, {"dtype": torch.float64}, {"one_by_one": True}]
)
def test_a_version_may_lack_or_repeat_a_tied_weight_or_have_another_dtype(
    llm, engine, policy, current, options
):
    _, expected = step_and_publish(policy, "policy", **options)
    engine.update("policy").result(LONG)
    assert_is(ask(llm), expected, current)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (LAYER + "self_attn.k_proj.weight", None),
        (LAYER + "self_attn.v_proj.bias", None),
        (LAYER + "mlp.up_proj.weight", None),
        (LAYER + "mlp.down_proj.weight", None),
        (LAYER + "input_layernorm.weight", None),
        (LAYER + "self_attn.q_proj.weight", (64, 128)),
        (LAYER + "self_attn.q_proj.weight", (256, 128)),
        (LAYER + "self_attn.k_proj.weight", (64, 256)),
        (LAYER + "mlp.down_proj.weight", (128, 384)),
        (LAYER + "input_layernorm.weight", (127,)),
        ("model.embed_tokens.weight", (110, 128)),
        ("lm_head.weight", (102, 128)),
        ("lm_head.weight", (1, 128)),
        ("value_head.weight", (1, 128)),
    ],
)
def test_a_version_that_doesnt_fit_is_named_and_nothing_is_written(
    llm, engine, policy, current, name, shape
):
    before = llm.collective_rpc("probe_weights")
    change = {"without": [name]} if shape is None else {"instead": {name: torch.ones(shape)}}
    step_and_publish(policy, "misfit", **change)
    with pytest.raises(ConfigError, match="Nothing was written") as caught:
        engine.update("misfit").result(LONG)
    assert name in str(caught.value)
    assert llm.collective_rpc("probe_weights") == before
    assert_is(ask(llm), current)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantized_tensor_isnt_cast(engine, policy, dtype):
    name = LAYER + "mlp.down_proj.weight"
    step_and_publish(policy, "misfit", instead={name: torch.ones(128, 192).to(dtype)})
    with pytest.raises(ConfigError, match=f"{name} is {dtype}"):
        engine.update("misfit").result(LONG)


def test_the_engine_generates_while_an_update_waits(llm, engine, policy, current):
    version = engine.update("policy").result(LONG)
    updating = engine.update("policy", min_version=version + 1)
    assert_is(ask(llm), current)
    assert not updating.done()
    _, expected = step_and_publish(policy, "policy")
    assert updating.result(LONG) == version + 1
    assert_is(ask(llm), expected, current)


def test_another_thread_gets_one_version_or_the_next_and_never_a_mix(llm, engine, policy, current):
    answers, versions, done = [], [current], threading.Event()

    def keep_asking():
        while not done.is_set():
            answers.append(ask(llm))

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        for _ in range(4):
            versions.append(step_and_publish(policy, "policy")[1])
            engine.update("policy").result(LONG)
    finally:
        done.set()
        thread.join()
    assert len(answers) > 4
    assert all(min(distance(answer, each) for each in versions) < 2e-4 for answer in answers)


def test_a_cancelled_update_and_a_closed_connection_leave_the_engine_as_it_was(
    llm, mesh, engine, policy, current
):
    waiting = engine.update("never published")
    with pytest.raises(TimeoutError):
        waiting.result(0.2)
    assert waiting.cancel()
    _, expected = step_and_publish(policy, "policy")
    engine.update("policy").result(LONG)
    waiting = engine.update("never published")
    engine.close()
    with pytest.raises(RaymeshError, match="was closed"):
        waiting.result(LONG)
    with pytest.raises(ConfigError, match="has been closed"):
        engine.update("policy")
    assert_is(ask(llm), expected, current)


def test_a_failed_write_halts_the_engine_until_the_next_update(llm, mesh, engine, policy, current):
    _, expected = step_and_publish(policy, "policy")
    llm.collective_rpc("probe_fail_next_write", args=(1,))
    with pytest.raises(
        RaymeshError, match=r"a planted fault.*serves nothing until the next update"
    ):
        engine.update("policy").result(LONG)
    with pytest.raises(RaymeshError, match="serves nothing"):
        ask(llm)
    engine.close()
    with raymesh.vllm.connect(llm, mesh.invite("engine", size=2)) as anew:
        anew.update("policy").result(LONG)
    assert_is(ask(llm), expected, current)


def test_an_engine_that_its_owner_has_paused_stays_paused(llm, engine, policy, current):
    assert_is(ask(llm), current)
    _, expected = step_and_publish(policy, "policy")
    llm.sleep(0, "keep")
    engine.update("policy").result(LONG)
    assert llm.llm_engine.is_sleeping()
    llm.wake_up(["scheduling"])
    assert_is(ask(llm), expected, current)


def test_an_update_never_takes_another_connections_version(llm, mesh, engine, policy, current):
    waiting = engine.update("never published")
    until(lambda: llm.collective_rpc("probe_is_downloading")[0])
    with raymesh.vllm.connect(llm, mesh.invite("rival", size=2)) as rival:
        rival.update("policy").result(LONG)
        with pytest.raises(RaymeshError, match="another connection"):
            waiting.result(LONG)
        _, expected = step_and_publish(policy, "policy")
        engine.update("policy").result(LONG)
    assert_is(ask(llm), expected, current)


def test_a_pause_that_a_dead_connection_has_left_ends_with_the_next_update(
    llm, engine, policy, current
):
    engine._pause()
    _, expected = step_and_publish(policy, "policy")
    engine.update("policy").result(LONG)
    assert not llm.llm_engine.is_sleeping()
    assert_is(ask(llm), expected, current)


def test_workers_that_were_lost_to_the_mesh_join_again(llm, engine, policy, current):
    llm.collective_rpc("probe_leave", args=(1,))
    _, expected = step_and_publish(policy, "policy")
    engine.update("policy").result(LONG)
    assert_is(ask(llm), expected, current)


def test_the_engine_keeps_its_version_when_a_trainer_dies(llm, mesh, folder, engine):
    with spawn_policy(mesh, folder) as doomed:
        version, expected = step_and_publish(doomed, "doomed")
        engine.update("doomed").result(LONG)
        step_and_publish(doomed, "doomed")
        with pytest.raises(MemberLostError):
            doomed[1].call("die").result(LONG)
        with pytest.raises(MemberLostError, match="Nothing was written"):
            engine.update("doomed", min_version=version + 1).result(LONG)
    assert_is(ask(llm), expected)


def test_bad_arguments_are_refused(llm, mesh, engine):
    with pytest.raises(ConfigError, match="has 2 workers, and the ticket is for 3"):
        raymesh.vllm.connect(llm, mesh.invite("too many", size=3))
    with pytest.raises(ConfigError, match="not a dict"):
        raymesh.vllm.connect({}, mesh.invite("engine", size=2))
    with pytest.raises(ConfigError, match="min_version"):
        engine.update("policy", min_version="3")
    with raymesh.join(mesh.invite("driver")) as me:
        me.publish("nested", {"model": {"weight": torch.ones(2)}}).result(LONG)
        with pytest.raises(ConfigError, match="flat dictionary"):
            engine.update("nested").result(LONG)


def test_the_death_of_a_worker_ends_an_update_that_waits(llm, engine):
    """It is the last, since the engine doesn't survive it."""
    pid = llm.collective_rpc("probe_process")[1]["pid"]
    waiting = engine.update("never published")
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RaymeshError):
        waiting.result(LONG)
