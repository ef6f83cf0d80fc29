"""The driver that the campaign disturbs. Its arguments are WORKLOAD ADDRESS FOLDER SEED.

It checks what it receives and appends what it sees to FOLDER/events. It works until FOLDER/stop
appears, starting a new mesh after any error, and stays connected until its stdin closes.
"""

import signal
import sys
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import ray

import benchmarks
import raymesh
from benchmarks.fault_campaign.groups import fetches, queues, sends, steps
from benchmarks.fault_campaign.guests import guests
from benchmarks.fault_campaign.journal import MESH, SCALE, Journal
from benchmarks.fault_campaign.runs import fsdp, lightgbm, samples, training

BESIDE = raymesh.Scale(2, cpus=0, resources={"worker": 0.01})
MIXED = {training: SCALE, queues: BESIDE, guests: BESIDE}


def mixed(mesh, journal):
    """Several workloads share one mesh."""
    pool = ThreadPoolExecutor(len(MIXED))
    running = [
        pool.submit(work, mesh, Journal(journal.folder, journal.seed, work.__name__, scale))
        for work, scale in MIXED.items()
    ]
    pool.shutdown(wait=False)  # After an error, the mesh's end stops the others.
    for ended in wait(running, return_when=FIRST_EXCEPTION).done:
        ended.result()


def parts_of(workload):
    return [work.__name__ for work in MIXED] if workload == "mixed" else [workload]


def full_size(workload):
    return (
        sum(scale.max or scale.min for scale in MIXED.values())
        if workload == "mixed"
        else SCALE.max
    )


WORKLOADS = {
    work.__name__: work
    for work in (sends, fetches, queues, steps, training, fsdp, samples, lightgbm, guests, mixed)
}
RUNS = ("training", "fsdp", "samples", "lightgbm")
"""The workloads that use `mesh.run`."""


def has_a_run(workload):
    return any(part in RUNS for part in parts_of(workload))


def listening():
    return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def main(workload, address, folder, seed):
    journal = Journal(Path(folder), int(seed), workload)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    ray.cloudpickle.register_pickle_by_value(benchmarks)
    ray.init(address)
    ports = listening()
    journal.fork_on_request()
    while True:
        try:
            with raymesh.start(name=MESH) as mesh:
                WORKLOADS[workload](mesh, journal)
            break
        except KeyboardInterrupt:
            break
        except Exception as error:
            journal.error(error)
            journal.note("restarted")
            time.sleep(1)
    journal.note("closed", ports=sorted(listening() - ports))
    sys.stdin.read()
