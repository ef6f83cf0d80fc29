"""Other ways in which vLLM loads: experts, a layerwise reload, and an engine that isn't fed."""

import pytest
import torch
import transformers
from policies import (
    FED,
    FROM_NOTHING,
    LONG,
    PROMPT,
    SMALL,
    ask,
    assert_is,
    saved,
    shut_down,
    spawn_policy,
    step_and_publish,
)
from safetensors.torch import load_file
from vllm_on_cpu.settings import OPTIONS

import raymesh
from raymesh import ConfigError, RaymeshError


def test_experts_get_the_weights_that_vllm_loads_from_a_file(mesh, tmp_path):
    import vllm

    config = transformers.Qwen3MoeConfig(
        **SMALL, head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    )
    first = saved(config, tmp_path / "first")
    options = FED | {"skip_tokenizer_init": True, "kernel_config": {"enable_jit_warmup": False}}
    llm = vllm.LLM(first, tensor_parallel_size=2, distributed_executor_backend="mp", **options)
    from_file = llm.collective_rpc("probe_weights")

    def changed():
        pairs = zip(llm.collective_rpc("probe_weights"), from_file, strict=True)
        return {name for now, before in pairs for name in now if now[name] != before[name]}

    try:
        with (
            spawn_policy(mesh, first) as policy,
            raymesh.vllm.connect(llm, mesh.invite("experts", size=2)) as engine,
            raymesh.join(mesh.invite("file")) as me,
        ):
            # The trainer has all experts in one tensor, and the file has one for each.
            policy.call("publish", "fused").result(LONG)
            state = load_file(f"{first}/model.safetensors")
            for key in ("fused", "apart", "fused"):
                me.publish("apart", {name: each + 1 for name, each in state.items()}).result(LONG)
                engine.update("apart").result(LONG)
                assert any("experts" in name for name in changed())
                me.publish("apart", state).result(LONG)
                engine.update(key).result(LONG)
                assert changed() == set(), key
                assert [plan["whole"] for plan in llm.collective_rpc("probe_plan")] == [[], []]

            lost = "model.layers.1.mlp.experts.2.up_proj.weight"
            me.publish("apart", {n: each for n, each in state.items() if n != lost}).result(LONG)
            with pytest.raises(ConfigError, match=f"lacks {lost}"):
                engine.update("apart").result(LONG)
            assert changed() == set(), key
    finally:
        shut_down(llm)


def test_a_layerwise_reload_gets_whole_tensors_in_the_callers_process(mesh, tmp_path, monkeypatch):
    import vllm

    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    config = transformers.Qwen3Config(**SMALL, head_dim=32, tie_word_embeddings=True)
    folder = saved(config, tmp_path)
    llm = vllm.LLM(folder, distributed_executor_backend="uni", **FROM_NOTHING)
    try:
        with (
            spawn_policy(mesh, folder) as policy,
            raymesh.vllm.connect(llm, mesh.invite("layerwise")) as engine,
        ):
            earlier = None
            for _ in range(2):
                _, expected = step_and_publish(policy, "layers")
                engine.update("layers").result(LONG)
                assert_is(ask(llm), expected, earlier)
                earlier = expected
            assert llm.collective_rpc("probe_plan")[0]["direct"] == []

            for name in ("model.layers.0.self_attn.v_proj.weight", "model.norm.weight"):
                step_and_publish(policy, "layers", without=[name])
                with pytest.raises(ConfigError, match=name):
                    engine.update("layers").result(LONG)
                assert_is(ask(llm), earlier)

            # The write stops in the middle of a fused layer, which keeps what it was given.
            step_and_publish(policy, "layers", last="model.layers.0.self_attn.v_proj.weight")
            llm.collective_rpc("probe_fail_next_write", args=(0,))
            with pytest.raises(RaymeshError, match="serves nothing"):
                engine.update("layers").result(LONG)
            _, expected = step_and_publish(policy, "layers")
            engine.update("layers").result(LONG)
            assert_is(ask(llm), expected, earlier)
    finally:
        shut_down(llm)


@pytest.mark.parametrize(
    ("config", "fused"),
    [
        (transformers.PhiConfig(**SMALL), "model.layers.0.self_attn.q_proj.weight"),
        (
            transformers.FalconConfig(
                vocab_size=102,
                hidden_size=128,
                num_hidden_layers=2,
                num_attention_heads=4,
                num_kv_heads=2,
                new_decoder_architecture=True,
            ),
            "transformer.h.0.self_attention.query_key_value.weight",
        ),
    ],
    ids=["it replaces a parameter", "it computes with a tensor"],
)
def test_an_unusual_loader(mesh, tmp_path, monkeypatch, config, fused):
    import vllm

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    llm = vllm.LLM(saved(config, tmp_path), distributed_executor_backend="uni", **FROM_NOTHING)
    try:
        with (
            raymesh.join(mesh.invite("plain trainer")) as me,
            raymesh.vllm.connect(llm, mesh.invite("unusual")) as engine,
            torch.no_grad(),
        ):
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
            for _ in range(3):
                for parameter in model.parameters():
                    parameter += torch.randn_like(parameter) / 50
                me.publish("unusual", model.state_dict()).result(LONG)
                engine.update("unusual").result(LONG)
                assert_is(ask(llm), model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1))
            state = model.state_dict()
            me.publish("unusual", state | {fused: state[fused].repeat(2, 1)}).result(LONG)
            with pytest.raises(ConfigError, match=fused):
                engine.update("unusual").result(LONG)
    finally:
        shut_down(llm)


def test_an_engine_that_isnt_fed_loads_next_to_nothing_of_raymesh(mesh, tmp_path):
    import vllm

    folder = saved(transformers.LlamaConfig(**SMALL), tmp_path)
    llm = vllm.LLM(folder, skip_tokenizer_init=True, **OPTIONS)
    try:
        [worker] = llm.collective_rpc("probe_process")
        light = {"_moved", "_public_names", "errors", "vllm", "vllm._plugin"}
        assert {name.partition(".")[2] for name in worker["raymesh"]} == {"", *light}
        with pytest.raises(ConfigError, match="weight_transfer_config"):
            raymesh.vllm.connect(llm, mesh.invite("unfed"))
    finally:
        shut_down(llm)
