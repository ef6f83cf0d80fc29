"""`raymesh.start` and the mesh that it returns."""

import asyncio
import atexit
import inspect
import itertools
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import ray

from raymesh import _fork
from raymesh._driver.group import Group, group_of
from raymesh._driver.kept_members import KeptMembers
from raymesh._driver.loop import driver_tasks
from raymesh._driver.member_actor import MemberSpec
from raymesh._driver.session import Session
from raymesh._driver.stored_call import StoredCall
from raymesh._driver.supervisor import GroupSupervisor
from raymesh._event_loop import refuse_to_block
from raymesh._future import Future
from raymesh._libc import require_linux
from raymesh._member.attempt import RunInstance
from raymesh._member.call_runner import refuse_generator
from raymesh._messages import Settings
from raymesh._public_names import public
from raymesh._redaction import without_secrets
from raymesh._scaling.scale import ScaleLike, as_scale
from raymesh._status import Status
from raymesh.errors import ConfigError
from raymesh.transport._registry import registered_by_user

_MOST_GUESTS = 100_000

_lock = threading.RLock()
_open: list["Mesh"] = []
_we_connected = False
_ray_depth: int | None = None
"""In a forked child that has inherited a connection to Ray, the depth of its owner."""


def start(
    address: str | None = None,
    *,
    name: str | None = None,
    node_timeout: float = 10.0,
    agent_idle_timeout: float = 60.0,
    **ray_init_options: Any,
) -> "Mesh":
    """Bring up a coordinator and an agent on each node, or join the mesh that has this `name`.

    Uses the running Ray, else `address` or `RAY_ADDRESS`, else starts a local one.
    """
    global _we_connected
    require_linux()
    if _ray_depth is not None:
        _fork.refuse_in_child(_ray_depth)
    name = _plain_name("mesh", name)
    for option, value in (
        ("node_timeout", node_timeout),
        ("agent_idle_timeout", agent_idle_timeout),
    ):
        if not isinstance(value, int | float) or not value > 0:
            raise ConfigError(f"{option} must be a positive number of seconds, not {value!r}")
    settings = Settings(
        name or f"mesh-{secrets.token_hex(3)}", float(node_timeout), float(agent_idle_timeout)
    )
    with _lock:
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        running = ray.is_initialized()
        if ray.util.client.ray.is_connected() or (not running and "://" in address):
            raise ConfigError(
                "raymesh doesn't work over Ray Client, because the driver must own its members. "
                "Run the driver on the cluster, for example with `ray job submit`."
            )
        if not running:
            _connect(address, ray_init_options)
            _we_connected = True
        try:
            session = Session(settings, shared=name is not None)
        except BaseException:
            _disconnect_if_unused()
            raise
        mesh = Mesh(session)
        _open.append(mesh)
    atexit.register(mesh.close)
    if running and ray_init_options:
        session.log.warning("Ray is running already", ignored=sorted(ray_init_options))
    return mesh


