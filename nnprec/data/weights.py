"""A YAML network's parameters: read from a file by PyTorch's names, or drawn.

Where a state dict has other names, as an nn.Sequential's does, its modules are matched in order.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from nnprec.config.layers import Init
from nnprec.data.arrays import open_data
from nnprec.data.checkpoints import (
    ENDINGS,
    dequantised,
    describes_codes,
    main_file,
    open_checkpoint,
)
from nnprec.data.draws import DrawnParameter, Fill
from nnprec.data.stored import first_index, plain_if_small
from nnprec.errors import UserError, first_few, nearest
from nnprec.graph.nodes import LazyArray
from nnprec.limits import MAX_PARAMETERS, MAX_TENSOR_VALUES
from nnprec.numerics.arrays import Array, Shape, extreme_in
from nnprec.results import Note, WeightsOrigin

_BIAS_SCALE = 0.1  # of the weights' RMS: enough to be rounded and added like a trained bias
_BOOKKEEPING = "num_batches_tracked"

Modules = Mapping[str, Mapping[str, Shape]]  # each module's tensors


def filled(value: float) -> Fill:
    return Fill("constant", (value,))


def initialisers(init: Init, fan_in: int, fan_out: int) -> tuple[Fill, Fill]:
    """For a layer's weights and for its biases."""
    rms = {
        "lecun": math.sqrt(1 / fan_in),
        "he": math.sqrt(2 / fan_in),
        "xavier": math.sqrt(2 / (fan_in + fan_out)),
        "sign": 1.0,
        "normal": math.hypot(init.mean, init.std),
        "uniform": math.hypot((init.low + init.high) / 2, (init.high - init.low) / math.sqrt(12)),
    }[init.type]
    weights = Fill("normal", (0.0, rms))
    if init.type == "sign":
        weights = Fill("choice", (-1.0, 1.0))
    elif init.type == "normal":
        weights = Fill("normal", (init.mean, init.std))
    elif init.type == "uniform":
        weights = Fill("uniform", (init.low, init.high))
    return weights, Fill("normal", (0.0, _BIAS_SCALE * rms))


