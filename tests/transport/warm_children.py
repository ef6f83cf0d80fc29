"""Child processes that are forked from a server which has imported torch, but not raymesh."""

import gc
import os
from multiprocessing.context import ForkServerContext, ForkServerProcess


class WarmProcess(ForkServerProcess):
    """It gets its parent's present environment, as a spawned process does."""

    def start(self):
        self.environment = dict(os.environ)
        super().start()

    def run(self):
        gc.freeze()
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


class WarmContext(ForkServerContext):
    Process = WarmProcess

    def __init__(self):
        self.set_forkserver_preload(["torch", "pytest", "hypothesis.strategies"])
