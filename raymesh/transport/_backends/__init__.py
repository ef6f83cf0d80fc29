"""The built-in back ends. Importing this registers them, so that messaging needs none by name."""

from raymesh.transport._backends.gloo import Gloo
from raymesh.transport._backends.nccl import Nccl
from raymesh.transport._backends.nixl import Nixl
from raymesh.transport._backends.shm import Shm
from raymesh.transport._backends.tcp import Tcp
from raymesh.transport._registry import register_built_in

register_built_in(Shm, Tcp, Nixl, Gloo, Nccl)
