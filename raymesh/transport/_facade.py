"""All that the other layers use of `transport`. They import nothing else from it."""

from raymesh.transport._backends.nccl import has_nccl_group
from raymesh.transport._backends.shm import sweep_socket_paths
from raymesh.transport._backends.torch_groups import host_store
from raymesh.transport._collectives.service import CollectiveService
from raymesh.transport._collectives.transfers import RankPlace
from raymesh.transport._commits import orders
from raymesh.transport._commits.parts import divide_ownership, is_sharded
from raymesh.transport._commits.placement import dispensable, plan_copies
from raymesh.transport._commits.service import CommitService, DescribedState
from raymesh.transport._interface import Host, Transport
from raymesh.transport._memory.pointers import PointerTable
from raymesh.transport._memory.shared import memory_domain
from raymesh.transport._memory.threads import usable_cores
from raymesh.transport._messaging.endpoint import Endpoint, plain_tag
from raymesh.transport._messaging.negotiation import Negotiation, Route, negotiate
from raymesh.transport._messaging.peer import Losses, lost_error, returned_error
from raymesh.transport._messaging.protocol import FromMatcher, Holding, ToMatcher
from raymesh.transport._messaging.state import LocalState, Service
from raymesh.transport._net.address import Address, interface_of
from raymesh.transport._net.busy_poll import BusyPoll
from raymesh.transport._net.handshake import Listener, dial, is_listening
from raymesh.transport._net.stream import Stream
from raymesh.transport._publishing.directory import Directory
from raymesh.transport._publishing.requests import (
    Release,
    Request,
    TakeOver,
    digest_of,
    distinct_skeletons,
)
from raymesh.transport._publishing.service import PublishingService, Together
from raymesh.transport._queues.matcher import Matcher
from raymesh.transport._queues.service import QueueService, queue_name
from raymesh.transport._registry import available, lookup, register, registered_by_user
from raymesh.transport._values.contents import holds_pieces
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.pieces import disown
from raymesh.transport._values.serialize import deserialize, serialize
from raymesh.transport._values.slices import Slice
from raymesh.transport._values.split import splitter
from raymesh.transport._values.stored_state import StoredState, dump_state

__all__ = [
    "Address",
    "BusyPoll",
    "CollectiveService",
    "CommitService",
    "DescribedState",
    "Directory",
    "Endpoint",
    "FromMatcher",
    "Holding",
    "Host",
    "Listener",
    "LocalState",
    "Losses",
    "Matcher",
    "Negotiation",
    "PackedValue",
    "PointerTable",
    "PublishingService",
    "QueueService",
    "RankPlace",
    "Release",
    "Request",
    "Route",
    "Service",
    "Slice",
    "StoredState",
    "Stream",
    "TakeOver",
    "ToMatcher",
    "Together",
    "Transport",
    "available",
    "deserialize",
    "dial",
    "digest_of",
    "disown",
    "dispensable",
    "distinct_skeletons",
    "divide_ownership",
    "dump_state",
    "has_nccl_group",
    "holds_pieces",
    "host_store",
    "interface_of",
    "is_listening",
    "is_sharded",
    "lookup",
    "lost_error",
    "memory_domain",
    "negotiate",
    "orders",
    "plain_tag",
    "plan_copies",
    "queue_name",
    "register",
    "registered_by_user",
    "returned_error",
    "serialize",
    "splitter",
    "sweep_socket_paths",
    "usable_cores",
]
