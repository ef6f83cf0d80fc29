"""The workers' work before a write, which goes on while the engine generates."""

import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from vllm.distributed import get_pp_group

from raymesh._client.guest import Guest
from raymesh._client.version import Version, layout_name, names_of
from raymesh._future import Future, fail, finish
from raymesh.errors import ConfigError, RaymeshError
from raymesh.vllm._fit import Fit, Manifest, Usage, check_all_used, check_fit
from raymesh.vllm._plan import WritePlan, plan_write
from raymesh.vllm._rehearsal import rehearsal
from raymesh.vllm._replies import WorkerFailure
from raymesh.vllm._ties import check_tie, tied_head

T = TypeVar("T")


class GroupBroken(RaymeshError):
    """The workers can't reach each other, or the mesh, until all have joined again."""


class Fitting(NamedTuple):
    """How versions of one layout go into this worker's model."""

    layout: str
    manifest: Manifest
    """It lacks the head."""
    head: str | None
    """The name of an output layer that the engine has tied to its embeddings."""
    fit: Fit
    plan: WritePlan
    is_rehearsed: bool
    """Whether the plan is a rehearsal's. A real one also leaves padding and state in the model."""


class Download:
    """Gets one version ready on every worker, or fails on every worker.

    `run` takes a thread of its own. All workers make the same collective calls in it, whatever
    fails where, so that their next downloads still pair up.
    """

    def __init__(self, model: Any, model_config: Any) -> None:
        self.version: Version | None = None
        self.fitting: Fitting | None = None
        self._model = model
        self._model_config = model_config
        self._for_main_thread: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_abandoned = False
        self._waiting_for: Future[Any] | None = None

    def run(self, guest: Guest, key: str, min_version: int, known: Fitting | None) -> int:
        try:
            usages = _on_all(guest, lambda: self._hold_and_fit(guest, key, min_version, known))
            assert self.version is not None and self.fitting is not None
            version = self.version
            plan = self.fitting.plan
            check_all_used(self.fitting.manifest, [Usage(*each) for each in usages])
            _on_all(guest, lambda: self._wait(plan.prefetch(version)))
        except BaseException as error:
            self.close()
            if isinstance(error, ConfigError) and self.version is not None:
                subject = f"version {self.version.number} of {key!r}"
                raise ConfigError(f"{subject} doesn't fit the engine: {error}") from None
            raise
        return version.number

    def serve(self) -> None:
        """Call this on the worker's main thread, between two of the engine's steps."""
        while not self._for_main_thread.empty():
            self._for_main_thread.get()()

    def abandon(self) -> None:
        with self._lock:
            self._is_abandoned = True
            if self._waiting_for is not None:
                self._waiting_for.cancel()

    def close(self) -> None:
        if self.version is not None:
            self.version.close()

    def _hold_and_fit(
        self, guest: Guest, key: str, min_version: int, known: Fitting | None
    ) -> tuple[int, ...]:
        version = self.version = self._wait(guest.hold(key, min_version=min_version, together=True))
        layout = layout_name(version)
        if known is None or known.layout != layout:
            manifest = {name: version.manifest[name] for name in names_of(version)}
            for name, meta in manifest.items():
                if not (isinstance(name, str) and isinstance(meta, torch.Tensor)):
                    raise ConfigError(f"vLLM takes torch tensors by name, and {name!r} isn't one")
            known = self._on_main_thread(lambda: self._fit(layout, manifest))
        self.fitting = known
        if known.head is not None and known.fit.embeddings and get_pp_group().is_last_rank:
            check_tie(version, known.head, known.fit.embeddings, self._wait)
        return tuple(known.fit.usage)

    def _fit(self, layout: str, manifest: Manifest) -> Fitting:
        head = tied_head(self._model, self._model_config, manifest)
        manifest = {name: meta for name, meta in manifest.items() if name != head}
        is_quantized = self._model_config.quantization is not None
        fit = check_fit(self._model, manifest, is_quantized=is_quantized)
        with rehearsal(self._model):
            plan = plan_write(self._model, manifest)
        return Fitting(layout, manifest, head, fit, plan, is_rehearsed=True)

    def _on_main_thread(self, function: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def call() -> None:
            try:
                if not outcome.done():
                    finish(outcome, function())
            except Exception as error:
                fail(outcome, error)

        self._for_main_thread.put(call)
        return self._wait(outcome)

    def _wait(self, future: Future[T]) -> T:
        with self._lock:
            self._waiting_for = future
            if self._is_abandoned:
                future.cancel()
        return future.result()


def gather(guest: Guest, value: T) -> list[T]:
    try:
        return guest.all_gather(value).result()
    except RaymeshError as error:
        raise GroupBroken(f"the engine's workers have lost touch with the mesh: {error}") from None


def _on_all(guest: Guest, step: Callable[[], Any]) -> list[Any]:
    """Gives each worker's result, or raises the first worker's error on all."""
    result = failure = None
    try:
        result = step()
    except Exception as error:
        failure = WorkerFailure.of(error)
    outcomes = gather(guest, (result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure.error()
    return [result for result, _ in outcomes]
