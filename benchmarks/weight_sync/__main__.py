"""`publish` and `fetch` against their peers: resharding, relays, deltas and scale.

A round runs from the driver asking for a new version until the last reader has it.

Usage: python benchmarks/weight_sync [reshard] [readers] [mapping] [tensors] [relays|peers] [deltas]

`peers` is `relays` with Ray's store and Gloo's broadcast. These and `deltas` need root, and
`deltas` downloads distilgpt2.
"""

import functools
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

import between_hosts
import within_a_node
from ray import cloudpickle

PARTS = {
    "reshard": within_a_node.reshard,
    "readers": within_a_node.readers,
    "mapping": within_a_node.mapping,
    "tensors": within_a_node.many_tensors,
    "relays": between_hosts.relays,
    "peers": functools.partial(between_hosts.relays, peers=True),
    "deltas": between_hosts.deltas,
}

if __name__ == "__main__":
    if not PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for module in (between_hosts, within_a_node):
        cloudpickle.register_pickle_by_value(module)
    for name in sys.argv[1:] or [name for name in PARTS if name != "relays"]:
        PARTS[name]()
