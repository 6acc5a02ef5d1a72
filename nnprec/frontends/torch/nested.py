"""Names for the tensors in what a module takes or returns."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from itertools import count
from types import FunctionType, ModuleType
from typing import Any

import torch

Keys = tuple[Any, ...]


def named_outputs(
    returned: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> dict[str, Any]:
    """A lone tensor is `output`, a tuple's are `output.0` and so on, and a dict's have its keys.

    Any other object's, such as a distribution's, have the names of its attributes. A complex
    tensor is given as its parts.
    """
    named: dict[str, Any] = {}
    for keys, tensor in tensors_in(returned, is_leaf, in_objects=True):
        name = stem = dotted(keys if keys and isinstance(keys[0], str) else ("output", *keys))
        numbers = count(2)
        while name in named:  # as in {"a.b": x, "a": {"b": y}}
            name = f"{stem}_{next(numbers)}"
        is_complex = torch.is_tensor(tensor) and tensor.is_complex()
        named[name] = torch.view_as_real(tensor.resolve_conj()) if is_complex else tensor
    return named


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def tensors_in(
    value: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor, *, in_objects: bool = False
) -> Iterator[tuple[Keys, Any]]:
    def search(x: Any, keys: Keys, outer: frozenset[int]) -> Iterator[tuple[Keys, Any]]:
        if is_leaf(x):
            yield keys, x
        elif id(x) not in outer:  # an object may refer to what holds it
            for key, part in _parts(x, in_objects):
                yield from search(part, (*keys, key), outer | {id(x)})

    return search(value, (), frozenset())


def _parts(value: Any, in_objects: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), part) for key, part in value.items()]
    if isinstance(value, list | tuple | deque | ValuesView):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    if not in_objects or _is_state(value):
        return ()
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *slots]
    return [(name, getattr(value, name, None)) for name in names if not name.startswith("__")]


def _is_state(value: Any) -> bool:
    """Code, or transformers' cache of keys and values, which only the next call reads."""
    is_cache = any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)
    return is_cache or isinstance(value, torch.nn.Module | type | ModuleType | FunctionType)
