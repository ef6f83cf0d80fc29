"""SmolLM2-135M from two FSDP2 ranks into two vLLM workers, against files, patches and Gloo.

It runs in the environment of `make test-stacks`. The trainers hold float32, and take one AdamW step
at a rate of 1e-5 in each round. Every way then brings that step's weights to the same engine, in
the engine's dtype, and resets the prefix cache. Before each way the engine's weights are zeroed,
and after it they are compared with those that the first way gave. The workers are two pipeline
stages, since tensor parallelism can't divide the model's nine heads.

With --hosts, which needs root, the trainers are behind a 200 Mbit/s link, and no peer runs.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil

import raymesh
from benchmarks._figures import MIB, Skip, report, report_times
from benchmarks._processes import LINK, local_mesh, mesh_of_hosts

QUICK = {"layers": 2, "rounds": 1}  # Each pipeline stage needs a layer.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = "publish and update"


class Trainer:
    def __init__(self, folder, dtype):
        import torch
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import init_device_mesh
        from transformers import AutoModelForCausalLM

        me = raymesh.context()
        me.init_process_group()
        self.dtype = getattr(torch, dtype)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        fully_shard(self.model, mesh=init_device_mesh("cpu", (me.size,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.shards = dict(self.model.named_parameters())
        self.patched = {name: self.local(name).clone() for name in self.shards}
        self.step()

    def local(self, name):
        return self.shards[name].detach().to_local().to(self.dtype).flatten()

    def wholes(self):
        return (
            (name, each.detach().to(self.dtype).full_tensor()) for name, each in self.shards.items()
        )

    def step(self):
        import torch

        tokens = torch.randint(1000, (1, 16))
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()

    def publish(self):
        me = raymesh.context()
        return me.publish("policy", self.model.state_dict(), together=True, dtype=self.dtype)

    def save(self, folder):
        from safetensors.torch import save_file

        wholes = dict(self.wholes())
        if raymesh.context().rank == 0:
            save_file(wholes, f"{folder}/model.safetensors")

    def save_patches(self, folder, version):
        """Each rank finds what has changed in its own rows, and rank 0 writes that."""
        import torch
        from vllm.distributed.weight_transfer import sparse_disk_engine as sparse

        me = raymesh.context()
        found = {}
        for name, shard in self.shards.items():
            now = self.local(name)
            places = (now != self.patched[name]).nonzero()[:, 0]
            first = me.rank * -(-len(shard) // me.size) * shard.shape[1:].numel()
            found[name] = (places + first).int(), now[places]
            self.patched[name].copy_(now)
        ranks = [None] * me.size if me.rank == 0 else None
        torch.distributed.gather_object(found, ranks)
        if me.rank == 0:
            patches = []
            for name, shard in self.shards.items():
                indices, values = map(torch.cat, zip(*(each[name] for each in ranks), strict=True))
                patch = {"indices": indices, "values": values, "full_shape": tuple(shard.shape)}
                patches.append(sparse.SparseWeightPatch(name=name, **patch))
            sparse.save_sparse_patches(patches, folder, version)

    def start_gloo(self, path):
        from vllm_on_cpu.probes import gloo_group

        self.gloo = gloo_group(path, 0) if raymesh.context().rank == 0 else None

    def broadcast(self):
        for _, whole in self.wholes():
            if self.gloo is not None:
                self.gloo.broadcast(whole, 0).wait()

    def shapes(self):
        return {name: list(each.shape) for name, each in self.shards.items()}


def prepared_model(layers, dtype, folder):
    program = (
        "import transformers;"
        f"transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, num_hidden_layers={layers},"
        f" dtype={dtype!r}).save_pretrained({folder!r})"
    )
    env = {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, capture_output=True)
    return folder


def peers_of(llm, trainers, folder):
    files, patches = f"{folder}/model", f"{folder}/patches"
    os.mkdir(patches)
    llm.collective_rpc("probe_start_patches", args=(patches,))
    starting = trainers.call("start_gloo", f"{folder}/store")
    llm.collective_rpc("probe_start_gloo", args=(f"{folder}/store",))
    starting.result()
    shapes = trainers.call("shapes").result()[0]
    llm.collective_rpc("probe_apply_patches", args=(0,))  # It reads the first file for its base.

    def by_file():
        trainers.call("save", files).result()
        llm.collective_rpc("probe_reload", args=(files,))
        llm.reset_prefix_cache()

    def by_patches():
        version = len(os.listdir(patches)) + 1
        trainers.call("save_patches", patches, version).result()
        llm.collective_rpc("probe_apply_patches", args=(version,))
        llm.reset_prefix_cache()

    def by_gloo():
        sending = trainers.call("broadcast")
        llm.collective_rpc("probe_receive_by_gloo", args=(shapes,))
        sending.result()
        llm.reset_prefix_cache()

    return {"safetensors in /dev/shm": by_file, "sparse_disk": by_patches, "Gloo": by_gloo}


def timing(owner, name, times):
    """Notes when each call of the method begins and ends."""
    method = getattr(owner, name)

    def timed(*args):
        began = time.perf_counter()
        method(*args)
        times[name].append((began, time.perf_counter()))

    setattr(owner, name, timed)


def shared_bytes(pids):
    paths = [path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()]
    memory = [
        path.stat() for path in paths if path.exists() and "memfd:raymesh" in os.readlink(path)
    ]
    return sum({each.st_ino: 512 * each.st_blocks for each in memory}.values())


def private_bytes(pids):
    infos = [psutil.Process(pid).memory_info() for pid in pids]
    return sum(each.rss - each.shared for each in infos)


def run(*, layers=30, dtype="bfloat16", rounds=7, hosts=False):
    try:
        from vllm_on_cpu.settings import ENVIRONMENT, OPTIONS
    except ImportError:
        raise Skip("it needs the environment of `make test-stacks`") from None
    with ExitStack() as until:
        folder = until.enter_context(tempfile.TemporaryDirectory(dir=None if hosts else "/dev/shm"))
        model = prepared_model(layers, dtype, f"{folder}/model")
        os.environ.update(ENVIRONMENT)
        import vllm

        if hosts:
            cluster, (node,), mesh = until.enter_context(mesh_of_hosts(1))
        else:
            mesh = until.enter_context(local_mesh())
        trainers = mesh.spawn(Trainer, scale=raymesh.Scale(2, cpus=0.5), args=(model, dtype))
        options = OPTIONS | {"dtype": dtype, "weight_transfer_config": {"backend": "raymesh"}}
        llm = vllm.LLM(model, pipeline_parallel_size=2, skip_tokenizer_init=True, **options)
        until.callback(llm.llm_engine.engine_core.shutdown)
        trainers = trainers.result()
        if hosts:
            cluster.limit_bandwidth(node, LINK)
        measure(mesh, llm, trainers, folder, rounds, hosts)


def measure(mesh, llm, trainers, folder, rounds, hosts):
    workers = llm.collective_rpc("probe_process")
    pids = [each["pid"] for each in workers]
    pids += [] if hosts else trainers.call(lambda _: os.getpid()).result()
    before = private_bytes(pids)
    engine = raymesh.vllm.connect(llm, mesh.invite("engine", size=2))
    marks = defaultdict(list)
    for name in ("pause", "label", "resume"):
        timing(engine._front, name, marks)

    def ours():
        trainers.call("publish").result()
        engine.update("policy").result()

    began = time.perf_counter()
    ours()
    report("the first update, which plans", time.perf_counter() - began, "s")
    report("its pause", marks["resume"][0][1] - marks["pause"][0][0], "s")
    for _ in range(3):
        ours()
    copy = sum(each["nbytes"] for each in workers)
    if not hosts:  # Both stages of the engine hold the embeddings.
        copy = os.path.getsize(f"{folder}/model/model.safetensors")
    where = "the engine's host" if hosts else "a host with both"
    report(f"shared memory on {where}", shared_bytes(pids) / copy, "copies")
    report(f"private memory that {where} has gained", (private_bytes(pids) - before) / MIB, "MiB")

    ways = {OURS: ours} | ({} if hosts else peers_of(llm, trainers, folder))
    times, pauses = defaultdict(list), defaultdict(list)
    for _ in range(rounds + 1):
        trainers.call("step").result()
        outcomes = []
        for name, way in ways.items():
            llm.collective_rpc("probe_zero")
            began = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - began)
            outcomes.append(llm.collective_rpc("probe_weights"))
            assert outcomes[-1] == outcomes[0], name
        pauses["the pause"].append(marks["resume"][-1][1] - marks["pause"][-1][0])
        calls = sum(ended - began for began, ended in (each[-1] for each in marks.values()))
        pauses["vLLM's own steps"].append(calls + max(llm.collective_rpc("probe_time_reload")))
        pauses["a copy"].append(max(llm.collective_rpc("probe_time_copy")))
    medians = {name: statistics.median(each[1:]) for name, each in (times | pauses).items()}
    report_times("from the step to the engine", {way: medians[way] for way in ways}, against=OURS)
    for name in pauses:
        report(name, 1e3 * medians[name], "ms")
    writing = medians["the pause"] - medians["vLLM's own steps"]
    report("the pause without vLLM's own steps", writing / medians["a copy"], "copies")
    engine.close()
