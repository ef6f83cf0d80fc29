"""Finds out whether a version fits a worker's model, before anything is written.

vLLM's own check comes after the write. It also misses a fused weight that lacks one of its parts,
and a tensor that is too large, of which each worker just takes its share.
"""

import functools
import itertools
import mmap
import re
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from raymesh._memory.pins import span_of
from raymesh._values.layout import is_scale
from raymesh.errors import ConfigError
from raymesh.vllm._rehearsal import Observer, is_from_checkpoint, loaded_at_start, rehearsal

Manifest = Mapping[str, torch.Tensor]

_OPTIONAL = re.compile(r"\b(q|k|v|prob)_(scale|zero_point)$")
_OPTIONAL_IF_QUANTIZED = re.compile(r"scale|zero_point|g_idx|weight_shape|workspace")
_SMALL_BYTES = 64 * 1024
_NAMED = 4


class Usage(NamedTuple):
    """Of the manifest's tensors. Bit n stands for the n-th."""

    begun: int
    """Those of which this worker takes something."""
    finished: int
    """Those of which it takes the last element."""


class Fit(NamedTuple):
    usage: Usage
    embeddings: list[str]
    """The names that go into this worker's embeddings."""


def check_fit(model: Any, manifest: Manifest, *, is_quantized: bool) -> Fit:
    """Raises if a tensor has no place in the model, or a weight wouldn't be filled."""
    ties = {name: id(each) for name, each in model.named_parameters(remove_duplicate=False)}
    trial = _Trial(model, manifest)
    with rehearsal(model, trial):
        loaded = trial.load()
        parameters = dict(model.named_parameters(remove_duplicate=False))
        optional = _OPTIONAL_IF_QUANTIZED if is_quantized else _OPTIONAL
        required = loaded_at_start(model) or {
            name
            for name, each in parameters.items()
            if each.numel() and is_from_checkpoint(model, each) and not optional.search(name)
        }
        # A layerwise reload unties parameters, and then loads only one of them.
        covered = {ties.get(name, name) for name in loaded}
        lacking = [
            name
            for name, parameter in parameters.items()
            if (name in required and ties.get(name, name) not in covered)
            or 0 < trial.written[name] < _bytes_to_fill(model, name, parameter)
        ]
    if lacking:
        raise ConfigError(_describe_lack(model, manifest, lacking, trial.sources))
    embedded = [names for each, names in trial.sources.items() if _is_embedding(model, each)]
    usage = Usage(trial.bits(trial.begun), trial.bits(trial.finished))
    return Fit(usage, sorted(set().union(*embedded)))


def check_all_used(manifest: Manifest, usages: list[Usage]) -> None:
    """Raises if the workers, between them, take only the start of a tensor."""
    begun = finished = 0
    for usage in usages:
        begun |= usage.begun
        finished |= usage.finished
    if unfinished := begun & ~finished:
        name = list(manifest)[unfinished.bit_length() - 1]
        shape = list(manifest[name].shape)
        raise ConfigError(f"{name} has the shape {shape}, which is larger than the engine's")


