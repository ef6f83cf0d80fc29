"""The workload with guests. Run as a module, it is one of them, and reads its ticket from stdin."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import raymesh
from benchmarks.fault_campaign.groups import Peer, outcomes, turns
from benchmarks.fault_campaign.journal import SIZES, Journal

GUESTS = 2


def guests(mesh, journal):
    """The members take turns to publish. A guest that has died is started again."""
    ticket = mesh.invite("visitors", size=GUESTS)
    processes = {}

    def start(rank):
        command = [sys.executable, "-m", __name__, journal.folder, str(journal.seed), str(rank)]
        processes[rank] = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
        print(ticket, file=processes[rank].stdin, flush=True)

    try:
        for turn, group in turns(mesh, journal):
            for rank in range(GUESTS):
                if rank not in processes or processes[rank].poll() is not None:
                    start(rank)
            outcomes([group[turn % len(group)].call(Peer.publish, turn)], journal)
    finally:
        for process in processes.values():  # All stop first, so that none sees another's end.
            process.send_signal(signal.SIGSTOP)
        for process in processes.values():
            process.kill()
            process.communicate()


def visit(me, journal, newest):
    """Until a rank is lost. Each step fetches a new version, and passes a value through a queue."""
    queue = f"{me.generation} of {journal.seed}"
    for step in itertools.count():
        try:
            got = me.fetch("weights", min_version=newest[0] + 1).result()
        except raymesh.MemberLostError as error:
            journal.error(error)
            time.sleep(0.1)
        else:
            stamp, newest[0] = int(got.value[0][0]), got.version
            sent = [journal.payload(size, stamp)[1:] for size in SIZES]
            is_whole = all(map(np.array_equal, [each[1:] for each in got.value], sent))
            journal.expect(is_whole, f"version {got.version} is not what turn {stamp} published")
        passing = me.take(queue) if me.rank else me.put(queue, step)
        me.barrier().result()
        # The other rank may be lost with this pending, which only the next barrier tells.
        while not all(me.all_gather(passing.done()).result()):
            time.sleep(0.01)
        taken = passing.result()
        journal.expect(not me.rank or taken == step, f"a guest took {taken} in step {step}")
        if me.rank and newest[0]:
            journal.note("progress")


def main(folder, seed, rank):
    journal, ticket, newest = Journal(Path(folder), int(seed), "guests"), input(), [0]
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    while True:
        try:
            with raymesh.join(ticket, rank=int(rank)) as me:
                visit(me, journal, newest)
        except raymesh.RaymeshError as error:
            journal.error(error)
            time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