@public
class Mesh:
    """A driver's handle on a coordinator and its agents."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._numbers = itertools.count(1)

    @property
    def name(self) -> str:
        return self._session.settings.mesh

    def spawn(
        self,
        cls: type,
        *,
        scale: ScaleLike,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        runtime_env: Mapping[str, Any] | None = None,
    ) -> Future[Group]:
        """Start a group, each member holding one `cls(*args, **kwargs)`."""
        if not inspect.isclass(cls):
            raise ConfigError(f"spawn takes a plain class, without @ray.remote, not {cls!r}")
        self._check_open()
        spec = self._spec(cls, args, kwargs, scale, name, cls.__name__, runtime_env)
        supervisor = GroupSupervisor(self._session, spec)
        return self._session.launch(
            group_of(supervisor, supervisor.start),
            undo=lambda _: self._session.tasks.start(supervisor.close()),
        )

    def run(
        self,
        fn: Callable[..., Any],
        *,
        scale: ScaleLike,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        max_failures: int = 3,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        on_commit: Callable[[Any], object] | None = None,
        keep: int = 2,
        keep_best: Callable[[Any], object] | None = None,
        resume_from: str | os.PathLike[str] | None = None,
    ) -> Future[list[Any]]:
        """Run `fn` on every member, and enter it again after each resize or loss."""
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise ConfigError(f"run takes a plain function, not {fn!r}")
        refuse_generator(fn)
        for option, hook in (("on_commit", on_commit), ("keep_best", keep_best)):
            if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
                raise ConfigError(f"{option} must be a plain function, not {hook!r}")
            refuse_generator(hook)
        if checkpoint_dir is None and (keep != 2 or keep_best is not None):
            raise ConfigError("keep and keep_best choose among checkpoints: give a checkpoint_dir")
        return keep_members(self, fn, scale, name, runtime_env).run(
            fn,
            args,
            kwargs,
            max_failures=max_failures,
            checkpoint_dir=checkpoint_dir,
            keep=keep,
            keep_best=keep_best,
            resume_from=resume_from,
            on_commit=on_commit,
            then_close=True,
        )

    def invite(self, name: str, *, size: int = 1) -> str:
        """A ticket with which `size` processes that raymesh didn't start can `raymesh.join`.

        It is a credential: whoever has it can run code in the mesh's members.
        """
        group = _plain_name("group", "" if name is None else name)
        assert group is not None
        if (
            isinstance(size, bool)
            or not isinstance(size, Integral)
            or not 1 <= size <= _MOST_GUESTS
        ):
            raise ConfigError(
                f"size is a whole number from 1 to {_MOST_GUESTS:,}, not {size!r:.80}"
            )
        self._check_open()
        return self._session.invite(group, int(size))

    def status(self) -> Future[Status]:
        """Nodes, groups, members, guests, leases, routes and recent decisions."""
        return self._session.launch(self._session.status(), "the coordinator")

    def close(self) -> None:
        """Stop what this driver started: its groups, and Ray too if `start` connected to it."""
        if self._session.is_inherited:
            return
        refuse_to_block("close() blocks, so it can't be called from a done callback")
        with _lock:
            if self not in _open:
                return
            _open.remove(self)
            atexit.unregister(self.close)
            try:
                driver_tasks().launch(self._session.close()).result()
                self._session.client.closed.wait()  # Its service loop closes its own sockets.
            finally:
                if self._session.connected:
                    _disconnect_if_unused()

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> "Mesh":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await asyncio.to_thread(self.close)

    def __deepcopy__(self, _memo: object) -> "Mesh":
        """It is a handle, so copies of what holds it, such as an estimator's clones, share it."""
        return self

    def __repr__(self) -> str:
        state = "closed" if self._session.failure else f"{len(self._session.lease_holders)} groups"
        return f"<Mesh {self.name!r}: {state}>"

    def _check_open(self) -> None:
        _fork.refuse_in_child(self._session.depth)
        if self._session.failure is not None:
            raise self._session.failure
        if not self._session.connected:
            raise ConfigError("Ray was shut down before this mesh was closed")

    def _spec(
        self,
        cls: type,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        scale: ScaleLike,
        name: str | None,
        title: str,
        runtime_env: Mapping[str, Any] | None,
    ) -> MemberSpec:
        name = _plain_name("group", name) or f"{title}-{self._session.id[:3]}{next(self._numbers)}"
        size = as_scale(scale)
        return MemberSpec(
            name, size, cls, StoredCall(cls, args, kwargs), runtime_env, registered_by_user()
        )


def keep_members(
    mesh: Mesh,
    fn: Callable[..., Any],
    scale: ScaleLike,
    name: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
) -> KeptMembers:
    """For runs of `fn`, whose modules they import as they start."""
    if not isinstance(mesh, Mesh):
        raise ConfigError(f"the first argument is the mesh of raymesh.start(), not {mesh!r:.80}")
    mesh._check_open()
    title = getattr(fn, "__name__", "run")
    spec = mesh._spec(RunInstance, (fn,), None, scale, name, title, runtime_env)
    return KeptMembers(mesh._session, spec)


def _connect(address: str, options: dict[str, Any]) -> None:
    if "@" in address:  # Ray would log it at each of its attempts.
        raise ConfigError(
            "give the address of Ray's head as HOST:PORT, without a user or a password. "
            "Ray reads its token from RAY_AUTH_TOKEN."
        )
    try:
        ray.init(address, **options)
    except Exception as error:
        message = without_secrets(str(error), options.get("runtime_env"))
        if message == str(error):
            raise
        raise ConfigError(f"Ray didn't start: {message}") from None


def _disconnect_if_unused() -> None:
    global _we_connected
    if _we_connected and not _open:
        _we_connected = False
        ray.shutdown()


def _plain_name(kind: str, name: object) -> str | None:
    if name is None:
        return None
    # Ray takes only valid Unicode.
    if not (isinstance(name, str) and name and name.encode(errors="replace").decode() == name):
        raise ConfigError(f"a {kind}'s name must be a non-empty string, not {name!r}")
    return str.__str__(name)


def _after_fork() -> None:
    global _lock, _ray_depth
    _lock = threading.RLock()
    if ray.is_initialized() and _ray_depth is None:
        _ray_depth = _fork.depth - 1
        # Ray's clean-up at exit would wait for threads that the child doesn't have, or crash.
        atexit.unregister(ray.shutdown)
        atexit.register(_fork.skip_native_clean_up)


_fork.after_fork(_after_fork)
