"""The other end of a link to a coordinator that listens on loopback, on the test's own loop."""

from raymesh._link import Access, Link
from raymesh._messages import Loss, SlotOffer
from raymesh._publishing.requests import Release
from raymesh.transport._interface import Host
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._messaging.switchboard import Switchboard
from raymesh.transport._net.address import Address
from raymesh.transport._net.busy_poll import BusyPoll

LOOPBACK = "127.0.0.1"
SECRET = b"secret"


def local_state(name, group="", rank=-1):
    address = Address(name, LOOPBACK, 0, group, rank)
    return LocalState(address, Host(LOOPBACK), SECRET, busy_poll=BusyPoll(0.0))


class Caller:
    def __init__(self, links, name, group="", rank=-1):
        self.id = name
        self.switchboard = Switchboard(local_state(name, group, rank))
        self.address = self.switchboard.local.address
        self.link = Link(self.switchboard, Access("mesh", links.local.address, SECRET))
        self.posts = []
        for kind in (Loss, SlotOffer, Release):
            self.link.listen(kind, self.posts.append)

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self.switchboard.close()
