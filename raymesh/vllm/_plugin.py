"""The entry point that every vLLM process calls, whether or not it is going to use raymesh."""

import contextlib


def register() -> None:
    """Names the back end, which vLLM imports only if it is chosen."""
    # A vLLM without this interface must still start. It then says that it knows no such back end.
    with contextlib.suppress(Exception):
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine("raymesh", "raymesh.vllm._backend", "Backend")
