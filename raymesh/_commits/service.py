"""A member's side of commits. It runs on publishing's loop, which the user's code can't block."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from raymesh._collector import collector_paused
from raymesh._commits import dcp_metadata, orders
from raymesh._commits.memory import KEY, CommitMemory
from raymesh._commits.orders import CommitPart, Damage, Order, ShardedState
from raymesh._commits.part_files import DamagedPart, read_part, write_part
from raymesh._commits.parts import describe_part
from raymesh._commits.restoring import Restorer, restore_unsharded
from raymesh._future import Future, all_of, finish
from raymesh._memory.segments import Segment
from raymesh._memory.threads import copying_threads
from raymesh._publishing.copying import copy_part
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import Holding
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.capture import fill_snapshot, plan_snapshot
from raymesh._values.layout import Layout
from raymesh._values.packed import PackedValue
from raymesh._values.split import splitter
from raymesh._values.stored_state import StoredState, load_state, with_plain_leaves
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError

T = TypeVar("T")


class DescribedState(NamedTuple):
    part: CommitPart
    layout: Layout
    packed: PackedValue


class CommitService:
    def __init__(self, state: PublishingState, pickler: Any) -> None:
        self._state = state
        self._pickler = pickler
        self._split = splitter(pickler, numbered=True)
        self._memory = CommitMemory(state.store)
        self._restorer = Restorer(state, self._memory)
        self._on_disk_writer: dict[Future[None], int] = {}
        """Each ends when a snapshot of that commit has been read for its file."""

    def describe(self, state: Any, *, only_pieces: bool = False) -> DescribedState | None:
        """With `only_pieces`, a state that has none gives `None`."""
        with collector_paused():
            packed = self._split(state)
            if only_pieces and not packed.regions:
                return None
            return DescribedState(*describe_part(packed), packed)

    def check_directory(self, directory: str) -> None:
        """`directory` is one that the driver has just made in `checkpoint_dir`."""
        if not os.access(directory, os.W_OK | os.X_OK):
            problem = "can't write to it" if os.path.isdir(directory) else "doesn't see its files"
            raise ConfigError(
                f"a sharded state needs a checkpoint_dir that the driver and all nodes share, and "
                f"the node {self._state.endpoint.local.address.host} {problem} at "
                f"{os.path.dirname(directory)}. Mount it there too, or leave checkpoint_dir out"
            )
        dcp_metadata.import_dcp()

    def spares_written(self) -> Future[None]:
        """Until then, a snapshot would need more memory, as the disk still reads an older one."""
        writes = self._on_disk_writer.copy().items()
        return all_of([each for each, commit in writes if commit != self._memory.kept])

    def take(self, commit: int, described: DescribedState, local_size: int) -> Holding:
        plan = plan_snapshot(described.packed, described.layout)
        with self._memory.filling(commit, plan.size) as snapshot:
            fill_snapshot(snapshot.segment, described.packed, plan, copying_threads(local_size))
        return self._state.holding(snapshot)

    def restore(
        self,
        commit: ShardedState | StoredState | bytes,
        into: Any,
        partial: bool,
        local_size: int,
        watch: Callable[[Future[Any]], object],
    ) -> Any:
        if into is None and not isinstance(commit, ShardedState):
            return load_state(commit)
        if not isinstance(commit, ShardedState):
            commit = with_plain_leaves(commit, self._pickler)
        threads = copying_threads(local_size)
        try:
            with collector_paused():
                target = None if into is None else self._split(into, filling=True)
            if isinstance(commit, ShardedState):
                return self._restorer.restore(commit, target, partial, threads, watch)
            assert target is not None
            return restore_unsharded(commit, target, partial, threads)
        except ConfigError as error:
            raise ConfigError(f"can't restore the last commit: {error}") from error.__cause__

    def keep_only(self, order: orders.KeepOnly) -> None:
        self._memory.keep_only(order.commit, order.latest)

    def carry_out(self, order: Order[T]) -> Future[T | RaymeshError]:
        """An error comes as the result, and of a plain class."""
        return self._state.tasks.launch(self._answer(order))

    async def _answer(self, order: Order[Any]) -> Any:
        me = self._state.endpoint.local.address
        try:
            match order:
                case orders.CopyPart():
                    with self._memory.filling(order.commit, order.size) as snapshot:
                        target = snapshot.segment
                        await copy_part(self._state, KEY, order.sources, order.size, target)
                    return self._state.holding(snapshot)
                case orders.WritePart():
                    return await in_thread(lambda: self._write(order))
                case orders.WriteMetadata():
                    return await in_thread(lambda: dcp_metadata.write_metadata(order))
                case orders.LoadPart():
                    return await in_thread(lambda: self._load(order))
            raise TypeError(f"a member has no answer to {order!r}")
        except Outdated:
            return TransportError(f"{me} found that a newer commit has replaced this one")
        except MemberLostError as error:
            return MemberLostError(str(error), error.group, error.rank)
        except Exception as error:
            kind = next((k for k in (ConfigError, TransportError) if isinstance(error, k)), None)
            return (kind or RaymeshError)(f"{me}: {error if kind else repr(error)}")

    def _write(self, order: orders.WritePart) -> Any:
        if (snapshot := self._state.store.use(order.snapshot)) is None:
            raise Outdated
        reading: Future[None] = Future()
        self._on_disk_writer[reading] = snapshot.version
        with contextlib.ExitStack() as until:
            until.callback(finish, reading, None)
            until.callback(self._on_disk_writer.pop, reading)
            until.callback(self._state.store.done, snapshot)
            return write_part(order, snapshot.segment, until.close)

    def _load(self, order: orders.LoadPart) -> tuple[CommitPart, Holding] | Damage:
        snapshots = []

        def allocate(size: int) -> Segment:
            snapshots.append(until.enter_context(self._memory.filling(order.commit, size)))
            return snapshots[0].segment

        try:
            with contextlib.ExitStack() as until:
                part = read_part(order.directory, order.file, allocate)
        except (FileNotFoundError, PermissionError) as error:  # The driver has just seen it.
            raise ConfigError(
                "a sharded checkpoint needs a checkpoint_dir that the driver and all nodes share, "
                f"and its node can't read it: {error}"
            ) from None
        except (DamagedPart, OSError) as error:
            return Damage(str(error))
        return part, self._state.holding(snapshots[0])