class Weights:
    """Hands out lazy parameters. A stored one is read once here, to check it."""

    def __init__(self, source: Path | Mapping[str, Array] | None, seed: int) -> None:
        source = main_file(source) if isinstance(source, Path) else source
        self.source, self.seed = source, seed
        self.origin = str(source) if isinstance(source, Path) else "the state dict"
        self.stored = (
            open_checkpoint(source)
            if isinstance(source, Path)
            else open_data(source or {}, self.origin)
        )
        if "" in self.stored:
            raise UserError("weights need names", place=self.origin, hint=f"use {ENDINGS}")
        self.stored = {k: x for k, x in self.stored.items() if not k.endswith(_BOOKKEEPING)}
        self.scales = {name: x for name, x in self.stored.items() if describes_codes(name)}
        self.unused = dict.fromkeys(self.stored)
        self.count = 0
        self.drawn: dict[str, Shape] = {}
        self.modules: dict[str, str] = {}  # by layer, where the names differ
        self.doubt: str | None = None  # why they could not be matched
        self.scaled = False

    def has_any_of(self, layers: Iterable[str]) -> bool:
        return not {name.rpartition(".")[0] for name in self.stored}.isdisjoint(layers)

    def match(self, layers: Modules, *, named: bool) -> None:
        """By order and shape. Where the user `named` the layers, only numbered modules match."""
        modules = by_module({k: x.shape for k, x in self.stored.items() if k not in self.scales})
        try:
            if not named or all(map(_is_numbered, modules)):
                self.modules = _match_modules(layers, modules)
        except ValueError as doubt:
            self.doubt = f"nor do the tensors match in order, since {doubt}"

    def take(
        self, name: str, shape: Shape, fill: Fill, *, absent: str | None = None
    ) -> tuple[Array | LazyArray, float]:
        """The values and their `extreme`, as `Builder.parameter` takes them.

        `absent` says how to tell nnprec that the layer has no such tensor.
        """
        self.count += (size := math.prod(shape))
        if size > MAX_TENSOR_VALUES:
            limit = f"{MAX_TENSOR_VALUES:,} for one tensor"
            raise ValueError(f"{size:,} parameters are past the limit of {limit}")
        if self.count > MAX_PARAMETERS:
            raise ValueError(f"{self.count:,} parameters are past the limit of {MAX_PARAMETERS:,}")
        if self.source is not None:
            layer, tensor = _split_name(name)
            if layer in self.modules:
                name = f"{self.modules[layer]}.{tensor}".removeprefix(".")
            return self._read(name, shape, absent)
        self.drawn[name] = shape
        return DrawnParameter(self.seed, name, shape, fill), 0.0

    def assumptions(self) -> list[Note]:
        if self.source is None:
            return [WeightsOrigin(None)] if self.drawn else []
        origin = self.source.name if isinstance(self.source, Path) else "the arrays given"
        notes: list[Note] = [WeightsOrigin(origin, tuple(self.unused))]
        if self.modules:
            pairs = first_few([f"{layer} is '{module}'" for layer, module in self.modules.items()])
            notes.append(f"Tensors were matched to layers in order, by their shapes: {pairs}.")
        if self.scaled:
            notes.append("Quantised weights were multiplied by their scales, and count as exact.")
        return notes

    def _read(self, name: str, shape: Shape, absent: str | None) -> tuple[Array | LazyArray, float]:
        if name not in self.stored:
            hint = self.doubt or absent or nearest(name, self.unused)
            hint = hint or f"it has {', '.join([*self.stored][:8]) or 'none'}"
            raise UserError(f"{self.origin} has no tensor '{name}'", hint=hint)
        stored = self.stored[name]
        if stored.shape != shape:
            cause = f"{stored.place} has the shape {list(stored.shape)}, not {list(shape)}"
            transposed = stored.shape == shape[::-1]
            raise UserError(
                cause, hint="the layout is PyTorch's: [out, in]" if transposed else None
            )
        parameter, scales = dequantised(name, {**self.scales, name: stored})
        with np.errstate(all="ignore"):  # what is not finite is refused below
            values = parameter.read()
            ends = np.array([values.min(), values.max()])  # both are NaN if any value is
        rules: dict[str, Callable[[Array], Array]] = {"weights must be finite": np.isfinite}
        if name.endswith(".running_var"):
            rules["a variance cannot be negative"] = lambda x: x >= 0
        if name.endswith(".std"):
            rules["a standard deviation to divide by must be above 0"] = lambda x: x > 0
        for rule, holds in rules.items():
            if not holds(ends).all():
                position = first_index(~holds(values))
                value = str(values[*position]).replace("nan", "NaN")
                raise UserError(f"{stored.place} has {value} at {position}, but {rule}")
        for used in (name, *scales):
            self.unused.pop(used, None)
        self.scaled |= bool(scales)
        return plain_if_small(parameter), extreme_in(ends, stored.dtype)


def _split_name(name: str) -> tuple[str, str]:
    """A tensor's module, and its name within that. Attention owns its `out_proj`."""
    found = re.fullmatch(r"(?:(.*?)\.)??((?:out_proj\.)?[^.]*)", name, re.DOTALL)
    assert found
    return found[1] or "", found[2]


def by_module(shapes: Mapping[str, Shape]) -> Modules:
    modules: dict[str, dict[str, Shape]] = {}
    for name, shape in shapes.items():
        module, tensor = _split_name(name)
        modules.setdefault(module, {})[tensor] = shape
    return modules


def _is_numbered(module: str) -> bool:
    return any(part.isdecimal() for part in module.split("."))


def _match_modules(layers: Modules, modules: Modules) -> dict[str, str]:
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
    return [(len(part) if part.isdecimal() else 0, part) for part in module.split(".")]


def _precedes(first: str, second: str) -> bool:
    """Whether the two part ways at numbers, of which the first's is the smaller."""
    for one, other in zip(_sort_key(first), _sort_key(second), strict=False):
        if one != other:
            return one[1].isdecimal() and other[1].isdecimal() and one < other
    return False
