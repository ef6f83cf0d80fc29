"""The weight-transfer back end, of which each of vLLM's workers has one.

vLLM calls its workers between two steps, and waits for them. So a request that takes long only
begins a job on another thread, and `Engine` asks until that has ended.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.v1.worker.worker_base import WorkerBase

from raymesh._client.guest import Guest, join
from raymesh._client.ticket import Ticket
from raymesh._client.version import loss_of_link
from raymesh._future import Future, finish
from raymesh._tasks import in_thread
from raymesh.errors import ConfigError, RaymeshError
from raymesh.vllm._download import Download, Fitting, GroupBroken, gather
from raymesh.vllm._plan import plan_write
from raymesh.vllm._rehearsal import abandon_reload, have_experts_repacked, keeping_parameters
from raymesh.vllm._replies import METHOD, Reply, WorkerFailure, combined

_JOIN_SECONDS = 60.0
_BY_HAND = "the raymesh back end is driven by raymesh.vllm.connect(), not by vLLM's own calls"
_REPLACED = "the engine has been restarted, or another connection has begun to update it"

logger = logging.getLogger("vllm.raymesh")


@dataclass
class _NoInfo:
    pass


class Backend(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = update_info_cls = _NoInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._guest: Guest | None = None
        self._invitation = ""
        self._job_name = ""
        self._job: Future[Reply] = Future()
        finish(self._job, Reply())
        self._download: Download | None = None
        self._fitting: Fitting | None = None
        self._is_writing = False
        self._is_half_written = False
        self._owes_resume = False
        # vLLM's own calls to a back end give no reply, so its workers get one that does.
        setattr(WorkerBase, METHOD, _answer)

    # vLLM calls these.

    def parse_init_info(self, _info: Any) -> None:
        raise ConfigError(_BY_HAND)

    def init_transfer_engine(self, _info: Any) -> None:
        raise ConfigError(_BY_HAND)

    def start_weight_update(self) -> None:
        if not self._is_writing:
            raise ConfigError(_BY_HAND)
        if self.device.type == "cpu":
            have_experts_repacked(self.model)
        start_reload(self.model)

    def receive_weights(self, _info: Any) -> None:
        assert self._download is not None and self._download.version is not None
        fitting = self._download.fitting
        assert fitting is not None
        with keeping_parameters(self.model):
            if fitting.is_rehearsed:
                plan = plan_write(self.model, fitting.manifest)
                fitting = fitting._replace(plan=plan, is_rehearsed=False)
            fitting.plan.write(self._download.version, self.model)
        self._fitting = fitting

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._abandon_download()
        self._leave()

    # `Engine` asks for these.

    def on_join(self, worker: Any, job: str, ticket: str) -> Reply:
        parallel = self.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + worker.rank

        def join_anew() -> Reply:
            self._leave()
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device)
            self._guest = join(ticket, rank=rank, timeout=_JOIN_SECONDS)
            self._invitation = Ticket.read(ticket).terms.id
            return Reply()

        return self._begin(job, join_anew)

    def on_download(
        self, _worker: Any, job: str, invitation: str, key: str, min_version: int
    ) -> Reply:
        download = Download(self.model, self.model_config)

        def run() -> Reply:
            if self._guest is None or self._invitation != invitation:
                raise GroupBroken("the engine's workers have left the mesh")
            return Reply(version=download.run(self._guest, key, min_version, self._fitting))

        reply = self._begin(job, run)
        self._download = download
        return reply

    def on_poll(self, _worker: Any, job: str) -> Reply:
        if job != self._job_name:
            raise RaymeshError(_REPLACED)
        if self._download is not None:
            with set_current_vllm_config(self.vllm_config):
                self._download.serve()
        if not self._job.done():
            return Reply(is_pending=True)
        return self._job.result()._replace(owes_resume=self._owes_resume)

    def on_abandon(self, _worker: Any, job: str) -> Reply:
        if job == self._job_name:
            self._abandon_download()
        return Reply()

    def on_owe_resume(self, _worker: Any, owes: bool) -> Reply:
        self._owes_resume = owes
        return Reply()

    def on_write(self, worker: Any, job: str) -> Reply:
        """The engine is paused."""
        if job != self._job_name:
            failure = WorkerFailure.of(RaymeshError(_REPLACED))
            return Reply(failure=failure, is_halted=self._is_half_written)
        reply = self._write(worker)._replace(is_halted=self._is_half_written)
        self._abandon_download()
        if self._guest is not None and self._guest.size > self.parallel_config.world_size:
            try:  # vLLM passes on the replies of only one data-parallel replica.
                return combined(gather(self._guest, reply))
            except GroupBroken as error:
                return Reply(failure=WorkerFailure.of(error), has_written=True)
        return reply

    def on_halt(self, worker: Any) -> Reply:
        """A write has failed on some worker. If the engine is resumed all the same, it ends."""
        self._is_half_written = True
        execute = type(worker).execute_model

        def execute_model(scheduled: Any, *arguments: Any, **keywords: Any) -> Any:
            if scheduled.total_num_scheduled_tokens:
                raise RaymeshError("the engine was resumed with half-written weights")
            return execute(worker, scheduled, *arguments, **keywords)

        worker.execute_model = execute_model
        return Reply()

    def on_leave(self, _worker: Any, job: str) -> Reply:
        return self._begin(job, self._leave)

    def _write(self, worker: Any) -> Reply:
        version = self._job.result().version
        assert self._download is not None and self._download.version is not None
        if (loss := loss_of_link(self._download.version)) is not None:
            return Reply(failure=WorkerFailure.of(loss))
        self._is_writing = True
        try:
            worker.start_weight_update()
            worker.update_weights({})
            worker.finish_weight_update()
        except Exception as error:
            logger.exception("raymesh couldn't write version %d", version)
            self._is_half_written = True
            abandon_reload(self.model)
            return Reply(failure=WorkerFailure.of(error), has_written=True)
        finally:
            self._is_writing = False
        vars(worker).pop("execute_model", None)
        self._is_half_written = False
        return Reply(version=version, has_written=True)

    def _begin(self, name: str, job: Callable[[], Reply]) -> Reply:
        """The job runs after the last one, which is told to end."""
        self._abandon_download()
        self._job_name = name
        previous = self._job

        def run() -> Reply:
            previous.exception()
            try:
                return job()
            except Exception as error:
                return Reply(
                    failure=WorkerFailure.of(error), must_join=isinstance(error, GroupBroken)
                )

        self._job = in_thread(run)
        return Reply(is_pending=True)

    def _abandon_download(self) -> None:
        download = self._download
        self._download = None
        if download is not None:
            download.abandon()
            self._job.add_done_callback(lambda _: download.close())

    def _leave(self) -> Reply:
        guest = self._guest
        self._guest = None
        if guest is not None:
            guest.leave()
        return Reply()


def _answer(worker: Any, request: str) -> dict[str, Any]:
    """It never raises, since vLLM would pass on only the error's text, and no other reply."""
    try:
        name, arguments = json.loads(request)
        reply: Reply = getattr(worker.weight_transfer_engine, f"on_{name}")(worker, **arguments)
    except Exception as error:
        reply = Reply(failure=WorkerFailure.of(error))
    return reply.write()
