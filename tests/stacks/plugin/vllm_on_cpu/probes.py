"""Methods that vLLM's workers get, for tests and benchmarks to look inside and to cause faults."""

import os
import sys
import time
import zlib

import torch


def gloo_group(path, rank):
    """Of a trainer and two workers."""
    return torch.distributed.ProcessGroupGloo(torch.distributed.FileStore(path, 3), rank, 3)


class Probes:
    def probe_weights(self):
        named = self.get_model().state_dict().items()
        return {
            name: zlib.crc32(each.contiguous().flatten().view(torch.uint8).numpy())
            for name, each in named
        }

    def probe_process(self):
        loaded = [
            name
            for name, module in sys.modules.items()
            if name.startswith("raymesh") and module.__spec__
        ]
        nbytes = sum(each.nbytes for each in self.get_model().parameters())
        return {"pid": os.getpid(), "raymesh": loaded, "nbytes": nbytes}

    def probe_plan(self):
        plan = self.weight_transfer_engine._fitting.plan
        return {"direct": sorted(plan.into), "whole": plan.whole}

    def probe_is_downloading(self):
        return self.weight_transfer_engine._download is not None

    def probe_received(self):
        """In bytes, from publishers and relays."""
        endpoint = self.weight_transfer_engine._guest._client.service_endpoint
        return [sum(nbytes.total() for _, _, nbytes in endpoint.traffic())]

    def probe_fail_next_write(self, rank):
        """On that worker, the next write gets all but the last tensor in, and then raises."""
        from raymesh.vllm._plan import WritePlan

        write = WritePlan.write

        def write_and_fail(plan, version, model):
            WritePlan.write = write
            into = dict(list(plan.into.items())[:-1])
            write(WritePlan(into, plan.parameters, plan.whole[:-1]), version, model)
            raise MemoryError("a planted fault")

        if self.weight_transfer_engine._guest.rank == int(rank):
            WritePlan.write = write_and_fail

    def probe_leave(self, rank):
        if self.rank == int(rank):
            self.weight_transfer_engine._guest.leave()

    def probe_reload(self, folder):
        """vLLM's own loading from a file."""
        self.reload_weights(weights_path=folder)

    def probe_zero(self):
        for each in self.get_model().parameters():
            each.data.zero_()

    def probe_time_copy(self):
        """Of this worker's weights, from memory that is as ready as they are."""
        targets = [each.data for each in self.get_model().parameters()]
        sources = [each.clone() for each in targets]
        torch.distributed.barrier()
        began = time.perf_counter()
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return time.perf_counter() - began

    def probe_time_reload(self):
        """Of vLLM's own steps around a write."""
        from vllm.model_executor.model_loader.reload import direct

        backend, model = self.weight_transfer_engine, self.get_model()
        names = [name for name, _ in model.named_parameters()]
        backend._is_writing = True
        began = time.perf_counter()
        self.start_weight_update()
        for name in names:
            direct.mark_loaded(model, name)
        self.finish_weight_update()
        backend._is_writing = False
        return time.perf_counter() - began

    def probe_start_patches(self, folder):
        from vllm.config import WeightTransferConfig
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        terms = WeightTransferConfig("sparse_disk"), self.vllm_config, self.device, self.get_model()
        self.patching = WeightTransferEngineFactory.create_engine(*terms)
        self.patching.init_transfer_engine(self.patching.parse_init_info({"patch_dir": folder}))

    def probe_apply_patches(self, version):
        ours, self.weight_transfer_engine = self.weight_transfer_engine, self.patching
        self.start_weight_update()
        self.update_weights({"version": version})
        self.finish_weight_update()
        self.weight_transfer_engine = ours

    def probe_start_gloo(self, path):
        self.gloo = gloo_group(path, 1 + self.rank)

    def probe_receive_by_gloo(self, shapes):
        def wholes():
            for name, shape in shapes.items():
                whole = torch.empty(shape, dtype=self.model_config.dtype)
                self.gloo.broadcast(whole, 0).wait()
                yield name, whole

        self.reload_weights(weights_iterator=wholes())
