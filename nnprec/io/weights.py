"""A YAML network's parameters: read from a file by PyTorch's names, or drawn."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from nnprec.errors import UserError, nearest
from nnprec.io.arrays import Stored, first_index, open_arrays
from nnprec.io.config.layers import Init
from nnprec.io.draws import draw, generator
from nnprec.io.limits import MAX_PARAMETERS
from nnprec.numerics.arrays import Array, Shape

_BIAS_SCALE = 0.1  # of the weights' RMS: enough to be rounded and added like a trained bias
_ENDINGS = ".safetensors or .npz"

Fill = Callable[[np.random.Generator, Shape], Array]


def filled(value: float) -> Fill:
    return lambda _, shape: np.full(shape, value)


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

    def weights(random: np.random.Generator, shape: Shape) -> Array:
        if init.type == "sign":
            return random.choice([-1.0, 1.0], shape)
        if init.type in ("normal", "uniform"):
            return draw(random, init, shape)
        return random.normal(0, rms, shape)

    return weights, lambda random, shape: random.normal(0, _BIAS_SCALE * rms, shape)


class Weights:
    """Drawn arrays stay empty until `finish`, so that a mistake further down is refused quickly."""

    def __init__(self, source: Path | Mapping[str, Array] | None, seed: int) -> None:
        self.path, self.seed = source, seed
        self.stored = open_arrays(source, _ENDINGS) if isinstance(source, Path) else {}
        if "" in self.stored:
            raise UserError("weights need names", place=str(source), hint=f"use {_ENDINGS}")
        if isinstance(source, Mapping):
            self.stored = {k: Stored.holding(x, f"the weights: '{k}'") for k, x in source.items()}
        self.unused = dict.fromkeys(self.stored)
        self.count = 0
        self.pending: list[tuple[str, Array, Fill]] = []

    def take(self, name: str, shape: Shape, fill: Fill, *, absent: str | None = None) -> Array:
        """`absent` says how to tell nnprec that the layer has no such tensor."""
        self.count += math.prod(shape)
        if self.count > MAX_PARAMETERS:
            raise ValueError(f"{self.count:,} parameters are past the limit of {MAX_PARAMETERS:,}")
        if self.path is not None:
            return self._read(name, shape, absent)
        array = np.empty(shape)
        self.pending.append((name, array, fill))
        return array

    def finish(self) -> list[str]:
        """Draws what is pending, and returns the assumptions for the report."""
        for name, array, fill in self.pending:
            array[...] = fill(generator(self.seed, name), array.shape)
        if self.path is None:
            return ["Weights were drawn at random, not trained."] if self.pending else []
        read = f"Weights were read from {getattr(self.path, 'name', 'the arrays given')}"
        if unused := [name for name in self.unused if not name.endswith("num_batches_tracked")]:
            more = f" and {len(unused) - 5:,} more" * (len(unused) > 5)
            return [f"{read}, where no layer uses {', '.join(unused[:5])}{more}."]
        return [f"{read}."]

    def _read(self, name: str, shape: Shape, absent: str | None) -> Array:
        if name not in self.stored:
            hint = absent or nearest(name, self.unused) or f"it has {', '.join([*self.stored][:8])}"
            raise UserError(f"{self.path} has no tensor '{name}'", hint=hint)
        stored = self.stored[name]
        if stored.shape != shape:
            cause = f"{stored.place} has the shape {list(stored.shape)}, not {list(shape)}"
            transposed = stored.shape == shape[::-1]
            raise UserError(
                cause, hint="the layout is PyTorch's: [out, in]" if transposed else None
            )
        values = stored.read()
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        rules = {"weights must be finite": np.isfinite(values)}
        if name.endswith(".running_var"):
            rules["a variance cannot be negative"] = values >= 0
        for rule, holds in rules.items():
            if not holds.all():
                position = first_index(~holds)
                value = str(values[*position]).replace("nan", "NaN")
                raise UserError(f"{stored.place} has {value} at {position}, but {rule}")
        self.unused.pop(name, None)
        return values
