"""A holder's side of commits. It runs on the service loop, which the user's code can't block."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from raymesh._checkpoints.marker import Marker
from raymesh._collector import collector_paused
from raymesh._commits import dcp_metadata, orders
from raymesh._commits.describing import Described, Describer
from raymesh._commits.held_parts import HeldParts
from raymesh._commits.loading import restore_pickled
from raymesh._commits.memory import KEY, CommitMemory
from raymesh._commits.orders import CommitPart, Damage, HeldCommit, Order
from raymesh._commits.part_files import DamagedPart, read_index, read_items, write_part
from raymesh._commits.rank_view import RankView
from raymesh._commits.restoring import CommitReader
from raymesh._event_loop import on_loop
from raymesh._future import Future, all_of, finish
from raymesh._group.roster import Position
from raymesh._memory.addresses import bare_view
from raymesh._memory.segments import BorrowedSegment, Segment
from raymesh._memory.threads import copying_threads
from raymesh._publishing.copying import copy_part, nearest, open_part
from raymesh._publishing.plan_cache import Outdated
from raymesh._publishing.protocol import Holding
from raymesh._publishing.state import PublishingState
from raymesh._tasks import in_thread
from raymesh._values.capture import fill_snapshot, plan_snapshot
from raymesh._values.split import splitter
from raymesh.errors import ConfigError, MemberLostError, RaymeshError, TransportError

T = TypeVar("T")


class CommitService:
    def __init__(self, state: PublishingState, pickler: Any, key: str = KEY) -> None:
        """A driver has a service for each of its runs, each with its own `key` in the store."""
        self._state = state
        self._split = splitter(pickler, numbered=True, compact=True)
        self.describe = Describer(self._split)
        self._memory = CommitMemory(state.store, key)
        self._on_disk_writer: dict[Future[None], int] = {}
        """Each ends when a snapshot of that commit has been read for its file."""

    def spares_written(self) -> Future[None]:
        """Until then, a snapshot would need more memory, as the disk still reads an older one."""
        writes = self._on_disk_writer.copy().items()
        return all_of([each for each, commit in writes if commit != self._memory.kept])

    def take(
        self,
        described: Described,
        absent: frozenset[int],
        copiers: int,
        commit: Callable[[], int | None],
    ) -> Holding | None:
        """`copiers` is how many processes on this host take a snapshot now.

        `commit` is asked afterwards which commit the snapshot is for, if any.
        """
        plan = plan_snapshot(described.packed, described.layout._replace(absent=absent))
        with self._memory.filling(None, plan.size) as snapshot:
            fill_snapshot(snapshot.segment, described.packed, plan, copying_threads(copiers))
            if (number := commit()) is None:
                return None
            self._memory.assign(snapshot, number)
        return self._state.holding(snapshot)

    def hold(self, commit: int, data: bytes) -> Holding:
        """Keeps a small snapshot that has come in a report."""
        with self._memory.filling(commit, len(data)) as snapshot:
            for step in snapshot.segment.allocation_steps(len(data)):
                step()
            bare_view(snapshot.segment.start, len(data))[:] = data
        return self._state.holding(snapshot)

    def restore(
        self,
        commit: HeldCommit | bytes,
        into: Any,
        partial: bool,
        me: Position,
        watch: Callable[[Future[Any]], object],
    ) -> Any:
        """The bytes are those of a checkpoint of format 1 or 2."""
        try:
            if isinstance(commit, bytes):
                return restore_pickled(commit, into, partial, self._split)
            with collector_paused():
                view = RankView(commit.parts, me.rank, me.size)
            parts = HeldParts(self._state, self._memory, commit, watch)
            device_type = self._state.endpoint.local.host.device_type
            threads = copying_threads(me.local_size)
            reader = CommitReader(view, parts, self._split, device_type, threads)
            return reader.restore(into, partial)
        except ConfigError as error:
            raise ConfigError(f"can't restore the last commit: {error}") from error.__cause__

    def keep_only(self, order: orders.KeepOnly) -> None:
        self._memory.keep_only(order.commit, order.latest)

    def carry_out(self, order: Order[T]) -> Future[T | RaymeshError]:
        """An error comes as the result, and of a plain class."""
        return self._state.tasks.launch(self._answer(order))

    async def _answer(self, order: Order[Any]) -> Any:
        address = self._state.endpoint.local.address
        me = str(address) if address.group else "the driver"
        try:
            match order:
                case orders.CopyPart():
                    return await self._copy(order.commit, order.size, order.sources)
                case orders.HoldPart():
                    return await self._hold(order)
                case orders.BringPart() if nearest(self._state, order.holdings):
                    return None
                case orders.BringPart():
                    return await self._copy(order.commit, order.size, order.holdings)
                case orders.PrepareToWrite():
                    return await in_thread(lambda: _prepare_to_write(order))
                case orders.WritePart():
                    use = functools.partial(self._for_its_file, order.snapshot)
                    return await in_thread(lambda: write_part(order, use))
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

    async def _copy(self, commit: int, size: int, sources: list[Holding]) -> Holding:
        with self._memory.filling(commit, size) as snapshot:
            await copy_part(self._state, KEY, sources, size, snapshot.segment)
        return self._state.holding(snapshot)

    async def _hold(self, order: orders.HoldPart) -> Holding:
        """A neighbour can't reuse memory that is open here, and its death doesn't free it."""
        source = nearest(self._state, order.sources)
        if source is None:
            return await self._copy(order.commit, order.size, order.sources)
        with contextlib.ExitStack() as until:
            opened = await open_part(self._state, source, order.size, until)
            give_back = functools.partial(on_loop, self._state.endpoint.loop, until.pop_all().close)
        segment = BorrowedSegment(opened.memory, opened.start, order.size, give_back)
        return self._state.holding(self._memory.adopt(order.commit, source.snapshot, segment))

    @contextlib.contextmanager
    def _for_its_file(self, name: str) -> Iterator[Segment]:
        if (snapshot := self._state.store.use(name)) is None:
            raise Outdated
        reading: Future[None] = Future()
        self._on_disk_writer[reading] = snapshot.version
        try:
            yield snapshot.segment
        finally:
            self._state.store.done(snapshot)
            del self._on_disk_writer[reading]
            finish(reading, None)

    def _load(self, order: orders.LoadPart) -> tuple[CommitPart, Holding] | Damage:
        try:
            stored = read_index(order.folder, order.file)
            with self._memory.filling(order.commit, stored.part.size) as snapshot:
                read_items(stored, stored.items, snapshot.segment)
        except (FileNotFoundError, PermissionError) as error:  # The driver has just seen it.
            raise ConfigError(
                "a sharded checkpoint must lie where the driver and all nodes can read it, "
                f"and its node can't: {error}"
            ) from None
        except DamagedPart as error:
            return Damage(str(error))
        except OSError as error:
            if error.errno == errno.EIO:
                return Damage(str(error))
            # Storage that is out of reach is no reason to go back to an older checkpoint.
            raise ConfigError(f"the checkpoint {order.folder} can't be read: {error}") from None
        return stored.part, self._state.holding(snapshot)


def refuse_unless_shared(marker: Marker) -> None:
    if problem := marker.problem():
        raise ConfigError(
            "a sharded state needs a checkpoint_dir that the driver and all nodes share, and on "
            f"this node {problem}. Mount it there too, give a URI, or leave checkpoint_dir out"
        )


def _prepare_to_write(order: orders.PrepareToWrite) -> None:
    refuse_unless_shared(order.marker)
    dcp_metadata.import_dcp()
