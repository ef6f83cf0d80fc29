"""Carries out the core's instructions about blocks, as calls to Ray's placement groups."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import ray
from ray.exceptions import RayError

from raymesh._control.core import events, instructions
from raymesh._control.group_names import GroupName, groups_of, remove_groups
from raymesh._future import FINISHED, Future, until_ended
from raymesh._link import Access
from raymesh._scaling.demand import PlacementRequest
from raymesh._tasks import TaskOwner

_RESERVING_SECONDS = 2.0


class PlacementGroups:
    def __init__(
        self,
        access: Access,
        shared: bool,
        tasks: TaskOwner,
        report: Callable[[events.CoreEvent], None],
    ) -> None:
        self._mesh, self._coordinator = access.mesh, access.coordinator.id
        # Ray would remove those of a detached actor at its death, even if it starts it again.
        self._lifetime = "detached" if shared else None
        self._tasks, self._report = tasks, report
        self._thread = futures.ThreadPoolExecutor(1, "raymesh-placement")  # One keeps the order.
        self._groups: dict[str, tuple[futures.Future[Any], Future[None]]] = {}
        self._removals: set[Future[None]] = set()

    def carry_out(self, instruction: instructions.BlockInstruction) -> None:
        match instruction:
            case instructions.FindBlocks():
                self._keep_track(self._tasks.start(self._find()))
            case instructions.CreateBlock(block, request, driver):
                name = GroupName(self._mesh, self._coordinator, driver, block)
                created = self._thread.submit(_create, request, name, self._lifetime)
                self._groups[block] = created, self._tasks.start(self._place(block, created))
            case instructions.LocateBlock(block):
                self._tasks.start(self._locate(block, self._groups[block][0].result()))
            case instructions.RemoveBlock(block):
                created, placing = self._groups.pop(block)
                created.cancel()
                removing = self._thread.submit(_remove, created, is_pending=placing.cancel())
                self._keep_track(self._tasks.start(self._remove(block, removing)))

    def remove_leftovers(self) -> None:
        """An earlier mesh of this name may have been killed along with its drivers."""
        self._thread.submit(remove_groups, self._mesh)

    async def until_removed(self) -> None:
        """Ray keeps the placement groups of a killed actor for as long as its job lives."""
        while self._removals:
            await until_ended(list(self._removals))

    def _keep_track(self, removal: Future[None]) -> None:
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    async def _find(self) -> None:
        found = []
        listing = self._thread.submit(lambda: list(groups_of(self._mesh)))
        for name, group, row in await asyncio.wrap_future(listing):
            created: futures.Future[Any] = futures.Future()
            created.set_result(group)
            if name.coordinator != self._coordinator:
                self._thread.submit(_remove, created, is_pending=True)
                continue
            placed = events.BlockPlaced(name.block, group, _nodes_in(row))
            self._groups[name.block] = created, FINISHED if all(placed.nodes) else Future()
            bundle = tuple(row["bundles"][0].items())
            request = PlacementRequest(len(row["bundles"]), bundle, row["strategy"], ())
            found.append(events.FoundBlock(name.driver, placed, request))
        self._report(events.BlocksFound(found))

    async def _place(self, block: str, created: futures.Future[Any]) -> None:
        try:
            group = await asyncio.wrap_future(created)
            try:
                await group.ready()
            except RayError:
                return self._report(events.BlockRemoved(block))
        except Exception as error:  # What goes wrong for one lease ends it, and not the mesh.
            return self._report(events.BlockRefused(block, f"{type(error).__name__}: {error}"))
        while not await self._locate(block, group):
            await asyncio.sleep(1)

    async def _locate(self, block: str, group: Any) -> bool:
        """Returns whether Ray has answered."""
        with contextlib.suppress(RayError):
            table = await asyncio.to_thread(ray.util.placement_group_table, group)
            if table.get("state", "REMOVED") == "REMOVED":
                if block in self._groups:
                    self._report(events.BlockRemoved(block))
            else:
                self._report(events.BlockPlaced(block, group, _nodes_in(table)))
            return True
        return False

    async def _remove(self, block: str, removed: futures.Future[None]) -> None:
        with contextlib.suppress(RayError):  # Ray goes on with a removal that has timed out.
            await asyncio.wrap_future(removed)
        self._report(events.BlockRemoved(block))


def _nodes_in(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple(node for _, node in sorted(row["bundles_to_node_id"].items()))


def _create(request: PlacementRequest, name: GroupName, lifetime: str | None) -> Any:
    selectors = [dict(request.selector)] * request.members if request.selector else []
    return ray.util.placement_group(
        [dict(request.bundle)] * request.members,
        request.strategy,
        name=str(name),
        lifetime=lifetime,
        bundle_label_selector=selectors or None,
    )


def _remove(created: futures.Future[Any], *, is_pending: bool) -> None:
    if created.cancelled() or created.exception() is not None:
        return
    # Ray leaks the resources of a group that is removed while a node is reserving them.
    deadline = time.monotonic() + _RESERVING_SECONDS
    while is_pending and _is_being_reserved(created.result()) and time.monotonic() < deadline:
        time.sleep(0.002)
    ray.util.remove_placement_group(created.result())


def _is_being_reserved(group: Any) -> bool:
    """Ray shows this only for its first attempt at a group."""
    table = ray.util.placement_group_table(group)
    if table.get("state") != "PENDING":
        return bool(table.get("state") == "PREPARED")
    stats = table["stats"]
    return bool(stats["scheduling_state"] == "QUEUED" and stats["scheduling_attempt"])
