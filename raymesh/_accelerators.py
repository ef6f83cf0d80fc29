"""Which accelerators a member holds, and whether its environment really confines it to them."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raymesh.errors import ConfigError

if TYPE_CHECKING:
    import torch

_NVIDIA = "CUDA_VISIBLE_DEVICES"
_AMD = "HIP_VISIBLE_DEVICES"
_INTEL = "ZE_AFFINITY_MASK"
_INTEL_SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_TPU = "TPU_VISIBLE_CHIPS"


@dataclass(frozen=True)
class Binding:
    """The accelerators that Ray gave one process."""

    ids: tuple[str, ...] = ()
    device_type: str = "cpu"
    variable: str = _NVIDIA
    """The environment variable that should name `ids`."""
    mask: str | None = None
    """That variable's value."""
    problem: str | None = None
    """Why the process doesn't see exactly `ids`, and the fix."""


def read_binding(
    accelerator_ids: Mapping[str, Sequence[str]],
    environ: Mapping[str, str],
    node_resources: Mapping[str, float],
) -> Binding:
    """Compares the ids that Ray assigned with the masks. Changes nothing, as masks stack."""
    if chips := tuple(sorted(accelerator_ids.get("TPU", ()))):
        return _read_tpu(chips, environ, node_resources)
    ids = tuple(accelerator_ids.get("GPU", ()))
    variable = _gpu_variable(ids, environ, node_resources)
    mask = environ.get(variable)
    if not ids:
        return Binding(variable=variable, mask=mask)
    if sys.platform == "darwin":  # one GPU, which no variable hides
        return Binding(ids, "mps")
    named = _named(variable, mask)
    if sorted(named) == sorted(ids):
        ids = named  # the mask's order is the order of torch's device indices
        problem = _hidden_by_selector(ids, environ) if variable == _INTEL else None
    else:
        problem = _mismatch(variable, environ)
    # Torch's ROCm builds call AMD's GPUs "cuda" too.
    device_type = "xpu" if variable in (_INTEL, _INTEL_SELECTOR) else "cuda"
    return Binding(ids, device_type, variable, mask, problem)


def check_bindings(
    members: Sequence[tuple[int, str, Binding]], *, gpus: float, tpus: float
) -> None:
    """Raises `ConfigError` unless each (rank, node id, binding) holds what was asked for."""
    kind, asked = ("TPU chip", tpus) if tpus else ("GPU", gpus)
    if not asked:
        return
    holders: dict[tuple[str, str], int] = {}
    for rank, node_id, binding in members:
        who = f"rank {rank} on node {node_id}"
        variable = _TPU if tpus else binding.variable
        setting = _setting(variable, binding.mask if variable == binding.variable else None)
        if len(binding.ids) != math.ceil(asked):
            raise ConfigError(
                f"{who} asked for {asked:g} {kind}(s) but holds {list(binding.ids) or 'none'} "
                f"({setting}). {_leave_to_ray(variable)}"
            )
        if binding.problem:
            raise ConfigError(f"{who} holds {kind} {','.join(binding.ids)}, but {binding.problem}")
        if asked < 1:  # shares of a device may overlap
            continue
        for device in binding.ids:
            if (node_id, device) in holders:
                raise ConfigError(
                    f"{who} holds {kind} {device}, and so does rank {holders[node_id, device]} "
                    f"({setting}). {_leave_to_ray(variable)}"
                )
            holders[node_id, device] = rank


def torch_device(binding: Binding) -> "torch.device":
    """The first device of the binding, which the mask has renumbered to 0."""
    import torch

    if binding.device_type in ("cuda", "xpu"):
        return torch.device(binding.device_type, 0)
    return torch.device(binding.device_type)


def count_intel_gpus() -> int:
    """How many Intel GPUs this process sees; zero without a working `dpctl`."""
    try:
        import dpctl

        return int(dpctl.SyclContext("level_zero:gpu").device_count)
    except Exception:  # dpctl has error types of its own for a missing driver or device
        return 0


def _gpu_variable(
    ids: Sequence[str], environ: Mapping[str, str], node_resources: Mapping[str, float]
) -> str:
    """The vendor's variable: by the node's model where Ray knows it, else by the masks."""
    intel = _INTEL_SELECTOR if _INTEL not in environ and _INTEL_SELECTOR in environ else _INTEL
    for resource in node_resources:
        if resource.startswith("accelerator_type:Intel"):
            return intel
        if resource.startswith("accelerator_type:AMD"):
            return _AMD
        if resource.startswith("accelerator_type:"):
            return _NVIDIA
    # In Ray's own order: job schedulers often set NVIDIA's variable whatever the hardware is.
    present = [variable for variable in (_AMD, intel, _NVIDIA) if variable in environ]
    matching = [v for v in present if sorted(_named(v, environ[v])) == sorted(ids)]
    return (matching or present or [_NVIDIA])[0]


def _named(variable: str, mask: str | None) -> tuple[str, ...]:
    text = mask or ""
    if variable == _INTEL_SELECTOR:  # such as "opencl:cpu;level_zero:0,1"
        terms = (term.strip().partition(":") for term in text.split(";"))
        text = ",".join(devices for backend, _, devices in terms if backend in ("level_zero", "*"))
    return tuple(part.strip() for part in text.split(",") if part.strip())


def _hidden_by_selector(ids: Sequence[str], environ: Mapping[str, str]) -> str | None:
    """Intel's selector counts from 0 among the devices that the affinity mask has left."""
    selector = environ.get(_INTEL_SELECTOR)
    selected = set(_named(_INTEL_SELECTOR, selector))
    if selector is None or selected & {"*", "gpu"} or selected >= set(map(str, range(len(ids)))):
        return None
    return (
        f"{_setting(_INTEL_SELECTOR, selector)} applies on top of "
        f"{_setting(_INTEL, environ[_INTEL])} and hides it. Unset {_INTEL_SELECTOR}, and limit "
        f"a node's GPUs with {_INTEL} when starting Ray."
    )


def _read_tpu(
    ids: tuple[str, ...], environ: Mapping[str, str], node_resources: Mapping[str, float]
) -> Binding:
    mask = environ.get(_TPU)
    if mask is None:  # Ray sets none for a whole host
        right = len(ids) >= node_resources.get("TPU", 0)
    else:
        per_chip = int(environ.get("RAY_TPU_RESOURCE_PER_CHIP", 1))
        right = set(_named(_TPU, mask)) == {str(int(device) // per_chip) for device in ids}
    return Binding(ids, "xla", _TPU, mask, None if right else _mismatch(_TPU, environ))


def _mismatch(variable: str, environ: Mapping[str, str]) -> str:
    switch = f"RAY_EXPERIMENTAL_NOSET_{_INTEL if variable == _INTEL_SELECTOR else variable}"
    fix = f"Unset {switch}, so that Ray sets it." if switch in environ else _leave_to_ray(variable)
    return f"{_setting(variable, environ.get(variable))}. {fix}"


def _setting(variable: str, mask: str | None) -> str:
    return f"{variable} is not set" if mask is None else f"{variable}={mask!r}"


def _leave_to_ray(variable: str) -> str:
    return f"Let Ray set the mask: remove {variable} from runtime_env and from your own code."
