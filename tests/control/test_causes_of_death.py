"""Whatever reports a death gives the cause that Ray gave."""

import signal

import pytest
import ray
from ray import exceptions
from ray.core.generated.common_pb2 import ActorDiedErrorContext
from waiting import WAIT, until

import raymesh
from raymesh._messages.deaths import coordinator_error, is_death, why_ended

LOW_MEMORY = exceptions.OutOfMemoryError(
    "1 worker(s) were killed due to the node running low on memory.\nOOM kill reason: 9 > 8\n"
    "Object store memory usage: [...]\nTop 10 memory users: 7 python train.py --token abc"
)
LOW_MEMORY_CAUSE = (
    "1 worker(s) were killed due to the node running low on memory. OOM kill reason: 9 > 8"
)


def died(message):
    context = ActorDiedErrorContext(
        error_message=message, class_name="Host", actor_id=bytes(16), pid=7, name="member"
    )
    return exceptions.ActorDiedError(context)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (LOW_MEMORY, LOW_MEMORY_CAUSE),
        (exceptions.NodeDiedError("its node died."), "its node died"),
        (died("Its node has died.\n\tit was preempted"), "Its node has died. it was preempted"),
        (
            died(
                "The actor is dead because its worker process has died. Worker exit type: "
                "SYSTEM_ERROR Worker exit detail: End of file. Some common causes include: memory"
            ),
            "End of file",
        ),
    ],
)
def test_rays_cause_is_kept_without_its_ids_guesses_and_tables(error, cause):
    assert is_death(error)
    assert why_ended(error) == f"its process ended (Ray says: {cause})"
    assert f"with it (Ray says: {cause}). " in str(coordinator_error("mesh", error))


@pytest.mark.parametrize(
    "error", [exceptions.ActorDiedError(), exceptions.ActorUnavailableError("no socket", None)]
)
def test_no_cause_is_made_up(error):
    assert why_ended(error) == "its process ended"


def test_a_method_that_raises_anothers_death_hasnt_died():
    assert not is_death(exceptions.RayTaskError("f", "", LOW_MEMORY).as_instanceof_cause())


class Victim:
    def be_killed(self):
        ray.kill(ray.get_runtime_context().current_actor)
        signal.pause()


def test_a_members_call_and_the_status_give_rays_cause(mesh):
    group = mesh.spawn(Victim, scale=1).result(WAIT)
    try:
        for _ in range(2):
            with pytest.raises(raymesh.MemberLostError, match=r"Ray says: .*`ray\.kill`"):
                group.call(Victim.be_killed).result(WAIT)
        until(lambda: any("`ray.kill`" in d.reason for d in mesh.status().result(WAIT).decisions))
    finally:
        group.close()
