"""Asks the scheduler of Ray's autoscaler which nodes it would start. It starts none."""

from collections import Counter

import ray
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.sdk import get_cluster_resource_state


def pending_groups():
    """As Ray's head tells the autoscaler of them."""
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    return list(state.pending_gang_resource_requests)


def launches(groups, node_types, most=100):
    """How many nodes of each type, given by its resources, it would start for these."""
    types = {
        name: NodeTypeConfig(name, 0, most, resources=each) for name, each in node_types.items()
    }
    request = SchedulingRequest(True, types, gang_resource_requests=groups)
    counts = Counter()
    for launch in ResourceDemandScheduler().schedule(request).to_launch:
        counts[launch.instance_type] += launch.count
    return counts
