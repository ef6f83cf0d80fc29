"""A ticket: all that a guest needs to find and enter its group, as one word of text.

It holds the mesh's secret, so no message may quote it.
"""

import base64
import binascii
import json
import zlib
from typing import NamedTuple

from raymesh._link import Access
from raymesh._messages.guests import InvitationTerms
from raymesh._messages.screening import conforms
from raymesh.errors import ConfigError
from raymesh.transport._net.address import Address

_PREFIX = "raymesh-ticket-"
_LONGEST = 1024 * 1024
_FORMAT = 1
"""It also stands for the messages on the link, so raise it whenever those change in a release."""


class Ticket(NamedTuple):
    access: Access
    terms: InvitationTerms

    def write(self) -> str:
        mesh, coordinator, secret, uses_tls, inviter = self.access
        body = json.dumps([mesh, coordinator, secret.hex(), uses_tls, inviter, self.terms]).encode()
        # zlib's checksum tells a damaged ticket. Base32 passes through any shell or URL.
        text = base64.b32encode(zlib.compress(body)).decode().rstrip("=").lower()
        return f"{_PREFIX}{_FORMAT}-{text}"

    @staticmethod
    def read(ticket: object) -> "Ticket":
        if not isinstance(ticket, str):
            raise ConfigError(
                f"a ticket is the string that mesh.invite() gives, not a {type(ticket).__name__}"
            )
        text = ticket.strip()
        if not text.startswith(_PREFIX):
            raise ConfigError(
                f"this is not a ticket, or its start is cut off: one from mesh.invite() begins "
                f"with {_PREFIX!r}"
            )
        version, _, text = text.removeprefix(_PREFIX).partition("-")
        if text and version != str(_FORMAT):
            raise ConfigError(
                "the ticket is from another version of raymesh. Install the driver's version here."
            )
        try:
            return _unpack(base64.b32decode(text + "=" * (-len(text) % 8), casefold=True))
        except (binascii.Error, zlib.error, TypeError, ValueError, RecursionError):
            raise ConfigError(
                "the ticket is cut off or damaged. Pass on the whole string from mesh.invite()."
            ) from None


def _unpack(packed: bytes) -> Ticket:
    inflater = zlib.decompressobj()
    body = inflater.decompress(packed, _LONGEST)
    if not inflater.eof or inflater.unused_data:
        raise ValueError("it is cut off, or goes on")
    mesh, coordinator, secret, uses_tls, inviter, terms = json.loads(body)
    inviter = Address(*inviter) if inviter is not None else None
    access = Access(mesh, Address(*coordinator), bytes.fromhex(secret), uses_tls, inviter)
    ticket = Ticket(access, InvitationTerms(*terms))
    if not conforms(ticket, Ticket):
        raise TypeError("its fields have the wrong types")
    return ticket
