"""Endpoints in plain processes, without Ray, for the conformance suite."""

import asyncio
import multiprocessing
import os
import secrets
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from raymesh._future import Future
from raymesh.transport import _registry
from raymesh.transport._interface import Host, Transport
from raymesh.transport._messaging.endpoint import Endpoint
from raymesh.transport._messaging.state import LocalState
from raymesh.transport._net import tls
from raymesh.transport._net.address import Address

PATIENCE = 120.0
SECRET = secrets.token_bytes(32)


def start_endpoint(device: str = "cpu", gpu: int = 0, secret: bytes = SECRET) -> Endpoint:
    """An endpoint on loopback, with a thread of its own for its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    host = Host("127.0.0.1", device, None if device == "cpu" else str(gpu))

    async def create() -> Endpoint:
        address = Address(secrets.token_hex(8), host.address, 0, "test", os.getpid())
        return Endpoint(LocalState(address, host, secret, uses_tls=tls.is_on_in_ray()))

    return asyncio.run_coroutine_threadsafe(create(), loop).result(PATIENCE)


def stop_endpoint(endpoint: Endpoint) -> None:
    async def close() -> threading.Thread:
        endpoint.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        if others:
            await asyncio.wait(others, timeout=PATIENCE)
        return threading.current_thread()

    thread = asyncio.run_coroutine_threadsafe(close(), endpoint.loop).result()
    endpoint.loop.call_soon_threadsafe(endpoint.loop.stop)
    thread.join()


class Remote:
    """An endpoint in a child process, which runs importable functions on request."""

    def __init__(self, *backends: type[Transport], device: str = "cpu", gpu: int = 0) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, backends, device, gpu, SECRET)
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.address: Address = self.result()

    def start(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Have the child call `function(endpoint, ...)`."""
        self._pipe.send((function, args, kwargs))

    def result(self) -> Any:
        if not self._pipe.poll(PATIENCE):
            raise TimeoutError("the child process didn't answer")
        value, error = self._pipe.recv()
        if error is not None:
            raise error
        return value

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.start(function, *args, **kwargs)
        return self.result()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


def echo(endpoint: Endpoint, peer: Address, transport: str | None, count: int = 1) -> None:
    for _ in range(count):
        value = endpoint.recv(peer).result(PATIENCE)
        endpoint.send(value, peer, transport=transport).result(PATIENCE)


def _serve(
    pipe: Connection, backends: list[type[Transport]], device: str, gpu: int, secret: bytes
) -> None:
    if device == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    for backend in backends:
        _registry.register(backend)
    endpoint = start_endpoint(device, gpu, secret)
    pipe.send((endpoint.local.address, None))
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            value = function(endpoint, *args, **kwargs)
            pipe.send((value.result(PATIENCE) if isinstance(value, Future) else value, None))
        except Exception as error:
            pipe.send((None, error))
