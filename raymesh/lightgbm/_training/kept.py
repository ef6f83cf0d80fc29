"""What a member keeps from one fit to the next. Its process serves one set of data at a time."""

from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from raymesh.lightgbm._data.blocks import RowBlock
from raymesh.lightgbm._engine.c_api import NativeDataset


@dataclass
class BinnedRows:
    key: Hashable = None
    """All that shapes the bins, and names this rank's rows. `None` until the bins are made."""
    bins: NativeDataset | None = None
    features: list[int] = field(default_factory=list)
    """Those that have bins."""
    filter_sizes: tuple[float, float] = (0, 0)
    """The range of `filter_size` that is known to leave exactly those."""
    datasets: dict[int, NativeDataset] = field(default_factory=dict)
    """By shard."""
    stack: ExitStack = field(default_factory=ExitStack)


class KeptData:
    def __init__(self) -> None:
        self.binned = BinnedRows()
        self.checked_share: Hashable = None
        """The share whose blocks are known to hold the rows that `prepare` found."""
        self._pool: tuple[int, Executor] | None = None
        self._share: Hashable = None
        self._blocks: dict[str | None, list[RowBlock]] = {}

    def blocks(
        self, share: Hashable, name: str | None, read: Callable[[], list[RowBlock]]
    ) -> list[RowBlock]:
        """`share` names the data and this rank's part of it, and `name` a validation set."""
        if share != self._share:
            self.forget()
            self._share = share
        if name not in self._blocks:
            self._blocks[name] = read()
        return list(self._blocks[name])

    def threads(self, count: int) -> Executor:
        """Kept too, since each new thread would take a heap of its own."""
        if self._pool is None or self._pool[0] != count:
            self._pool = count, ThreadPoolExecutor(count)
        return self._pool[1]

    def forget_bins(self) -> None:
        self.binned.stack.close()
        self.binned = BinnedRows()

    def forget(self) -> None:
        self.forget_bins()
        self._blocks.clear()
        self.checked_share = None


kept = KeptData()
