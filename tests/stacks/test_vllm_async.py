"""An `AsyncLLM`: SmolLM2-135M with requests in flight, and two data-parallel replicas."""

import asyncio

import pytest
import transformers
from policies import (
    FED,
    FROM_NOTHING,
    LONG,
    PROMPT,
    SMALL,
    asking,
    assert_is,
    likeliest,
    saved,
    spawn_policy,
    step_and_publish,
)

import raymesh
from raymesh import ConfigError, RaymeshError


async def generate(llm, params, name, progress=None):
    async for output in llm.generate({"prompt_token_ids": PROMPT}, params, name):
        if progress is not None:
            progress.set()
        last = output
    return last


async def ask(llm):
    return likeliest(await generate(llm, asking(), "question"))


async def test_updates_while_requests_are_in_flight(mesh, smol_folder):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    policy = await asyncio.to_thread(spawn_policy, mesh, smol_folder, rate=1e-3)
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=smol_folder, **FED))
    try:
        engine = raymesh.vllm.connect(llm, mesh.invite("async engine"))
        earlier = None
        for turn in range(3):
            version, expected = await asyncio.to_thread(step_and_publish, policy, "smol")
            long = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True, logprobs=0)
            begun = asyncio.Event()
            running = asyncio.gather(*(generate(llm, long, f"{turn} {n}", begun) for n in range(2)))
            await begun.wait()
            updating = engine.update("smol", min_version=version)
            with pytest.raises(ConfigError, match="await instead"):
                updating.result(LONG)
            assert await updating == version
            assert not running.done()
            outputs = await running
            assert [len(each.outputs[0].token_ids) for each in outputs] == [16, 16]
            assert_is(await ask(llm), expected, earlier)
            earlier = expected
        await assert_ends_on_the_new_weights(policy, outputs[0].outputs[0])

        _, expected = await asyncio.to_thread(step_and_publish, policy, "smol")
        await llm.collective_rpc("probe_fail_next_write", args=(0,))
        with pytest.raises(RaymeshError, match="serves nothing"):
            await engine.update("smol")
        with pytest.raises(Exception, match="paused"):
            await ask(llm)
        await engine.update("smol")
        assert_is(await ask(llm), expected, earlier)
        async with engine:
            assert await engine.update("smol")
        with pytest.raises(ConfigError, match="closed"):
            engine.update("smol")
    finally:
        llm.shutdown()
        policy.close()


async def assert_ends_on_the_new_weights(policy, completion):
    """The request had begun on the old ones, so its keys and values were computed again."""
    *before, last = completion.token_ids
    expected = (await policy.call("after", PROMPT + before))[0]
    assert completion.logprobs[-1][last].logprob == pytest.approx(expected[last].item(), abs=2e-4)


async def test_replicas_get_one_version_and_halt_together(mesh, tmp_path):
    """vLLM passes on only the first replica's replies, and it is the second whose write fails."""
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    folder = saved(transformers.LlamaConfig(**SMALL), tmp_path)
    policy = await asyncio.to_thread(spawn_policy, mesh, folder)
    options = AsyncEngineArgs(model=folder, data_parallel_size=2, **FROM_NOTHING)
    llm = AsyncLLM.from_engine_args(options)
    try:
        engine = raymesh.vllm.connect(llm, mesh.invite("replicas", size=2))
        earlier = None
        for fails in (False, True):
            _, expected = await asyncio.to_thread(step_and_publish, policy, "replicated")
            if fails:
                await llm.collective_rpc("probe_fail_next_write", args=(1,))
                with pytest.raises(RaymeshError, match="a planted fault"):
                    await engine.update("replicated")
            await engine.update("replicated")
            for replica in range(2):
                prompt = {"prompt_token_ids": PROMPT}
                outputs = llm.generate(prompt, asking(), "question", data_parallel_rank=replica)
                assert_is(likeliest([each async for each in outputs][-1]), expected, earlier)
            earlier = expected
        await asyncio.to_thread(engine.close)
    finally:
        llm.shutdown()
        policy.close()
