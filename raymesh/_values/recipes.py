"""Unpickles a skeleton into recipes, which record how it would be rebuilt and run no user code."""

import functools
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from raymesh._values.packed import Joiner
from raymesh._values.pieces import Region
from raymesh._values.slices import region_at

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_LONG_NAME = 200
_DEEP = 64


class Recipe:
    """Stands for an object. Its class has the name of what would have been called to make it."""

    parts: dict[str, Any]
    """The arguments and the attributes, each by its step in a path."""
    items: dict[Any, Any]
    """What a mapping holds."""
    arguments: tuple[Any, ...]
    attributes: Any = None
    """Those of a tensor."""
    region: Region | None = None
    settings: dict[str, Any] | None = None
    """The state of a wrapper subclass of `Tensor`."""
    name: str | None = None
    """What `name_of` has found."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Recipe":
        node = super().__new__(cls)
        node.arguments = arguments
        node.items = {}
        node.parts = {f"[{index}]": value for index, value in enumerate(arguments)}
        node.parts |= {f".{name}": value for name, value in keywords.items()}
        return node

    def __call__(self, *arguments: Any) -> "Recipe":
        return Recipe(*arguments)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict) and all(type(name) is str for name in state):
            self.parts |= {f".{name}": value for name, value in state.items()}
        else:
            self.parts[".state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.parts[f"[{len(self.parts)}]"] = value

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a recipe only stands for an object")


class LeafRecipe(Recipe):
    """Stands for a tensor or an array. Its one argument is the leaf's number."""


class SlicesRecipe(Recipe):
    """Stands for a `Slices`. Its arguments are the leaves, each with its region."""


class PerRankRecipe(Recipe):
    """Stands for a `PerRank`. Its one argument is the value."""


class DictRecipe(Recipe):
    """Stands for one of the standard library's subclasses of `dict`."""

    def __new__(cls, *_arguments: Any) -> "DictRecipe":
        node = super().__new__(cls)
        assert isinstance(node, DictRecipe)
        return node


def read_recipes(skeleton: bytes, regions: Sequence[Region | None] = ()) -> Any:
    """`regions` are those of a skeleton with numbered pieces."""
    reader = _RecipeReader(io.BytesIO(skeleton), buffers=itertools.repeat(b""))
    reader.parts = _PARTS | {
        "piece": lambda local, number, _: _held(local, regions[number]),
        "piece_list": lambda views, first: _all_held(views, regions[first : first + len(views)]),
    }
    return reader.load()


def join_without_objects(skeleton: bytes, parts: dict[str, Callable[..., Any]]) -> Any:
    """The value around its real leaves, with a recipe in place of each object."""
    reader = _RecipeReader(io.BytesIO(skeleton), buffers=itertools.repeat(b""))
    reader.dictionary = lambda *_: {}
    reader.parts = parts | {"load_class": _class_by_value}
    return reader.load()


def are_plain(keys: Iterable[Any]) -> bool:
    """Whether `repr` names these keys, in a recipe and in the value itself."""
    return _ATOMS.issuperset(map(type, keys))


def steps_to(mapping: dict[Any, Any], depth: int = _DEEP) -> list[str]:
    """Each key's step in a path. Keys that differ only by identity are numbered in their order."""
    if are_plain(mapping):
        names = list(map(repr, mapping))
    else:
        names = [name_of(key, depth) for key in mapping]
    if len(set(names)) < len(names):
        numbers = {name: itertools.count() for name in names}
        names = [f"{name} #{n}" if (n := next(numbers[name])) else name for name in names]
    return [f"[{name}]" for name in names]


def name_of(value: Any, depth: int = _DEEP) -> str:
    """A text that is the same in every process for objects of one class and one content."""
    if isinstance(value, type):
        return value.__name__
    if not isinstance(value, Recipe | dict | list | tuple | set | frozenset):
        return repr(value)
    if not depth:
        return "..."
    if isinstance(value, Recipe):
        if value.name is None:
            value.name = "..."  # An object may hold itself.
            value.name = _shortened(_name_of_recipe(value, depth - 1))
        return value.name
    if isinstance(value, dict):
        return _shortened(f"{{{', '.join(_named_items(value, depth - 1))}}}")
    names = [name_of(each, depth - 1) for each in value]
    if isinstance(value, set | frozenset):
        return _shortened(f"{{{', '.join(sorted(names))}}}")
    if isinstance(value, list):
        return _shortened(f"[{', '.join(names)}]")
    return _shortened(f"({', '.join(names)}{',' * (len(names) == 1)})")


def _name_of_recipe(recipe: Recipe, depth: int) -> str:
    names = [name_of(part, depth) for step, part in recipe.parts.items() if step[0] == "["]
    names += sorted(
        f"{step[1:]}={name_of(part, depth)}"
        for step, part in recipe.parts.items()
        if step[0] == "."
    )
    return f"{type(recipe).__name__}({', '.join(names + _named_items(recipe.items, depth))})"


def _named_items(mapping: dict[Any, Any], depth: int) -> list[str]:
    items = zip(steps_to(mapping, depth), mapping.values(), strict=True)
    return sorted(f"{step[1:-1]}: {name_of(value, depth)}" for step, value in items)


def _shortened(name: str) -> str:
    import xxhash

    if len(name) <= _LONG_NAME:
        return name
    return f"{name[: _LONG_NAME // 2]}...{xxhash.xxh3_128_hexdigest(name.encode())}"


def _held(local: Recipe, region: Region | None) -> Recipe:
    local.region = region
    return local


def _all_held(views: list[Recipe], regions: Iterable[Region | None]) -> Recipe:
    return SlicesRecipe(*map(_held, views, regions))


def _wrapper(*arguments: Any) -> Recipe:
    node, state = Recipe(*arguments), arguments[-1]
    parts = state if isinstance(state, tuple) else (state,)  # With slots, it is two.
    node.settings = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
    return node


@functools.lru_cache(maxsize=4096)
def _recipe_class(_origin: object, name: str) -> type[Recipe]:
    """Classes and functions may be keys too, so each has a stand-in of its own."""
    return type(name.rpartition(".")[2], (Recipe,), {})


@functools.lru_cache(maxsize=64)
def _class_by_value(pickled: bytes) -> type[Recipe]:
    """Of the arguments from which cloudpickle rebuilds a class, the first text is its name."""
    arguments = getattr(read_recipes(pickled), "arguments", ())
    return _recipe_class(pickled, next((each for each in arguments if type(each) is str), "class"))


_PARTS: dict[str, Any] = {
    "leaf": LeafRecipe,
    "PerRank": PerRankRecipe,
    "load_class": _class_by_value,
    "_subclassed": lambda _kind, inner, _requires_grad: inner,
    "_array_subclassed": lambda _kind, inner: inner,
    "_set_attributes": lambda node, attributes: setattr(node, "attributes", attributes),
    "_dtensor": lambda local, region, *_: _held(local, region and Region(*region)),
    "_slice": lambda local, *where: _held(local, region_at(*where)),
    "_slices": lambda views, extents: _all_held(views, itertools.starmap(region_at, extents)),
}


class _RecipeReader(Joiner):
    """Sees through a tensor's class, so that any two classes can be paired."""

    dictionary: Callable[..., Any] = DictRecipe

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return _wrapper
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return self.dictionary
        if self.is_part(module, name):
            return self.parts[name]
        return _recipe_class(module, name)
