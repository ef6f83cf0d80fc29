"""The parts of the coordinator's shell that need no cluster."""

import asyncio
import socket

import pytest
import ray
from control.loopback import LOOPBACK, SECRET, Caller, local_state

from raymesh import MemberLostError
from raymesh._control import actor_calls, agent, links, node_reader
from raymesh._control.core import events
from raymesh._control.core.instructions import (
    AskHeartbeat,
    CheckPort,
    CloseLink,
    FindPort,
    OpenLink,
    Post,
    PostToAll,
    StartAgent,
    StopAgent,
)
from raymesh._log import Log
from raymesh._messages import Loss, MemberReady, SlotOffer
from raymesh._tasks import TaskOwner
from raymesh.transport._messaging.protocol import Ping
from raymesh.transport._net.address import Address

AGENT = events.AgentId("n", 1)


class Shell:
    """The coordinator's links and its calls to actors. Their events go to `heard`."""

    def __init__(self):
        self.heard = asyncio.Queue()
        self.links = links.Links(local_state("coordinator"), self.heard.put_nowait)
        self.tasks = TaskOwner(asyncio.get_running_loop(), self.heard.put_nowait)
        self.nodes = node_reader.NodeReader(Log())
        self.calls = actor_calls.ActorCalls(
            "mesh", self.links, self.tasks, self.heard.put_nowait, self.nodes
        )

    def start_agent(self, handle):
        self.calls._start = lambda *_: handle
        self.calls._stop = lambda _: self.heard.put_nowait("killed")
        self.calls.carry_out(StartAgent(AGENT, LOOPBACK))

    async def beat(self):
        self.calls.carry_out(AskHeartbeat(AGENT, 0.0, []))
        return await self.heard.get()


@pytest.fixture
async def shell():
    shell = Shell()
    yield shell
    shell.tasks.close()
    shell.links.close()
    await shell.tasks.wait_until_idle()


async def test_posts_keep_their_order_from_before_the_dial_and_across_a_broken_socket(shell):
    offers = [SlotOffer("a", (), str(number)) for number in range(3)]
    loss = Loss({"m": "killed"})
    for each in (PostToAll(Loss({})), OpenLink("d"), Post("d", offers[0]), PostToAll(loss)):
        shell.links.carry_out(each)
    with Caller(shell.links, "d") as driver:
        await driver.link.request(Ping())
        shell.links.carry_out(Post("d", offers[1]))
        shell.links.find("d").writing._socket.shutdown(socket.SHUT_RDWR)
        shell.links.carry_out(Post("d", offers[2]))
        await shell.links.until_taken(["d"])
        assert driver.posts == [offers[0], loss, offers[1], offers[2]]


async def test_a_trusted_link_outlives_its_loss_for_a_moment_and_a_guests_does_not(
    shell, monkeypatch
):
    monkeypatch.setattr(links, "_KILL_SECONDS", 3600)
    with Caller(shell.links, "m") as member, Caller(shell.links, "g") as guest:
        for caller in (member, guest):
            await caller.link.request(Ping())
            shell.links.carry_out(OpenLink(caller.id, is_guest=caller is guest))
            shell.links.carry_out(CloseLink(caller.id, "it was silent"))
        with pytest.raises(MemberLostError, match="it was silent"):
            await guest.link.ended
        shell.links.carry_out(PostToAll(Loss({"m": "it was silent"})))
        member.link.tell(MemberReady())
        await member.link.request(Ping())
        assert await shell.heard.get() == events.Received("m", MemberReady())
        assert not member.posts
        monkeypatch.setattr(links, "_KILL_SECONDS", 0)
        shell.links.carry_out(OpenLink("m"))
        shell.links.carry_out(CloseLink("m", "it was killed"))
        with pytest.raises(MemberLostError, match="it was killed"):
            await member.link.ended


@pytest.mark.parametrize("changed", [None, lambda: ["node"], lambda: {"node": "soon"}])
def test_nodes_are_read_with_one_warning_if_rays_call_for_drains_has_changed(
    changed, monkeypatch, caplog
):
    entry = {"NodeID": "node", "Alive": True, "Resources": {}}
    entry |= {"NodeManagerAddress": "here", "NodeManagerPort": 1}
    monkeypatch.setattr(ray, "nodes", lambda: [entry])
    monkeypatch.setattr(ray, "available_resources", dict)
    monkeypatch.setattr(ray._private.state.state, "get_draining_nodes", changed)
    reader = node_reader.NodeReader(Log())
    first, second = reader._read(0)[0], reader._read(1)[0]
    assert [facts.id for facts, _ in first.joined] == ["node"] and not first.draining
    assert not second.joined and caplog.text.count("can't read Ray's drain notices") == 1


