"""An engine with tied embeddings has no use for a version's output layer, so it must be a copy."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from raymesh._client.version import Version, are_tied, read_privately
from raymesh._future import Future
from raymesh._values.slices import Slice, Slices
from raymesh.errors import ConfigError
from raymesh.vllm._fit import Manifest

Wait = Callable[[Future[Any]], object]

_SAMPLED_ROWS = 16


def tied_head(model: Any, model_config: Any, manifest: Manifest) -> str | None:
    """The name of the version's output layer, if the engine uses its embeddings for that."""
    if not getattr(model_config.hf_text_config, "tie_word_embeddings", False):
        return None
    heads = [each for each in model.modules() if isinstance(each, ParallelLMHead)]
    others = [each for each in model.modules() if not isinstance(each, ParallelLMHead)]
    shared = {id(weight) for each in others for weight in each.parameters(recurse=False)}
    if any(id(getattr(head, "weight", None)) not in shared for head in heads):
        return None
    return next((name for name in manifest if name.endswith("lm_head.weight")), None)


def check_tie(version: Version, head: str, embeddings: list[str], wait: Wait) -> None:
    """Training changes every row of an output layer of its own, so a few rows tell."""
    shape = version.manifest[head].shape
    alike = [name for name in embeddings if version.manifest[name].shape == shape]
    if any(are_tied(version, head, name) for name in alike):
        return
    if alike:
        rows = range(0, shape[0], max(shape[0] // _SAMPLED_ROWS, 1))
        samples = {name: torch.empty(len(rows), shape[1], device="cpu") for name in (head, *alike)}
        into = {
            name: Slices(Slice(sample[n : n + 1], (row, 0), shape) for n, row in enumerate(rows))
            for name, sample in samples.items()
        }
        wait(read_privately(version, into))
        if any(samples[head].allclose(samples[name], 0, 0, equal_nan=True) for name in alike):
            return
    raise ConfigError(
        f"{head} of shape {list(shape)} differs from {' and '.join(embeddings)}, and the engine "
        "ties them. Tie them in the trainer too, or give the engine tie_word_embeddings=False"
    )
