"""The three faces of a vLLM engine, behind the few blocking calls that an update needs."""

import asyncio
import concurrent.futures
import contextlib
import functools
import http.client
import json
import threading
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from raymesh._event_loop import running_loop
from raymesh._public_names import prints_as_its_base
from raymesh.errors import ConfigError, RaymeshError, TransportError
from raymesh.transport._net.tcp_state import tune
from raymesh.vllm._replies import METHOD

_CONNECT_SECONDS = 20.0
_LOOK_SECONDS = 1.0


class Front(ABC):
    is_in_process = False
    """Whether the engine runs on the thread that calls it."""

    def find_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that the calls need, if any. Call this on the user's thread."""
        return None

    def can_block(self) -> bool:
        """Whether this thread may wait for a call."""
        return True

    @abstractmethod
    def describe(self) -> tuple[bool, int]:
        """Whether the workers have raymesh's back end, and how many they are."""

    @abstractmethod
    def ask_workers(self, request: str) -> list[dict[str, Any]]: ...

    @abstractmethod
    def is_paused(self) -> bool: ...

    @abstractmethod
    def pause(self) -> None:
        """Keeps the requests, and drops all that was computed from the weights."""

    @abstractmethod
    def clear_caches(self) -> None:
        """The same dropping, for an engine that is paused already."""

    @abstractmethod
    def halt(self, reason: str) -> None:
        """Aborts the requests, and refuses new ones."""

    @abstractmethod
    def label(self, version: int) -> None:
        """The weights are whole, and of this version."""

    @abstractmethod
    def resume(self) -> None: ...


def front_of(engine: Any) -> Front:
    if isinstance(engine, str):
        return _OverHttp(engine)
    if hasattr(engine, "llm_engine"):
        return _Offline(engine.llm_engine)
    if hasattr(engine, "pause_generation"):
        return _Async(engine)
    raise ConfigError(
        "connect() takes a vllm.LLM, an AsyncLLM, or the URL of `vllm serve`, "
        f"not a {type(engine).__name__}"
    )


class _Offline(Front):
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        client = engine.engine_core
        self.is_in_process = not hasattr(client, "_send_input")
        if not self.is_in_process and "_send_input" not in vars(client):
            # The user's thread may be in `generate`, and a ZeroMQ socket takes one at a time.
            client._send_input = functools.partial(_locked, threading.Lock(), client._send_input)

    def describe(self) -> tuple[bool, int]:
        return _describe(self._engine.vllm_config)

    def ask_workers(self, request: str) -> list[dict[str, Any]]:
        return list(self._engine.collective_rpc(METHOD, args=(request,)))

    def is_paused(self) -> bool:
        return bool(self._engine.is_sleeping())

    def pause(self) -> None:
        self._engine.engine_core.sleep(0, "keep")
        self.clear_caches()

    def clear_caches(self) -> None:
        _check_cleared(self._engine.reset_prefix_cache(True, True))
        if self._engine.model_config.is_multimodal_model:
            self._engine.reset_encoder_cache()

    def halt(self, reason: str) -> None:
        def refuse(*_arguments: Any, **_keywords: Any) -> NoReturn:
            raise RaymeshError(reason)

        self._engine.add_request = refuse  # Or `generate` would wait in silence.
        self._engine.engine_core.sleep(0, "abort")

    def label(self, version: int) -> None:
        self._engine.set_weight_version(str(version))
        vars(self._engine).pop("add_request", None)

    def resume(self) -> None:
        self._engine.engine_core.wake_up(["scheduling"])


