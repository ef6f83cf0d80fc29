"""The Ray actor that holds one instance of the user's class."""

import asyncio
import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray
from ray.cloudpickle import CloudPickler

from raymesh import _messages as messages
from raymesh._accelerators import read_binding
from raymesh._client.client import Client
from raymesh._client.departure import Departure
from raymesh._collector import collector_paused
from raymesh._commits import orders
from raymesh._commits.service import CommitService
from raymesh._event_loop import forbid_blocking, run_forever
from raymesh._group.roster import Roster
from raymesh._group.stacks import Stacks, capture
from raymesh._link import Access
from raymesh._member import context, main_thread, payloads
from raymesh._member.attempt import RunInstance
from raymesh._member.call_protocol import StartCall
from raymesh._member.call_runner import CallRunner
from raymesh._member.call_server import CallServer
from raymesh._member.callee import declare_lost
from raymesh._member.caller import Caller
from raymesh._member.courier import Courier
from raymesh._member.metrics import report_metrics
from raymesh._member.run_service import RunService
from raymesh._member.state import MemberState
from raymesh._member.threads import follow_calls_into_threads
from raymesh._memory.shared import memory_domain
from raymesh._messages import Failure, commits
from raymesh._messages.api import MemberApi
from raymesh._messages.liveness import keep_ray_from_children
from raymesh.errors import RaymeshError
from raymesh.transport._interface import Host, Transport
from raymesh.transport._net.address import Address
from raymesh.transport._registry import register

F = TypeVar("F", bound=Callable[..., Any])

CONTROL = "control"
"""The methods that Ray runs on a thread of their own, whatever blocks the member's loop."""


def _control_method(method: F) -> F:
    """Keeps the signature, which Ray's decorator hides from mypy."""
    return cast(F, ray.method(concurrency_group=CONTROL)(method))


