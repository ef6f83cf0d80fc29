"""How many members a group wants, and what each holds."""

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Literal

from raymesh._public_names import public
from raymesh.errors import ConfigError


@public
@dataclass(frozen=True)
class TpuSlice:
    """A kind of TPU slice, such as `TpuSlice("v6e", "4x4")`."""

    accelerator_type: str
    topology: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", str(self.topology)):
            raise ConfigError(f"a TPU topology looks like '4x4' or '2x2x4', not {self.topology!r}")
        if not re.fullmatch(r"v\d\w*", tpu_version(self)):
            raise ConfigError(
                f"a TPU type looks like 'v6e' or 'TPU-V6E', not {self.accelerator_type!r}"
            )


class DoubledSlice(TpuSlice):
    """One whose hosts count two of Ray's `TPU` resources to a chip, as v7x's may."""


_Default = float
"""Release 0.2 pickled the default `stuck_timeout` as an instance of this name."""

_RESOURCE_NAME = re.compile(r"(?!node:__internal_implicit_resource_).{1,1024}", re.DOTALL)
"""Any other makes Ray abort the coordinator or a raylet."""
_MOST_MEMBERS = 20_000  # Ray takes seconds over a larger placement group, while everybody waits.
_LARGEST_AMOUNT = 1e14  # Ray counts ten-thousandths in 64 bits.
_SINGLE_CORE = ("v5litepod", "v6e")


