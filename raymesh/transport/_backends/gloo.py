"""The `gloo` back end, for host memory."""

from typing import Any

from raymesh.transport._backends.libraries import is_installed
from raymesh.transport._backends.torch_groups import TIMEOUT, GroupChannel, TorchBackend
from raymesh.transport._interface import Ability, Channel, Host
from raymesh.transport._net.wire import Wire


class Gloo(TorchBackend):
    name = "gloo"

    @classmethod
    def probe(cls, host: Host) -> Ability:
        if not is_installed("torch"):
            return Ability(problem="torch isn't installed")
        return Ability(speed=30, note="a socket, behind two more threads")

    async def connect(self, wire: Wire, *, device: str, sending: bool) -> Channel:
        channel = GroupChannel(device, sending)
        await self._join(channel, wire, sending)
        return channel

    def _group(self, store: Any, rank: int) -> Any:
        gloo = self._dist.ProcessGroupGloo
        options = gloo._Options()  # The only way to choose the address that Gloo binds.
        options._devices = [gloo.create_device(hostname=self.host.address)]
        options._timeout = TIMEOUT
        options._threads = 1
        return gloo(store, rank, 2, options)
