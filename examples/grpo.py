"""GRPO: FSDP2 trainers teach a small language model to write without the letter e.

    python examples/grpo.py [--model NAME] [--steps N] [--kill-at STEP]

It needs `transformers`. Prompts go to whichever rollout member is free, rollouts go to the trainers
through a queue, and weights come back by `publish`. One rollout member is killed on the way.
"""

import argparse
import asyncio
import itertools
import os
import statistics

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import raymesh

PROMPTS = ["Last night I", "My dog is", "In that city", "Today is", "I think that", "At noon a"]
SAMPLES, NEW_TOKENS, LEARNING_RATE, CLIP = 12, 6, 1e-4, 0.2


def reward(text):
    words = [word for word in text.lower().split() if word.isalpha()]
    return sum("e" not in word for word in words) / NEW_TOKENS


def log_odds(model, tokens):
    """Of each new token, given those before it."""
    logits = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None])[..., 0]


class Sampler:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).to(raymesh.context().device)
        torch.seed()

    @torch.no_grad()
    def roll_out(self, prompt):
        me = raymesh.context()
        version = me.fetch("policy", into=self.model.state_dict()).result().version
        tokens = self.model.generate(
            **self.tokenizer([prompt] * SAMPLES, return_tensors="pt").to(me.device),
            do_sample=True,
            top_k=0,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=self.tokenizer.eos_token_id,
        )
        texts = self.tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        rollout = {"version": version, "tokens": tokens, "odds": log_odds(self.model, tokens)}
        rollout["rewards"] = torch.tensor([reward(text) for text in texts], device=me.device)
        me.put("rollouts", rollout).result()  # Waits for a trainer, so rollouts stay fresh.


class Trainer:
    def __init__(self, name):
        me = raymesh.context()
        me.init_process_group()
        self.model = AutoModelForCausalLM.from_pretrained(name)
        fully_shard(self.model, mesh=init_device_mesh(me.device.type, (me.size,)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=LEARNING_RATE)

    def step(self):
        me = raymesh.context()
        me.publish("policy", self.model.state_dict(), together=True).result()
        rollout = me.take("rollouts").result()
        rewards = rollout["rewards"]
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        # The ratio makes up for the versions that have come since the rollout's.
        ratios = (log_odds(self.model, rollout["tokens"]) - rollout["odds"]).exp()
        gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        (-gains.mean()).backward()
        self.optimizer.step()
        return rewards.mean().item(), rollout["version"]


async def hand_out_prompts(samplers):
    async for _ in samplers.map("roll_out", itertools.cycle(PROMPTS), ordered=False):
        pass


async def crash(_sampler):
    os._exit(1)


async def main(model, steps, kill_at):
    each_holds = {"cpus": 0.25}  # add "gpus": 1 on a cluster that has them
    async with raymesh.start() as mesh, asyncio.TaskGroup() as tasks:
        trainers, samplers = await asyncio.gather(
            mesh.spawn(Trainer, scale=raymesh.Scale(2, **each_holds), args=[model]),
            mesh.spawn(Sampler, scale=raymesh.Scale(1, 2, **each_holds), args=[model]),
        )
        prompting = tasks.create_task(hand_out_prompts(samplers))
        for step in range(1, steps + 1):
            rewards, versions = zip(*await trainers.call("step"), strict=True)
            if step == kill_at:
                await asyncio.gather(samplers[0].call(crash), return_exceptions=True)
            samplers = await samplers.refresh()  # Takes in replacements, and new nodes.
            mean = statistics.mean(rewards)
            print(f"step {step}: reward {mean:.2f}, versions {versions}, {len(samplers)} sampling")
        prompting.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--kill-at", type=int, default=10, help="0 kills nobody")
    asyncio.run(main(**vars(parser.parse_args())))