def test_an_agents_ports_lie_below_those_of_kubernetes_and_are_not_given_again_soon():
    own = agent.Agent("mesh", LOOPBACK)
    ports = {own.find_port() for _ in range(200)}
    assert len(ports) == 200 and all(20_000 <= port < 30_000 for port in ports)


class AgentWithoutRay:
    """Stands in for the handle of an agent that runs on this loop."""

    def __init__(self):
        self.agent = agent.Agent("mesh", LOOPBACK)
        self.death = None
        self.may_say_why = asyncio.Event()

    async def submit(self, method, *args):
        if self.death is not None:
            await self.may_say_why.wait()
            raise self.death
        return await getattr(self.agent, method.__name__)(*args)


async def test_heartbeats_outlast_a_broken_socket(shell):
    shell.start_agent(own := AgentWithoutRay())
    assert type(await shell.beat()) is events.HeartbeatHeard
    assert own.agent._switchboard.local.secret == SECRET
    shell.calls.carry_out(AskHeartbeat(AGENT, 0.02, []))
    await asyncio.sleep(0)
    own.agent._switchboard.find("coordinator").writing._socket.shutdown(socket.SHUT_RDWR)
    assert type(await shell.heard.get()) is events.HeartbeatHeard
    shell.calls.carry_out(FindPort(AGENT, 7))
    found = await shell.heard.get()
    assert (found.request, type(found.port)) == (7, int)
    own.agent._switchboard.close()


async def test_a_dead_agent_is_reported_at_once_and_killed_only_after_ray_has_said_why(shell):
    shell.start_agent(own := AgentWithoutRay())
    await shell.beat()
    own.death = ray.exceptions.OutOfMemoryError("the node ran low on memory")
    own.agent._switchboard.close()
    heard = await shell.beat()
    while type(heard) is events.LinkBroken:
        heard = await shell.heard.get()
    assert heard == events.AgentFailed(AGENT)
    shell.calls.carry_out(StopAgent(AGENT))
    own.may_say_why.set()
    cause = " (Ray says: the node ran low on memory)"
    assert await shell.heard.get() == events.AgentDied(AGENT, cause)
    assert await shell.heard.get() == "killed"


async def test_an_agent_whose_port_is_closed_fails_with_a_warning_that_names_the_fix(shell, caplog):
    class Unreachable:
        async def submit(self, method, *_):
            return Address("agent", *closed.getsockname()) if method.__name__ == "listen" else None

    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        shell.start_agent(Unreachable())
        heard = await shell.beat()
        while type(heard) is events.LinkBroken:
            heard = await shell.heard.get()
    assert heard == events.AgentFailed(AGENT)
    shell.calls.carry_out(StopAgent(AGENT))
    while heard != "killed":
        heard = await shell.heard.get()
        assert type(heard) is not events.AgentDied
    assert "open all ports between nodes" in caplog.text


async def test_a_members_closed_port_counts_only_once_no_raylet_is_left_to_say_why(
    shell, monkeypatch
):
    dialled = asyncio.Event()
    raylet = await asyncio.start_server(lambda _, writer: dialled.set() or writer.close(), LOOPBACK)
    monkeypatch.setattr(actor_calls, "_CAUSE_SECONDS", 3600)
    shell.nodes.raylet_ports["n"] = raylet.sockets[0].getsockname()[1]
    shell.calls._reached.add(LOOPBACK)
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        shell.calls.carry_out(CheckPort(Address("m", *closed.getsockname(), "group"), "n"))
        for _ in range(2):
            await dialled.wait()
            dialled.clear()
        assert shell.heard.empty()
        raylet.close()
        assert await shell.heard.get() == events.MemberEnded("m")


async def test_a_port_that_closes_only_after_the_first_look_still_counts(shell, monkeypatch):
    dialled = asyncio.Event()
    dying = await asyncio.start_server(lambda _, writer: dialled.set() or writer.close(), LOOPBACK)
    monkeypatch.setattr(actor_calls, "_CAUSE_SECONDS", 3600)
    shell.calls._reached.add(LOOPBACK)
    shell.calls.carry_out(CheckPort(Address("m", *dying.sockets[0].getsockname(), "group"), "n"))
    await dialled.wait()
    assert shell.heard.empty()
    dying.close()
    assert await shell.heard.get() == events.MemberEnded("m")
