"""Guests beside real members. test_guests.py has the rest."""

import numpy
import pytest
import ray
from waiting import WAIT, until

import raymesh
from raymesh import ConfigError, RaymeshError

LARGE = 2_000_000


class Engine:
    def load(self, ticket):
        into = numpy.zeros(LARGE)
        with raymesh.join(ticket, rank=1) as me:
            version = me.fetch("for guests", into=into, together=True).result(WAIT).version
            me.put("from guests", (version, into.min()))
            return me.all_gather("actor").result(WAIT)


def test_a_users_actor_and_the_driver_are_guests_of_one_group(mesh):
    def publish(_):
        return raymesh.context().publish("for guests", numpy.full(LARGE, 3.0))

    def routes():
        found = mesh.status().result(WAIT).routes
        return [each for each in found if each.target == "engine[0]" and each.bytes_moved > LARGE]

    ticket = mesh.invite("engine", size=2)
    actor = ray.remote(num_cpus=0)(Engine).remote()
    loading = actor.load.remote(ticket)
    with mesh.spawn(object, scale=1).result(WAIT) as group, raymesh.join(ticket) as me:
        (version,) = group.call(publish).result(WAIT)
        assert me.fetch("for guests", together=True).result(WAIT).value.min() == 3
        assert [each.transport for each in until(routes)] == ["shm"]
        status = mesh.status().result(WAIT)
        (shown,) = [each for each in status.groups if each.guests]
        assert [(each.rank, each.state) for each in shown.members] == [(0, "alive"), (1, "alive")]
        assert "Guests group generation" in " ".join(str(status).split())
        assert me.all_gather("driver").result(WAIT) == ray.get(loading) == ["driver", "actor"]
        taking = group.call(lambda _: raymesh.context().take("from guests"))
        assert taking.result(WAIT) == [(version, 3)]  # It has outlived the guest that put it.
    ray.kill(actor)


def test_a_ticket_lasts_until_its_mesh_closes(mesh):
    with raymesh.start() as own:
        ticket = own.invite("visitors")
        assert own.invite("visitors") == ticket
        for name, size, problem in [
            ("visitors", 2, "was invited with size=1"),
            ("other", 0, "whole number"),
            ("other", 1.0, "whole number"),
            (None, 1, "non-empty string"),
        ]:
            with pytest.raises(ConfigError, match=problem):
                own.invite(name, size=size)
        with pytest.raises(ConfigError, match="already has a group named 'visitors'"):
            own.spawn(object, scale=1, name="visitors").result(WAIT)
        waiting = raymesh.join(ticket).fetch("never")
    assert isinstance(waiting.exception(WAIT), RaymeshError) and "mesh" in str(waiting.exception())
    with pytest.raises(ConfigError, match="expired"):
        raymesh.join(ticket)
