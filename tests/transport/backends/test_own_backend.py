"""docs/transports.md shows this file from the next line on."""

import asyncio
import zlib

from raymesh.transport import Ability, Channel, Transport
from raymesh.transport.conformance import Conformance


class CheckedChannel(Channel):
    def __init__(self, wire):
        self.wire = wire

    async def send(self, buffers):
        await self.wire.write(buffers)
        await self.wire.send(await asyncio.to_thread(checksums, buffers))

    async def recv(self, buffers):
        await self.wire.read_into(buffers)
        if await asyncio.to_thread(checksums, buffers) != await self.wire.recv():
            raise OSError("the bytes were damaged on the way")


def checksums(buffers):
    return [zlib.crc32(buffer) for buffer in buffers]


class Checked(Transport):
    name = "checked"
    is_private = True  # Its bytes go only through the wire, so a mesh with TLS may choose it.

    @classmethod
    def probe(cls, host):
        return Ability(speed=10, note="TCP with checksums")

    async def connect(self, wire, *, device, sending):
        return CheckedChannel(wire)


class TestChecked(Conformance):
    transport = Checked