class _Async(Front):
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._loop: asyncio.AbstractEventLoop | None = None

    def find_loop(self) -> asyncio.AbstractEventLoop | None:
        handler = self._engine.output_handler
        self._loop = handler.get_loop() if handler is not None else self._loop or running_loop()
        return self._loop

    def can_block(self) -> bool:
        loop = self.find_loop()
        return loop is not None and loop.is_running() and loop is not running_loop()

    def describe(self) -> tuple[bool, int]:
        return _describe(self._engine.vllm_config)

    def ask_workers(self, request: str) -> list[dict[str, Any]]:
        return list(self._run(self._engine.collective_rpc(METHOD, args=(request,))))

    def is_paused(self) -> bool:
        return bool(self._run(self._engine.is_paused()))

    def pause(self) -> None:
        self._run(self._engine.pause_generation(mode="keep", clear_cache=True))

    def clear_caches(self) -> None:
        _check_cleared(self._run(self._engine.reset_prefix_cache(True, True)))
        self._run(self._engine.reset_encoder_cache())

    def halt(self, reason: str) -> None:
        self._run(self._engine.pause_generation(mode="abort", clear_cache=True))

    def label(self, version: int) -> None:
        self._run(self._engine.update_weight_version(str(version)))

    def resume(self) -> None:
        self._run(self._engine.resume_generation())

    def _run(self, call: Coroutine[Any, Any, Any]) -> Any:
        loop = self._loop
        if loop is not None and not loop.is_closed():
            running = asyncio.run_coroutine_threadsafe(call, loop)
            while not concurrent.futures.wait([running], _LOOK_SECONDS).done:
                if not loop.is_running():
                    break
            else:
                return running.result()
        else:
            call.close()
        raise ConfigError("the AsyncLLM's event loop isn't running. Await update() on that loop")


@prints_as_its_base
class _ServerError(RaymeshError):
    pass


class _OverHttp(Front):
    def __init__(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        try:
            self._address = parts.hostname or "", parts.port
        except ValueError:
            self._address = "", None
        if parts.scheme not in ("http", "https") or not self._address[0]:
            raise ConfigError("the URL of `vllm serve` looks like http://host:8000")
        self._kind = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._name = f"vLLM at {parts.netloc.rpartition('@')[2]}"

    def describe(self) -> tuple[bool, int]:
        size = self._request("GET", "/get_world_size")["world_size"]
        try:
            self.ask_workers(json.dumps(["poll", {"job": ""}]))
        except _ServerError:  # They lack the method.
            return False, size
        return True, size

    def ask_workers(self, request: str) -> list[dict[str, Any]]:
        body = {"method": METHOD, "args": [request]}
        return list(self._request("POST", "/collective_rpc", body)["results"])

    def is_paused(self) -> bool:
        return bool(self._request("GET", "/is_paused")["is_paused"])

    def pause(self) -> None:
        self._request("POST", "/pause?mode=keep&clear_cache=true")

    def clear_caches(self) -> None:
        path = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        _check_cleared(self._request("POST", path).get("success", True))
        self._request("POST", "/reset_encoder_cache")

    def halt(self, reason: str) -> None:
        self._request("POST", "/pause?mode=abort&clear_cache=true")

    def label(self, version: int) -> None:
        self._request("POST", "/update_weight_version", {"new_version": str(version)})

    def resume(self) -> None:
        self._request("POST", "/resume")

    def _request(self, method: str, path: str, body: Any = None) -> Any:
        """It goes past any proxy, since one request has the ticket in it."""
        try:
            with contextlib.closing(self._kind(*self._address, timeout=_CONNECT_SECONDS)) as server:
                server.connect()
                tune(server.sock)
                server.sock.settimeout(None)  # A write takes as long as it takes.
                content = None if body is None else json.dumps(body)
                server.request(
                    method, self._root + path, content, {"Content-Type": "application/json"}
                )
                response = server.getresponse()
                answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise TransportError(f"{self._name} can't be reached: {error!r}") from None
        what = f"{self._name} answers {path.partition('?')[0]} with {response.status}"
        if response.status == http.client.NOT_FOUND:
            raise ConfigError(f"{what}. Start it with VLLM_SERVER_DEV_MODE=1 in its environment")
        if response.status != http.client.OK:
            raise _ServerError(f"{what}: {answer!r:.300}")
        return json.loads(answer or "{}")


def _describe(config: Any) -> tuple[bool, int]:
    backend = getattr(config.weight_transfer_config, "backend", None)
    return backend == "raymesh", config.parallel_config.world_size_across_dp


def _check_cleared(is_cleared: bool) -> None:
    if not is_cleared:
        raise RaymeshError("vLLM couldn't reset its prefix cache")


def _locked(lock: threading.Lock, function: Callable[..., Any], *arguments: Any) -> Any:
    with lock:
        return function(*arguments)
