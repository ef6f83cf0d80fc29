"""Splits any picklable value into a parcel."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from raymesh.errors import ConfigError
from raymesh.transport import _leaves
from raymesh.transport._memory import ADDRESS_SPACE
from raymesh.transport._parcel import Parcel, leaf
from raymesh.transport._shortcuts import Shortcuts
from raymesh.transport._staging import Item, fence


@functools.cache
def splitter(base: type[pickle.Pickler] = pickle.Pickler) -> Callable[..., Parcel]:
    """The function that splits values. Members pass Ray's pickler, which knows their classes."""
    fall_back = getattr(base, "reducer_override", lambda _self, _value: NotImplemented)
    plain_specs: dict[Any, tuple[Any, ...]] = {}

    class Splitter(base):  # type: ignore[valid-type, misc]
        def __init__(self, filling: bool) -> None:
            self.file = io.BytesIO()
            super().__init__(self.file, protocol=5)
            self.filling = filling
            self.tensor_types = _leaves.plain_tensor_types()
            self.leaves: list[Any] = []
            self.items: list[Item] = []
            self.specs: list[tuple[Any, ...]] = []
            self.places: list[Any] = []
            self.devices: set[Any] = set()

        def split(self, value: Any) -> Parcel:
            self.dump(value)
            aliases = self.find_aliases()
            manifest = pickle.dumps((self.specs, aliases), 5) if self.specs else b""
            head = (self.file.getvalue(), manifest)
            return Parcel(head, self.leaves, self.items, fence(self.devices))

        def reducer_override(self, value: Any) -> Any:
            kind = type(value)
            if kind in self.tensor_types:
                # A kind of host tensor seen before. This runs for each of thousands of tensors.
                try:
                    key = (value.dtype, value.shape, value.requires_grad, kind)
                    plain = value.is_cpu and value.is_contiguous() and not value.is_neg()
                    start = value.data_ptr()
                except RuntimeError:  # Sparse and nested tensors lack some of these.
                    plain = False
                if plain and not value.__dict__:
                    if spec := plain_specs.get(key):
                        self.leaves.append(value)
                        self.items.append(ADDRESS_SPACE[start : start + spec[0]])
                        self.specs.append(spec)
                        self.places.append(start)
                        return leaf, (len(self.places) - 1,)
                    if not (value.is_quantized or value.is_complex()):
                        if len(plain_specs) > 10_000:
                            plain_specs.clear()
                        plain_specs[key] = tuple(_leaves.describe(value)[0])
                        return self.reducer_override(value)
            elif value is leaf:
                return NotImplemented
            elif _leaves.is_plain_array(value):
                return self.add(value)
            elif not isinstance(value, self.tensor_types):
                return fall_back(self, value)
            return _leaves.reduce_tensor(value, self.add, filling=self.filling)

        def add(self, value: Any) -> tuple[Any, ...]:
            if self.filling:
                _leaves.check_fillable(value)
            spec, item, place = _leaves.describe(value)
            if spec.device != "cpu":
                self.devices.add(value.device)
            self.leaves.append(value)
            self.items.append(item)
            self.specs.append(tuple(spec))
            self.places.append(place)
            return leaf, (len(self.places) - 1,)

        def find_aliases(self) -> dict[int, int]:
            aliases: dict[int, int] = {}
            if len(set(self.places)) < len(self.places):
                first: dict[Any, int] = {}
                for index, (place, spec) in enumerate(zip(self.places, self.specs, strict=True)):
                    primary = first.setdefault((place, spec[0]), index)
                    if primary != index and spec[0]:
                        aliases[index] = primary
                        if type(self.items[index]) is memoryview:
                            self.items[index] = self.items[primary]
            return aliases

    def split(value: Any, filling: bool) -> Parcel:
        try:
            return Splitter(filling).split(value)
        except ConfigError:
            raise
        except Exception as error:
            what = "`into`" if filling else "the value"
            raise ConfigError(f"{what} can't be pickled: {error}") from error

    return Shortcuts(split)
