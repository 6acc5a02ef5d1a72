"""Names for the tensors in what a module takes or returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Keys = tuple[Any, ...]


def named_outputs(
    returned: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor
) -> dict[str, Any]:
    """A lone tensor is `output`, a tuple's are `output.0` and so on, and a dict's have its keys."""
    return {
        dotted(keys if keys and isinstance(keys[0], str) else ("output", *keys)): tensor
        for keys, tensor in tensors_in(returned, is_leaf)
    }


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def tensors_in(
    value: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor, keys: Keys = ()
) -> Iterator[tuple[Keys, Any]]:
    """Other objects, such as a cache of keys and values, are passed over."""
    parts: Mapping[Any, Any] = {}
    if is_leaf(value):
        yield keys, value
    elif isinstance(value, Mapping):
        parts = {str(key): part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        parts = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    for key, part in parts.items():
        yield from tensors_in(part, is_leaf, (*keys, key))
