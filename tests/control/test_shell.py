"""The parts of the coordinator's shell that need no cluster."""

import asyncio
import socket

import pytest
import ray

from raymesh._control import actor_calls, agent, node_reader
from raymesh._control.core import events
from raymesh._control.core.instructions import (
    AskHeartbeat,
    CheckPort,
    CloseMailbox,
    OpenMailbox,
    Post,
    PostToAll,
    StartAgent,
    StopAgent,
)
from raymesh._control.mailboxes import Mailboxes
from raymesh._log import Log
from raymesh._messages import Loss, SlotOffer
from raymesh._tasks import TaskOwner
from raymesh.transport._net.address import Address

LOOPBACK = "127.0.0.1"


async def test_events_keep_their_order_until_taken_and_only_unsent_offers_are_replaced():
    boxes = Mailboxes()
    offers, loss = [SlotOffer("a", (), str(n)) for n in range(3)], Loss({"m": "killed"})
    other = SlotOffer("b", (), None)
    for each in (PostToAll(Loss({})), OpenMailbox("d"), Post("d", offers[0])):
        boxes.carry_out(each)
    assert await boxes.collect("d", 0) == [offers[0]]
    for each in (Post("d", offers[1]), PostToAll(loss), Post("d", other), Post("d", offers[2])):
        boxes.carry_out(each)
    assert await boxes.collect("d", 0) == [offers[0], loss, other, offers[2]]
    for taken, instruction, expected in [
        (4, PostToAll(loss), [loss]),
        (5, CloseMailbox("d"), None),
    ]:
        polling = asyncio.ensure_future(boxes.collect("d", taken))
        await asyncio.sleep(0)
        assert not polling.done()
        boxes.carry_out(instruction)
        assert await polling == expected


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


async def test_an_agents_ports_lie_below_those_of_kubernetes():
    own = agent.Agent("mesh", "127.0.0.1")
    for _ in range(200):
        port = await own.reserve_port()
        assert 20_000 <= port < 30_000
        await own.release_port(port)


class AgentWithoutRay:
    """Stands in for the handle of an agent that runs on this loop."""

    def __init__(self, address):
        self.agent, self.through_ray = agent.Agent("mesh", address), 0

    async def submit(self, method, *args):
        self.through_ray += method.__name__ == "heartbeat"
        try:
            return await getattr(self.agent, method.__name__)(*args)
        except OSError as error:
            raise ray.exceptions.RayTaskError(method.__name__, "", error) from None


@pytest.mark.parametrize("can_listen", [True, False])
async def test_heartbeats_outlast_a_broken_socket_and_go_through_ray_without_one(
    can_listen, monkeypatch
):
    heard, streams, dial = asyncio.Queue(), [], actor_calls.dial

    async def noting_dial(*args):
        streams.append(await dial(*args))
        return streams[-1]

    async def ask(delay=0.0):
        calls.carry_out(AskHeartbeat(name, delay, []))
        return type(await heard.get())

    monkeypatch.setattr(actor_calls, "dial", noting_dial)
    own, name = AgentWithoutRay("127.0.0.1" if can_listen else "192.0.2.1"), events.AgentId("n", 1)
    tasks = TaskOwner(asyncio.get_running_loop(), heard.put_nowait)
    nodes = node_reader.NodeReader(Log())
    calls = actor_calls.ActorCalls("mesh", b"secret", tasks, heard.put_nowait, nodes)
    monkeypatch.setattr(calls, "_start", lambda *_: own)
    calls.carry_out(StartAgent(name, "127.0.0.1"))
    assert await ask() is events.HeartbeatHeard
    assert (len(streams), own.through_ray) == ((1, 0) if can_listen else (0, 1))
    if can_listen:
        streams[0].connection.shutdown(socket.SHUT_RDWR)
        assert await ask(3600) is events.HeartbeatHeard and len(streams) == 2
        own.agent._listener.close()
        streams[1].connection.shutdown(socket.SHUT_RDWR)
        assert await ask() is events.AgentFailed
    tasks.close()
    await tasks.wait_until_idle()


async def test_a_dead_agent_is_reported_at_once_and_killed_only_after_ray_has_said_why(monkeypatch):
    heard, answer = asyncio.Queue(), asyncio.Event()

    class DeadAgent:
        async def submit(self, method, *_):
            if method.__name__ == "heartbeat":
                await answer.wait()
            raise ray.exceptions.OutOfMemoryError("the node ran low on memory")

    tasks, name = TaskOwner(asyncio.get_running_loop(), heard.put_nowait), events.AgentId("n", 1)
    nodes = node_reader.NodeReader(Log())
    calls = actor_calls.ActorCalls("mesh", b"secret", tasks, heard.put_nowait, nodes)
    monkeypatch.setattr(calls, "_start", lambda *_: DeadAgent())
    monkeypatch.setattr(calls, "_stop", lambda _: heard.put_nowait("killed"))
    calls.carry_out(StartAgent(name, "127.0.0.1"))
    assert await heard.get() == events.AgentFailed(name)
    calls.carry_out(StopAgent(name))
    answer.set()
    assert await heard.get() == events.AgentDied(name, " (Ray says: the node ran low on memory)")
    assert await heard.get() == "killed"


async def test_a_members_closed_port_counts_only_once_no_raylet_is_left_to_say_why(monkeypatch):
    heard, dialled = asyncio.Queue(), asyncio.Event()
    raylet = await asyncio.start_server(lambda _, writer: dialled.set() or writer.close(), LOOPBACK)
    monkeypatch.setattr(actor_calls, "_CAUSE_SECONDS", 3600)
    nodes = node_reader.NodeReader(Log())
    nodes.raylet_ports["n"] = raylet.sockets[0].getsockname()[1]
    tasks = TaskOwner(asyncio.get_running_loop(), heard.put_nowait)
    calls = actor_calls.ActorCalls("mesh", b"secret", tasks, heard.put_nowait, nodes)
    calls._reached.add(LOOPBACK)
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        calls.carry_out(CheckPort(Address("m", *closed.getsockname(), "group"), "n"))
        for _ in range(2):
            await dialled.wait()
            dialled.clear()
        assert heard.empty()
        raylet.close()
        assert await heard.get() == events.MemberEnded("m")