@public
@dataclass(frozen=True)
class Scale:
    """Between `min` and `max` members, each holding `cpus`, `gpus` and `resources`.

    docs/scaling.md describes every field.
    """

    min: int
    max: int | None = None
    _: KW_ONLY
    cpus: float = 1
    gpus: float = 0
    resources: Mapping[str, float] | None = None
    labels: Mapping[str, str] | None = None
    placement: Literal["pack", "spread", "strict_spread"] = "pack"
    priority: int = 0
    resize_interval: float = 10.0
    grace: float = 60.0
    timeout: float = 300.0
    tpu: TpuSlice | None = None
    stuck_timeout: float = 5.0

    def __post_init__(self) -> None:
        if self.max is None:
            object.__setattr__(self, "max", self.min)
        for name in ("min", "max", "priority"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise ConfigError(f"Scale's {name} must be a whole number, not {value!r}")
        if not 1 <= self.min <= max_size(self):
            raise ConfigError(f"Scale needs 1 <= min <= max, not min={self.min}, max={self.max}")
        if self.min > _MOST_MEMBERS:
            raise ConfigError(f"Ray can't reserve {self.min} members at once: lower Scale's min")
        for name in ("resize_interval", "grace", "timeout", "stuck_timeout"):
            _check_number(name, getattr(self, name))
        if self.placement not in ("pack", "spread", "strict_spread"):
            raise ConfigError(
                f"placement must be 'pack', 'spread' or 'strict_spread', not {self.placement!r}"
            )
        self._check_resources()
        if self.tpu is not None:
            self._check_slices(self.tpu)

    def _check_resources(self) -> None:
        for name in ("resources", "labels"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, Mapping):
                raise ConfigError(f"Scale's {name} must be a dict, not {value!r}")
        extra = self.resources or {}
        if "CPU" in extra or "GPU" in extra:
            raise ConfigError("ask for CPUs and GPUs with cpus= and gpus=, not in resources=")
        for name, amount in {"cpus": self.cpus, "gpus": self.gpus, **extra}.items():
            if not (isinstance(name, str) and _RESOURCE_NAME.fullmatch(name)):
                raise ConfigError(f"Ray can't reserve a resource named {name!r:.80}")
            _check_number(name, amount)
            if amount > _LARGEST_AMOUNT or 0 < amount < 1e-4:
                raise ConfigError(f"Ray can't reserve {amount} of {name}")
        if self.gpus > 1 and self.gpus % 1:
            raise ConfigError(f"gpus above 1 must be a whole number, not {self.gpus}")
        for key, value in (self.labels or {}).items():
            if not (isinstance(key, str) and isinstance(value, str)):
                raise ConfigError(f"labels map strings to strings, not {key!r} to {value!r}")

    def _check_slices(self, tpu: TpuSlice) -> None:
        if not isinstance(tpu, TpuSlice):
            raise ConfigError(f"tpu must be a raymesh.TpuSlice, not {tpu!r}")
        asked, whole = bundle_of(self).get("TPU", 0), slice_resources(tpu)
        # A single host may yet turn out to count its chips twice.
        if not asked or (whole % asked and not asked == 2 * whole == 2 * host_resources(tpu)):
            raise ConfigError(f"{asked:g} TPUs a member don't divide a slice of {whole}")
        if self.min % size_step(self) or max_size(self) % size_step(self):
            raise ConfigError(
                f"a {tpu.topology} slice holds {size_step(self)} members, so min and max must be "
                f"multiples of {size_step(self)}, not {self.min} and {self.max}"
            )


ScaleLike = Scale | int | tuple[int, int]


def as_scale(scale: ScaleLike) -> Scale:
    if isinstance(scale, Scale):
        return scale
    if isinstance(scale, tuple | list):
        if len(scale) != 2:
            raise ConfigError(f"scale takes a count, (min, max) or a Scale, not {scale!r}")
        return Scale(*scale)
    return Scale(scale)


def plain_scale(scale: Scale) -> Scale:
    """An equal one of built-in types, so that the coordinator loads nothing of the user's."""
    text = str.__str__
    tpu = scale.tpu and TpuSlice(f"{scale.tpu.accelerator_type!s}", text(scale.tpu.topology))
    return Scale(
        int(scale.min),
        int(max_size(scale)),
        cpus=float(scale.cpus),
        gpus=float(scale.gpus),
        resources={text(key): float(value) for key, value in (scale.resources or {}).items()},
        labels={text(key): text(value) for key, value in (scale.labels or {}).items()},
        placement=text(scale.placement),  # type: ignore[arg-type]
        priority=int(scale.priority),
        resize_interval=float(scale.resize_interval),
        grace=float(scale.grace),
        timeout=float(scale.timeout),
        tpu=tpu,
    )


# These are functions because a property of a public class would be public too.


def max_size(scale: Scale) -> int:
    return scale.min if scale.max is None else scale.max


def bundle_of(scale: Scale) -> dict[str, float]:
    """What one member holds, under Ray's resource names."""
    chips = {"TPU": host_resources(scale.tpu)} if scale.tpu else {}
    asked = {"CPU": scale.cpus, "GPU": scale.gpus, **chips, **(scale.resources or {})}
    return {name: float(amount) for name, amount in asked.items() if amount}


def size_step(scale: Scale) -> int:
    """How many members come and go together."""
    return math.ceil(slice_resources(scale.tpu) / bundle_of(scale)["TPU"]) if scale.tpu else 1


def shape_of(scale: Scale) -> Hashable:
    """The same for scales whose members fit in the same places."""
    apart = scale.placement == "strict_spread"
    return (*bundle_of(scale).items(),), (*(scale.labels or {}).items(),), apart, scale.tpu


def tpu_version(tpu: TpuSlice) -> str:
    """As Ray spells it."""
    version = str(tpu.accelerator_type).lower().removeprefix("tpu-").split("-")[0]
    return "v5litepod" if version == "v5e" else version


def slice_resources(tpu: TpuSlice) -> int:
    """How much of the resource `TPU` a slice has."""
    return _chip_count(tpu) * (2 if isinstance(tpu, DoubledSlice) else 1)


def host_resources(tpu: TpuSlice) -> int:
    single_host_limit = 8 if tpu_version(tpu) in _SINGLE_CORE else 4
    hosts = 1 if _chip_count(tpu) <= single_host_limit else _chip_count(tpu) / 4
    return round(slice_resources(tpu) / hosts)


def head_resource(tpu: TpuSlice) -> str:
    """The resource of a slice's first host, by which the autoscaler knows a kind of slice."""
    cores = _chip_count(tpu) * (1 if tpu_version(tpu) in _SINGLE_CORE else 2)
    return f"TPU-{tpu_version(tpu)}-{cores}-head"


def _chip_count(tpu: TpuSlice) -> int:
    return math.prod(map(int, tpu.topology.split("x")))


def _check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise ConfigError(f"Scale's {name} must be a number from 0 up, not {value!r}")
