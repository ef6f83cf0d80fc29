"""The process that starts one node, and removes its traces when the cluster's creator is gone.

It prints an empty line, reads a one-line request from stdin, and answers with one line on stdout.
It outlives a killed node, and is never frozen with it.
"""

import json
import os
import select
import shutil
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from raymesh._libc import libc
from raymesh.testing import _network, _processes

_PR_SET_CHILD_SUBREAPER = 36


def _start_node(request: dict[str, Any]) -> dict[str, str]:
    if request["own_host"]:
        scratch = Path(tempfile.mkdtemp(dir=request["directory"]))
        _network.become_host(request["options"]["node_ip_address"], scratch)

    from ray.cluster_utils import Cluster

    token_auth = os.environ.get("RAY_AUTH_MODE", "token").lower() != "disabled"
    cluster: Any = Cluster(shutdown_at_exit=False, enable_token_auth=token_auth)
    if request["head"]:  # The head belongs to another process; only its address is needed.
        cluster.head_node = SimpleNamespace(gcs_address=request["head"])
    node = cluster.add_node(wait=False, **request["options"])
    return {"node_id": node.node_id, "head": node.gcs_address}


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _wait_for_exit_of(creator: int) -> None:
    # A fork of the creator would keep stdin open, so watch the parent too.
    while os.getppid() == creator and not select.select([sys.stdin], [], [], 0.5)[0]:
        _reap()


def main() -> None:
    creator, directory, links = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        with open(os.dup(1), "w") as answers:
            os.dup2(2, 1)
            print(file=answers, flush=True)
            request = json.loads(sys.stdin.readline()) | {"directory": directory}
            if os.fork() == 0:  # Ray stays out of this process, which must not crash or block.
                try:
                    answer = _start_node(request)
                except BaseException:
                    answer = {"error": traceback.format_exc()}
                with suppress(OSError):
                    print(json.dumps(answer), file=answers, flush=True)
                os._exit(0)
        _wait_for_exit_of(creator)
    finally:
        _processes.kill(os.getpid())
        _reap()
        _network.remove_links(links)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main()
