"""All that the other layers use of `transport`. They import nothing else from it."""

from raymesh.transport._backends.gloo_nccl import host_store
from raymesh.transport._backends.shm import sweep_socket_paths
from raymesh.transport._interface import Host, Transport
from raymesh.transport._memory.pointers import PointerTable
from raymesh.transport._memory.shared import memory_domain
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.negotiation import Negotiation, Route, negotiate
from raymesh.transport._messaging.peer import Losses, lost_error, returned_error
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net.address import Address, interface_of
from raymesh.transport._net.handshake import is_listening
from raymesh.transport._publishing.directory import Directory
from raymesh.transport._publishing.requests import Release, Request
from raymesh.transport._publishing.service import PublishingService, Together
from raymesh.transport._registry import available, lookup, register, registered_by_user
from raymesh.transport._values.packed import PackedValue
from raymesh.transport._values.pieces import disown
from raymesh.transport._values.serialize import deserialize, serialize
from raymesh.transport._values.slices import Slice
from raymesh.transport._values.split import splitter
from raymesh.transport._values.stored_state import dump_state, load_state

__all__ = [
    "Address",
    "Directory",
    "Endpoint",
    "Host",
    "LocalState",
    "Losses",
    "Negotiation",
    "PackedValue",
    "PointerTable",
    "PublishingService",
    "Release",
    "Request",
    "Route",
    "Slice",
    "Together",
    "Transport",
    "available",
    "deserialize",
    "disown",
    "dump_state",
    "host_store",
    "interface_of",
    "is_listening",
    "load_state",
    "lookup",
    "lost_error",
    "memory_domain",
    "negotiate",
    "register",
    "registered_by_user",
    "returned_error",
    "serialize",
    "splitter",
    "sweep_socket_paths",
]
