"""Where the user's code is in a process, and how that is shown."""

import asyncio
import gc
import linecache
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from raymesh._status import plain

NO_ANSWER = "doesn't answer, so it holds the GIL or is frozen"
MEMBER_THREAD = "raymesh-member"
"""The thread on which a member runs plain calls."""
_TASK = "a task"
_FRAMES_IN_A_LINE = 6

_RAYMESH = Path(__file__).parents[1]
_OURS = (f"{_RAYMESH}{os.sep}_", f"{_RAYMESH / 'transport'}{os.sep}")
_STANDARD = (f"{Path(threading.__file__).parent}{os.sep}", "<frozen ")
_RUNTIMES = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("ray", "anyio", "uvloop"))


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str
    source: str


class Stack(NamedTuple):
    owner: str
    """The name of its thread, or that it is a task."""
    frames: tuple[StackFrame, ...]
    """The innermost is last."""


Stacks = tuple[Stack, ...]
"""Those of one process. Threads and tasks that run none of the user's code are left out."""


def capture(loop: asyncio.AbstractEventLoop, *, with_source: bool) -> Stacks:
    """Runs on any thread. The first stack is that of the member's call, if it has one."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    found = [
        (names.get(ident, "a native thread"), list(_callers(frame))[::-1])
        for ident, frame in sys._current_frames().items()  # noqa: SLF001
        if ident != threading.get_ident()
    ]
    found += [(_TASK, list(_awaited(task.get_coro()))) for task in asyncio.all_tasks(loop)]
    stacks = {Stack(owner, _users_part(frames, with_source)) for owner, frames in found}
    shown = [stack for stack in stacks if stack.frames]
    return tuple(sorted(shown, key=lambda s: (s.owner != MEMBER_THREAD, s.owner != _TASK, s)))


def is_in_raymesh(frame: StackFrame) -> bool:
    return frame.file.startswith(_OURS)


def in_one_line(stacks: Stacks | None) -> str:
    """What a process is doing, to follow its name. `None` stands for one that hasn't answered."""
    if stacks is None:
        return NO_ANSWER
    if not stacks:
        return "runs none of your code"
    return f"is at {place_of(stacks[0])}"


def place_of(stack: Stack) -> str:
    """The outermost frames are the user's own, so a deep stack loses its middle."""
    places = [f"{Path(each.file).name}:{each.line} in {each.function}" for each in stack.frames]
    if len(places) > _FRAMES_IN_A_LINE:
        half = _FRAMES_IN_A_LINE // 2
        places[half:-half] = ["..."]
    return plain(" > ".join(places))


def in_full(stacks: Stacks) -> Iterator[str]:
    for stack in stacks:
        owner = "its call" if stack.owner == MEMBER_THREAD else stack.owner
        yield f"  {plain(owner)}:"
        for frame in stack.frames:
            yield f'    File "{plain(frame.file)}", line {frame.line}, in {plain(frame.function)}'
            if frame.source:
                yield f"      {plain(frame.source)}"


def ranks_by_place(places: Mapping[int, str]) -> str:
    """`places` maps each rank to a phrase that follows its name."""
    ranks: dict[str, list[int]] = {}
    for rank, place in sorted(places.items()):
        ranks.setdefault(place, []).append(rank)
    return "; ".join(
        f"{name_ranks(alike)} {place}"
        if len(alike) == 1
        else f"each of {name_ranks(alike)} {place}"
        for place, alike in ranks.items()
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {named}" if len(ordered) == 1 else f"ranks {named}"


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _awaited(coroutine: Any) -> Iterator[FrameType]:
    """A task that is running shows in its thread's stack instead."""
    if getattr(coroutine, "cr_running", False):
        return
    while coroutine is not None:
        if (frame := getattr(coroutine, "cr_frame", None)) is not None:  # Cython's have none.
            yield frame
        coroutine = getattr(coroutine, "cr_await", None)
        if type(coroutine).__name__ == "coroutine_wrapper":  # Ray awaits a call through one.
            (coroutine,) = gc.get_referents(coroutine)


def _users_part(frames: Sequence[FrameType], with_source: bool) -> tuple[StackFrame, ...]:
    """From the user's first frame on. A call of raymesh ends it, as its insides differ by rank."""
    files = [frame.f_code.co_filename for frame in frames]
    users = [index for index, file in enumerate(files) if _is_users(file)]
    if not users:
        return ()
    ours = (index for index in range(users[-1], len(files)) if files[index].startswith(_OURS))
    end = next(ours, len(files)) + 1
    return tuple(_describe(frame, with_source) for frame in frames[users[0] : end])


def _is_users(file: str) -> bool:
    """The libraries that the user calls count as the user's, but not those that run a member."""
    if f"-packages{os.sep}" not in file and file.startswith(_STANDARD):
        return False
    is_cython = file.endswith((".pyx", ".pxi"))
    return not (is_cython or file.startswith(_OURS) or any(each in file for each in _RUNTIMES))


def _describe(frame: FrameType, with_source: bool) -> StackFrame:
    file = frame.f_code.co_filename
    line = frame.f_lineno or 0
    source = linecache.getline(file, line).strip() if with_source else ""
    return StackFrame(file, line, frame.f_code.co_name, source)
