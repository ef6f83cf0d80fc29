"""The interface and the registry for transport back ends. docs/transports.md shows one."""

from raymesh.transport import _backends as _backends
from raymesh.transport._interface import Ability, Channel, Host, Transport
from raymesh.transport._messaging.negotiation import Route
from raymesh.transport._net.wire import Wire
from raymesh.transport._registry import available, register

__all__ = ["Ability", "Channel", "Host", "Route", "Transport", "Wire", "available", "register"]
