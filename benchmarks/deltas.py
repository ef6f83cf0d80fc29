"""The bytes and the time of a language model's version in bf16, after a small training step.

It needs root, and downloads --model from Hugging Face unless that is a folder. The publisher takes
an AdamW step at a rate of 1e-6 before each version. The reader's link carries 200 Mbit/s.
"""

import os
import statistics
import time

import torch

import raymesh
from benchmarks._figures import MIB, report
from benchmarks._processes import LINK, mesh_of_hosts, new_process

QUICK = "it needs a pretrained model, which is a download"


def download(model):
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


class Model:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if raymesh.context().rank:
            self.model.to(torch.bfloat16)

    def step(self, number):
        import this

        text = "".join(this.d.get(each, each) for each in this.s)[40 * (number % 16) :]
        tokens = self.tokenizer(text, return_tensors="pt").input_ids[:, :64]
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def publish(self):
        return raymesh.context().publish("model", self.model.state_dict(), dtype=torch.bfloat16)

    def fetch(self, version):
        raymesh.context().fetch("model", into=self.model.state_dict(), min_version=version).result()

    def checksum(self):
        return [each.bfloat16().double().sum().item() for each in self.model.state_dict().values()]


def bytes_moved(mesh):
    time.sleep(1.5)  # Members report once a second.
    return sum(route.bytes_moved for route in mesh.status().result().routes)


def run(*, model="distilbert/distilgpt2", rounds=5):
    times = []
    sizes = []
    with mesh_of_hosts(2) as (cluster, nodes, mesh):
        if not os.path.isdir(model):
            with new_process({"RES_OPTIONS": ""}) as call:  # Only this process may look up names.
                model = call(download, model)
        pair = mesh.spawn(Model, scale=2, args=(model,)).result()
        for node in nodes:
            cluster.limit_bandwidth(node, LINK)
        for number in range(1 + rounds):
            pair[0].call(Model.step, number).result()
            before = bytes_moved(mesh)
            began = time.perf_counter()
            pair[1].call(Model.fetch, pair[0].call(Model.publish).result()).result()
            times.append(time.perf_counter() - began)
            sizes.append(bytes_moved(mesh) - before)
            published, fetched = pair.call(Model.checksum).result()
            assert published == fetched
    report("the first version", sizes[0] / MIB, "MiB")
    report("a later version", statistics.median(sizes[1:]) / MIB, "MiB")
    report("one trip of the first version", 8 * sizes[0] / LINK, "s")
    report("a later version", statistics.median(times[1:]), "s")
