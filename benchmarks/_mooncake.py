"""Mooncake's transfer engine over TCP, between the two members of a group."""

import os

import raymesh
from benchmarks._figures import is_installed
from raymesh._bench.timing import time_rounds


def has_mooncake():
    return is_installed("Mooncake", "mooncake.engine", "mooncake-transfer-engine-non-cuda")


class Mooncake:
    """Both ranks make one for an array of the same size. Rank 0 then writes its to rank 1's."""

    def __init__(self, array):
        os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
        from mooncake.engine import TransferEngine

        me = raymesh.context()
        self.engine, self.array = TransferEngine(), array
        assert self.engine.initialize(me.address, "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(array.ctypes.data, array.nbytes) == 0
        place = f"{me.address}:{self.engine.get_rpc_port()}", array.ctypes.data
        self.peer, self.target = me.all_gather(place).result()[1]

    def rounds(self, count):
        return time_rounds(self._write, count)

    def _write(self):
        span = self.array.ctypes.data, self.target, self.array.nbytes
        assert self.engine.transfer_sync_write(self.peer, *span) == 0
