"""Matches a state dict's modules to layers that have other names, as an nn.Sequential's do."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

from nnprec.numerics.arrays import Shape

Modules = Mapping[str, Mapping[str, Shape]]  # each module's tensors


def split(name: str) -> tuple[str, str]:
    """A tensor's module, and its name within that. Attention owns its `out_proj`."""
    found = re.fullmatch(r"(?:(.*?)\.)??((?:out_proj\.)?[^.]*)", name, re.DOTALL)
    assert found
    return found[1] or "", found[2]


def by_module(shapes: Mapping[str, Shape]) -> Modules:
    modules: dict[str, dict[str, Shape]] = {}
    for name, shape in shapes.items():
        module, tensor = split(name)
        modules.setdefault(module, {})[tensor] = shape
    return modules


def is_numbered(module: str) -> bool:
    return any(part.isdecimal() for part in module.split("."))


def match(layers: Modules, modules: Modules) -> dict[str, str]:
    """Each layer's module. A ValueError says what leaves a doubt.

    Files may sort their names, so only the numbers in them tell an order.
    """
    alike: dict[frozenset[tuple[str, Shape]], list[str]] = {}
    for module in sorted(modules, key=_sort_key):
        alike.setdefault(frozenset(modules[module].items()), []).append(module)
    for first, second in (pair for group in alike.values() for pair in pairwise(group)):
        if not _precedes(first, second):
            raise ValueError(f"'{first}' and '{second}' have the same shapes, and no known order")
    matched = {}
    for layer, tensors in layers.items():
        if not (candidates := alike.get(frozenset(tensors.items()))):
            shapes = ", ".join(f"{name} {list(shape)}" for name, shape in tensors.items())
            raise ValueError(f"no module is left with just the tensors of '{layer}': {shapes}")
        matched[layer] = candidates.pop(0)
    if spare := [module for group in alike.values() for module in group]:
        raise ValueError(f"no layer is left for '{spare[0]}'")
    _require_order(matched.values())
    return matched


def _require_order(modules: Iterable[str]) -> None:
    latest: dict[tuple[str, ...], str] = {}  # under each parent
    for module in modules:
        parts = module.split(".")
        for parent in (tuple(parts[:depth]) for depth, x in enumerate(parts) if x.isdecimal()):
            if _precedes(module, earlier := latest.get(parent, module)):
                raise ValueError(f"the shapes would put '{earlier}' before '{module}'")
            latest[parent] = module


def _sort_key(module: str) -> list[tuple[int, str]]:
    """Of two numbers, the longer is the larger: 10 comes after 9."""
    return [(len(part) * part.isdecimal(), part) for part in module.split(".")]


def _precedes(first: str, second: str) -> bool:
    """Whether the two part ways at numbers, of which the first's is the smaller."""
    for one, other in zip(_sort_key(first), _sort_key(second), strict=False):
        if one != other:
            return one[1].isdecimal() and other[1].isdecimal() and one < other
    return False
