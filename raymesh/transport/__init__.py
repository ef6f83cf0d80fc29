"""The interface and the registry for transport back ends. docs/transports.md shows one."""

from raymesh.transport._interface import Ability, Channel, Host, Transport
from raymesh.transport._negotiate import Route
from raymesh.transport._registry import available, register
from raymesh.transport._wire import Wire

__all__ = ["Ability", "Channel", "Host", "Route", "Transport", "Wire", "available", "register"]
