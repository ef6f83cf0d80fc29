"""The parts of the coordinator's shell that need no cluster."""

import asyncio

import pytest
import ray

from raymesh._control import agent, node_reader
from raymesh._control.core.instructions import CloseMailbox, OpenMailbox, Post, PostToAll
from raymesh._control.mailboxes import Mailboxes
from raymesh._log import Log
from raymesh._messages import Loss, SlotOffer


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
    entry = {"NodeID": "node", "Alive": True, "Resources": {}, "NodeManagerAddress": "here"}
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