class _Trial(Observer):
    """Gives the model's loader a blank tensor for each name, and notes where it would go."""

    def __init__(self, model: Any, manifest: Manifest) -> None:
        self.written: Counter[str] = Counter()
        """In bytes, by parameter."""
        self.sources: defaultdict[str, set[str]] = defaultdict(set)
        """The manifest's names, by parameter."""
        self.begun: set[str] = set()
        self.finished: set[str] = set()
        self._model = model
        self._manifest = manifest
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """By the storage of each blank, and of what is computed from one."""
        self._latest = ""
        self._has_scales = any(map(is_scale, manifest))

    def load(self) -> set[str]:
        """Gives the parameters that would be loaded."""
        try:
            reported = self._model.load_weights(self._blanks())
        except ConfigError:
            raise
        except Exception as error:
            name = self._culprit(error)
            shape = list(self._manifest[name].shape) if name else []
            said = traceback.format_exception_only(error)[-1].strip()
            raise ConfigError(
                f"the engine has no place for {name} of shape {shape}. "
                f"vLLM's loader says: {said:.300}"
            ) from None
        return {*self.written, *(reported or ())}

    def on_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        source.expand(target.shape)  # It raises as the copy would.
        parameter = self._parameter_at(target)
        if parameter is None or not target.numel():
            return
        self.written[parameter] += target.nbytes
        name = self._names.get(source.untyped_storage())
        if name is None:
            return
        self.sources[parameter].add(name)
        given = self._manifest[name]
        is_rounded = source.is_floating_point() and source.dtype != target.dtype
        if is_rounded and not is_plain_float(target):
            raise ConfigError(
                f"{name} is {source.dtype}, and the engine's {parameter} is {target.dtype}. "
                "Publish it quantized, or have vLLM quantize as it loads"
            )
        is_unscaled = not is_plain_float(given) and not self._has_scales
        if is_unscaled and is_plain_float(target):
            raise ConfigError(
                f"{name} is {given.dtype}, and the engine's {parameter} is {target.dtype}. "
                "Publish the weights as they were before they were quantized"
            )
        if _is_filled_exactly(self._model, parameter):
            self.begun.add(name)
        end = (source.storage_offset() + span_of(source)) * source.itemsize
        if end == source.untyped_storage().nbytes():
            self.finished.add(name)

    def on_computed(self, results: list[Any], operands: list[Any]) -> None:
        names = {self._names[each] for each in operands if each in self._names}
        if len(names) == 1:
            self._names.update(dict.fromkeys(results, *names))

    def bits(self, names: set[str]) -> int:
        return int(
            "".join(str(int(name in names)) for name in reversed([*self._manifest])) or "0", 2
        )

    @functools.cached_property
    def _by_storage(self) -> dict[Any, list[tuple[int, str]]]:
        found = defaultdict(list)
        for name, each in self._model.named_parameters():
            found[each.untyped_storage()].append((each.storage_offset() * each.itemsize, name))
        return found

    def _parameter_at(self, target: torch.Tensor) -> str | None:
        start = target.storage_offset() * target.itemsize
        sharing = self._by_storage.get(target.untyped_storage(), ())
        return max((each for each in sharing if each[0] <= start), default=(0, None))[1]

    def _blanks(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, meta in self._manifest.items():
            if meta.nbytes <= _SMALL_BYTES:  # A loader may divide by it.
                blank = torch.ones(meta.shape, dtype=meta.dtype, device="cpu")
            else:  # These pages take no memory until they are written.
                pages = mmap.mmap(-1, meta.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                blank = torch.frombuffer(pages, dtype=meta.dtype).view(meta.shape)
            self._names[blank.untyped_storage()] = self._latest = name
            yield name, blank

    def _culprit(self, error: Exception) -> str:
        """A loader may have drawn the next name already, so its own variables tell better."""
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for value in frame.f_locals.values():
                if type(value) is torch.Tensor and value.untyped_storage() in self._names:
                    return self._names[value.untyped_storage()]
        return self._latest


def is_plain_float(tensor: torch.Tensor) -> bool:
    """Whether its elements are numbers that need no scale."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def _is_embedding(model: Any, name: str) -> bool:
    return isinstance(model.get_submodule(name.rpartition(".")[0]), VocabParallelEmbedding)


def _is_filled_exactly(model: Any, name: str) -> bool:
    """Other layers have loaders of their own, which may pad or cut on purpose."""
    layer = model.get_submodule(name.rpartition(".")[0])
    return isinstance(layer, LinearBase | VocabParallelEmbedding) or hasattr(layer, "moe_config")


def _bytes_to_fill(model: Any, name: str, parameter: torch.Tensor) -> int:
    """0 if that isn't known."""
    if not _is_filled_exactly(model, name) or getattr(parameter, "fill_on_reload", False):
        return 0
    if _is_embedding(model, name):
        return 0  # It is padded, and its loader checks the number of rows.
    return int(getattr(parameter, "weight_loader_numel", parameter.numel()) * parameter.itemsize)


def _describe_lack(
    model: Any, manifest: Manifest, lacking: list[str], sources: Mapping[str, set[str]]
) -> str:
    parameter = lacking[0]
    layer = parameter.rpartition(".")[0]
    siblings = [names for name, names in sources.items() if name.rpartition(".")[0] == layer]
    guesses = [*_parts_of_fused(model, parameter), *_recombined(set().union(*siblings))]
    absent = [name for name in dict.fromkeys(guesses) if name not in manifest][:_NAMED]
    if absent:
        problem = f"it lacks {', '.join(absent)}, for the engine's {parameter}"
    elif sources.get(parameter):
        given = ", ".join(sorted(sources[parameter])[:_NAMED])
        problem = f"its tensors, such as {given}, fill only a part of the engine's {parameter}"
    else:
        problem = f"it lacks the engine's {parameter}"
    others = f", and more, such as {', '.join(lacking[1:_NAMED])}" if lacking[1:] else ""
    return problem + others


def _parts_of_fused(model: Any, parameter: str) -> Iterator[str]:
    for fused, parts in getattr(model, "packed_modules_mapping", {}).items():
        if f".{fused}." in parameter:
            yield from (parameter.replace(f".{fused}.", f".{part}.") for part in parts)


def _recombined(names: set[str]) -> Iterator[str]:
    """Every name that can be made of the words in these, such as each weight of each expert."""
    words = [name.split(".") for name in names]
    if len({len(each) for each in words}) == 1:
        columns = [sorted(set(column)) for column in zip(*words, strict=True)]
        yield from map(".".join, itertools.product(*columns))
