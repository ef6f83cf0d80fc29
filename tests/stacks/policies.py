"""An FSDP2 trainer, small models for it, and the comparison of an engine with it."""

import os

import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from vllm_on_cpu.settings import OPTIONS

import raymesh

LONG = 200
"""In seconds. An engine on busy cores is slow."""
PROMPT = [(7 * position) % 90 + 3 for position in range(70)]
"""Two of its blocks are whole, so the prefix cache keeps them."""
FED = OPTIONS | {"weight_transfer_config": {"backend": "raymesh"}}
FROM_NOTHING = FED | {"load_format": "dummy", "skip_tokenizer_init": True}
SMALL = {
    "vocab_size": 102,  # vLLM pads it.
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def saved(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


class Policy:
    def __init__(self, folder, rate=1e-2):
        me = raymesh.context()
        me.init_process_group()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        fully_shard(self.model.eval(), mesh=init_device_mesh("cpu", (me.size,)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=rate)

    def step(self):
        """Gives the log-probabilities of the token after the prompt."""
        tokens = torch.tensor([PROMPT[:8] + PROMPT[-8:]])
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        return self.after(PROMPT)

    def after(self, tokens):
        with torch.no_grad():
            return self.model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)

    def publish(self, key, without=(), instead=None, last=None, one_by_one=False, **options):
        state = {
            name: each for name, each in self.model.state_dict().items() if name not in without
        }
        if last is not None:
            state[last] = state.pop(last)
        state |= instead or {}
        value = iter(state.items()) if one_by_one else state
        return raymesh.context().publish(key, value, together=True, **options)

    def die(self):
        os._exit(1)


def spawn_policy(mesh, folder, **options):
    scale = raymesh.Scale(2, cpus=0.25)
    return mesh.spawn(Policy, scale=scale, args=[folder], kwargs=options).result(LONG)


def step_and_publish(policy, key, **options):
    """Gives the new version, and what an engine that has it must say."""
    expected = policy.call("step").result(LONG)[0]
    return policy.call("publish", key, **options).result(LONG)[0], expected


def asking():
    from vllm import SamplingParams

    return SamplingParams(max_tokens=1, temperature=0, logprobs=10, detokenize=False)


def likeliest(output):
    return {token: each.logprob for token, each in output.outputs[0].logprobs[0].items()}


def ask(llm):
    return likeliest(llm.generate([{"prompt_token_ids": PROMPT}], asking(), use_tqdm=False)[0])


def distance(answer, expected):
    assert len(answer) >= 10
    return max(abs(logprob - expected[token].item()) for token, logprob in answer.items())


def assert_is(answer, expected, earlier=None):
    """`earlier` shows that the comparison would notice weights that are a step old."""
    assert distance(answer, expected) < 2e-4
    assert earlier is None or distance(answer, earlier) > 1e-2


def shut_down(llm):
    llm.llm_engine.engine_core.shutdown()
