"""Parts move off members whose nodes are about to go."""

import numpy
import pytest
from local_mesh import publish_together
from waiting import WAIT, until

from raymesh import MemberLostError, Slice, TransportError
from raymesh._publishing import publisher

HALF = 2**18
WHOLE = numpy.arange(2 * HALF)


def publish(ranks, offset=0):
    halves = [Slice(WHOLE[at : at + HALF] + offset, (at,), WHOLE.shape) for at in (0, HALF)]
    return publish_together(ranks, "w", halves)


@pytest.mark.parametrize("host", ["a", "b"])
@pytest.mark.parametrize("planned", [True, False])
def test_the_newest_version_is_whole_without_the_leaver(local_mesh, host, planned):
    ranks, (reader,) = local_mesh.group("a", host), local_mesh.group("c")
    publish(ranks)
    local_mesh.run(lambda: local_mesh.directory.evacuate([ranks[1].id]))
    until(lambda: len(ranks[0].segments()) == 2)
    publish(ranks, 5)
    local_mesh.hand_over(ranks[1])
    with pytest.raises(TransportError, match="leaving its node"):
        ranks[1].publish("w", WHOLE).result(WAIT)
    local_mesh.lose(ranks[1], shrinking=planned)
    for me in (reader, ranks[0]):
        got = me.fetch("w").result(WAIT)
        assert got.version == 2 and (got.value == WHOLE + 5).all()
    reader.service.unpublish("w").result(WAIT)
    until(lambda: not ranks[0].segments())


def test_a_reader_takes_over_if_the_whole_group_leaves_and_hands_on_in_turn(local_mesh):
    (alone,), (first, second, late) = local_mesh.group("a"), local_mesh.group(*"bcd")
    alone.publish("w", WHOLE).result(WAIT)
    for leaver, reader in ((alone, first), (first, second)):
        reader.fetch("w").result(WAIT)
        until(lambda reader=reader: reader.id in local_mesh.directory._keys["w"].readers)
        local_mesh.hand_over(leaver)
        local_mesh.lose(leaver, shrinking=True)
    waiting = late.fetch("w", min_version=2)
    assert (late.fetch("w").result(WAIT).value == WHOLE).all()
    second.publish("w", 2).result(WAIT)
    assert waiting.result(WAIT).value == 2


def test_a_reader_stands_in_only_until_the_group_has_a_replacement(local_mesh):
    (leaver,), (reader, late) = local_mesh.group("a"), local_mesh.group("b", "c")
    leaver.publish("w", WHOLE).result(WAIT)
    reader.fetch("w").result(WAIT)
    until(lambda: local_mesh.directory._keys["w"].readers)
    local_mesh.hand_over(leaver)
    local_mesh.lose(leaver, shrinking=True)
    (replacement,) = local_mesh.group("d", name=leaver.address.group)
    until(
        lambda: (
            replacement.id in local_mesh.run(lambda: [*local_mesh.directory.report()])[0].holders
        )
    )
    local_mesh.lose(reader)
    assert (late.fetch("w").result(WAIT).value == WHOLE).all()


def test_the_leaver_serves_again_if_its_successor_dies_first(local_mesh):
    (leaver, successor), (reader,) = local_mesh.group("a", "b"), local_mesh.group("c")
    leaver.publish("w", WHOLE).result(WAIT)
    local_mesh.hand_over(leaver)
    local_mesh.lose(successor)
    assert (reader.fetch("w").result(WAIT).value == WHOLE).all()


def test_a_reader_takes_over_if_the_groups_own_member_cant(local_mesh, monkeypatch):
    (leaver, other), (reader,) = local_mesh.group("a", "b"), local_mesh.group("c")
    monkeypatch.setattr(other.service.state.store, "allocate", lambda *_: bytearray(2**62))
    leaver.publish("w", {"w": WHOLE}).result(WAIT)
    reader.fetch("w", into={}, partial=True).result(WAIT)
    until(lambda: local_mesh.directory._keys["w"].readers)
    local_mesh.hand_over(leaver)
    local_mesh.lose(leaver, shrinking=True)
    assert (reader.fetch("w").result(WAIT).value["w"] == WHOLE).all()


def test_a_copy_that_fails_holds_nobody_up_and_readers_hear_of_the_loss(
    local_mesh, monkeypatch, caplog
):
    async def fail(*_):
        raise TransportError("no room")

    monkeypatch.setattr(publisher, "copy_part", fail)
    leaver, other = local_mesh.group("a", "b")
    leaver.publish("w", WHOLE).result(WAIT)
    local_mesh.hand_over(leaver)
    assert "no room" in caplog.text
    until(lambda: not other.segments())
    local_mesh.lose(leaver, shrinking=True)
    with pytest.raises(MemberLostError, match="published version 1"):
        other.fetch("w").result(WAIT)
