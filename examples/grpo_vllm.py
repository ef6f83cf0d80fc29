"""GRPO against vLLM: FSDP2 trainers teach a small language model to write without the letter e.

    python examples/grpo_vllm.py [--model NAME] [--steps N] [--engine-options JSON]

It needs `vllm` and `transformers`. The driver has the engine. Each step's weights go from the
trainers' shards into the engine's workers by `publish` and `update`.
"""

import argparse
import json
import random

import torch
import vllm
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoModelForCausalLM

import raymesh

PROMPTS = ["Last night I", "My dog is", "In that city", "Today is", "I think that", "At noon a"]
TRAINERS, SAMPLES, NEW_TOKENS, LEARNING_RATE, CLIP = 2, 12, 6, 3e-5, 0.2


def reward(text):
    words = [word for word in text.lower().split() if word.isalpha()]
    return sum("e" not in word for word in words) / NEW_TOKENS


class Trainer:
    def __init__(self, name):
        me = raymesh.context()
        me.init_process_group()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        fully_shard(self.model, mesh=init_device_mesh(me.device.type, (me.size,)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=LEARNING_RATE)

    def publish(self):
        return raymesh.context().publish("policy", self.model.state_dict(), together=True)

    def step(self, group):
        """Learns from one prompt's samples. Gives how far the engine's odds were from ours."""
        tokens, sampled_odds, rewards = (each.to(raymesh.context().device) for each in group)
        logits = self.model(tokens[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
        odds = logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None])[..., 0]
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        ratios = (odds - sampled_odds).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        (-gains.mean()).backward()
        self.optimizer.step()
        return (odds - sampled_odds).abs().max().item()


def group_of(output):
    """One prompt's samples: their tokens, the log-odds of the new ones, and their rewards."""
    tokens = [[*output.prompt_token_ids, *each.token_ids] for each in output.outputs]
    odds = [
        [table[token].logprob for token, table in zip(each.token_ids, each.logprobs, strict=True)]
        for each in output.outputs
    ]
    rewards = [reward(each.text) for each in output.outputs]
    return torch.tensor(tokens), torch.tensor(odds), torch.tensor(rewards)


def main(model, steps, engine_options):
    llm = vllm.LLM(model, weight_transfer_config={"backend": "raymesh"}, **engine_options)
    sampling = vllm.SamplingParams(n=SAMPLES, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    with raymesh.start() as mesh:
        scale = raymesh.Scale(TRAINERS, cpus=0.25)  # Add gpus=1 on a cluster that has them.
        trainers = mesh.spawn(Trainer, scale=scale, args=[model]).result()
        engine = raymesh.vllm.connect(llm, mesh.invite("engine", size=llm.get_world_size()))
        for step in range(1, steps + 1):
            trainers.call("publish").result()
            version = engine.update("policy").result()
            outputs = llm.generate(random.sample(PROMPTS, TRAINERS), sampling, use_tqdm=False)
            groups = [group_of(output) for output in outputs]
            gap = max(trainers.call("step", raymesh.each(groups)).result())
            mean = torch.cat([rewards for _, _, rewards in groups]).mean()
            print(f"step {step}: version {version}, reward {mean:.2f}, odds differ by {gap:.1e}")
        engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--engine-options", type=json.loads, default={}, help="for vllm.LLM")
    main(**vars(parser.parse_args()))