class MemberProcess:
    def __new__(cls, *_arguments: object) -> "MemberProcess":
        main_thread.listen()  # Ray runs no other part of an async actor on the main thread.
        return super().__new__(cls)

    def __init__(self, address: Address) -> None:
        self._address = address._replace(host=ray.util.get_node_ip_address())
        self._departure: Departure | None = None
        self._until_unpickled = contextlib.ExitStack()

    def __repr__(self) -> str:
        return f"{self._address.group}/{self._address.id[:6]}"

    async def open(
        self,
        access: Access,
        lease: str,
        slot: messages.Slot,
        backends: Sequence[type[Transport]],
    ) -> messages.MemberFacts:
        """Start listening and join the mesh. No user code has run yet."""
        forbid_blocking()
        keep_ray_from_children()
        _outlive_exits()
        follow_calls_into_threads()
        self._until_unpickled.enter_context(collector_paused())
        for backend in backends:
            register(backend)
        runtime = ray.get_runtime_context()
        binding = read_binding(runtime.get_accelerator_ids(), os.environ, slot.node_resources)
        gpu = f"{memory_domain() or slot.node_id}:{binding.ids[0]}" if binding.ids else None
        host = Host(self._address.host, binding.device_type, gpu)
        client = self._client = await Client.open(access, self._address, host, CloudPickler)
        self._commits = CommitService(client.publishing.state, CloudPickler)
        for kind in orders.Order.__subclasses__():
            client.service_endpoint.answer(kind, lambda _, order: self._commits.carry_out(order))
        self._calls = CallRunner(client.endpoint)
        courier = Courier(client.service_endpoint, client.publishing)
        self._server = CallServer(courier, self._calls, client.endpoint)
        Caller(access.mesh, courier)
        client.membership.find_scope = self._calls.find_scope
        client.on_loss = _fail_calls_to_lost
        service_port = client.service_endpoint.local.address.port
        self._facts = messages.MemberFacts(
            access.mesh, client.address, slot.node_id, os.getpid(), binding, service_port
        )
        handle = pickle.dumps(runtime.current_actor)
        arrival = messages.MemberArrival(lease, slot.id, self._facts, handle)
        client.note_loss(await client.link.request(arrival))
        client.link.ended.add_done_callback(lambda _: _exit_soon())
        client.endpoint.tasks.start(report_metrics(client, access.mesh))
        return self._facts

    async def construct(self, roster: Roster, constructor: Any) -> Failure | None:
        self._state = MemberState(
            self._facts,
            self._client,
            roster,
            self._calls.spoil_running,
            has_one_gpu=ray.get_runtime_context().get_assigned_resources().get("GPU") == 1,
        )
        context.current = context.Context(self._state)
        instance = await self._calls.on_thread(lambda: [self._make_instance(constructor)])
        if isinstance(instance, Failure):
            return instance
        (self._server.instance,) = instance
        if isinstance(self._server.instance, RunInstance):
            self._run = RunService(self._state, self._server.instance, self._commits)
        self._client.link.declare(messages.MemberReady())
        return None

    async def enter_generation(self, roster: Roster) -> None:
        self._state.enter_generation(roster)
        free = self._calls.is_thread_free
        entered = self._calls.on_thread(self._state.process_group.enter_generation)
        if free and isinstance(failure := await entered, Failure):
            raise failure.error

    async def call(self, request: list[Any]) -> Any:
        return await self._server.run(StartCall(*request), None)

    @_control_method
    async def cancel(self, caller: str, number: int) -> None:
        self._calls.cancel(caller, number)

    @_control_method
    async def collect(self, caller: str, number: int) -> Any:
        return self._server.collect(caller, number)

    @_control_method
    async def may_continue(self, error: RaymeshError) -> bool:
        """After a failure: whether its calls may go on, since none can be stuck on the others."""
        self._calls.interrupt_plain(error, group_only=True)
        self._state.process_group.free_kernels()  # They may block the loop of `wait_until_free`.
        return not self._state.may_wait_on_others()

    @_control_method
    async def depart(self, heir: Address | None, whole_group: bool) -> messages.DepartureStage:
        self._calls.is_leaving = True
        self._departure = self._departure or Departure(self._client)
        return await self._departure.advance(heir, whole_group=whole_group)

    async def wait_until_free(self, error: RaymeshError) -> None:
        """After a failure: returns once the plain thread is free, which shows it isn't stuck."""
        self._calls.interrupt_plain(error)
        group = self._state.process_group
        in_run = self._state.attempt is not None
        # A run goes back to its last commit, so it needs no kernel to finish.
        group.free_kernels(at_once=in_run)
        await self._calls.on_thread(lambda: group.stop(after_failure=True, in_run=in_run))

    @_control_method
    async def answer(self, question: commits.RunQuestion[Any]) -> Any:
        return await self._client.service_endpoint.tasks.launch(self._run.answer(question))

    @_control_method
    async def ping(self) -> None:
        pass

    @_control_method
    async def stacks(self, *, with_source: bool) -> Stacks:
        return capture(self._client.endpoint.loop, with_source=with_source)

    async def hold(self) -> None:
        """Never returns, so that its failure tells of this member's death."""
        await asyncio.Event().wait()

    def _make_instance(self, constructor: Any) -> Any:
        asyncio.set_event_loop(self._client.endpoint.loop)
        with main_thread.signals_allowed(lambda: self._calls.in_plain_call):
            cls, args, kwargs = payloads.unpack(constructor)
            self._until_unpickled.close()
            main_thread.choose_event_loop(cls)
            return cls(*args, **kwargs)


if TYPE_CHECKING:
    _checked: type[MemberApi] = MemberProcess


def _fail_calls_to_lost(loss: messages.Loss) -> None:
    for member_id, reason in loss.reasons.items():
        declare_lost(member_id, reason, planned=loss.planned)


def _exit_soon() -> None:
    """The mesh has given this member up, or is gone. Ray's kill usually comes first."""
    timer = threading.Timer(2, os._exit, [1])
    timer.daemon = True
    timer.start()


def _outlive_exits() -> None:
    """`sys.exit` in any task ends the thread on which Ray runs the loop. Another takes over."""
    loop, rays_thread = asyncio.get_running_loop(), threading.current_thread()

    def take_over() -> None:
        rays_thread.join()
        run_forever(loop)

    threading.Thread(target=take_over, name="raymesh-loop", daemon=True).start()
