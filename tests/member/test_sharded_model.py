"""distilgpt2 from FSDP2 trainers to a tensor-parallel engine, compared by its logits."""

from waiting import WAIT

import raymesh

TOKENS = [[464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]]


class Rank:
    """Both a trainer and a rank of the engine, which saves two imports of transformers."""

    def __init__(self, folder):
        import torch
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import init_device_mesh
        from transformers import GPT2LMHeadModel

        raymesh.context().init_process_group(timeout=WAIT)
        self.mesh = init_device_mesh("cpu", (2,))
        self.trained = GPT2LMHeadModel.from_pretrained(folder)
        for module in (*self.trained.transformer.h, self.trained):
            fully_shard(module, mesh=self.mesh)
        self.optimizer = torch.optim.SGD(self.trained.parameters(), lr=0.01)
        self.engine = GPT2LMHeadModel.from_pretrained(folder)
        self.into = self.cut_by_heads_and_neurons()

    def cut_by_heads_and_neurons(self):
        """As Megatron does. Returns where each of the engine's tensors lies in its whole."""
        import torch
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor.placement_types import _StridedShard

        rank, pieces = raymesh.context().rank, {}

        def halve(path, axis, fused=False):
            module, name = self.engine.get_submodule(path.rpartition(".")[0]), path.split(".")[-1]
            whole = getattr(module, name)
            local = torch.zeros_like(whole.chunk(2, axis)[0]).contiguous()
            setattr(module, name, torch.nn.Parameter(local))
            module.nf = module.weight.shape[1]
            offsets = [rank * size * (each == axis) for each, size in enumerate(local.shape)]
            pieces[path] = raymesh.Slice(local, offsets, whole.shape)
            if fused:  # Half of the queries, of the keys and of the values.
                pieces[path] = DTensor.from_local(
                    local, self.mesh, [_StridedShard(axis, split_factor=3)]
                )

        def add_up(module, _inputs, output):
            torch.distributed.all_reduce(output)
            return output - module.bias

        for index, block in enumerate(self.engine.transformer.h):
            block.attn.split_size //= 2
            for part, first in (("attn", "c_attn"), ("mlp", "c_fc")):
                path = f"transformer.h.{index}.{part}"
                halve(f"{path}.{first}.weight", 1, fused=part == "attn")
                halve(f"{path}.{first}.bias", 0, fused=part == "attn")
                halve(f"{path}.c_proj.weight", 0)
                getattr(block, part).c_proj.register_forward_hook(add_up)
        return self.engine.state_dict() | pieces

    def step_and_sync(self):
        import torch

        me, tokens = raymesh.context(), torch.tensor(TOKENS)
        before = self.trained(tokens, labels=tokens)
        before.loss.backward()
        self.optimizer.step()
        me.publish("distilgpt2", self.trained.state_dict(), together=True).result()
        me.fetch("distilgpt2", into=self.into, together=True).result()
        with torch.no_grad():
            expected, got = self.trained(tokens).logits, self.engine(tokens).logits
        me.unpublish("distilgpt2").result()
        return [(expected - other).abs().max().item() for other in (got, before.logits)]


def test_the_engine_gives_the_trainers_logits(mesh, model_folder):
    with mesh.spawn(Rank, scale=2, args=(model_folder,)).result(WAIT) as group:
        for error, step in group.call(Rank.step_and_sync).result(WAIT):
            assert error < 1e-3 and step > 1
