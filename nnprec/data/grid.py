"""How the samples lie among a quantiser's levels: on them already, between them, or outside."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.model import Samples
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import Stream, stream_key, uniform
from nnprec.numerics.quantizers import Quantizer, is_clipped

_MOST_OFF = 1 / 8  # of a step: k / 255 in float16, or typed to three decimals, is within it
_STORED = 2.0**-24  # of a value: what storing a level in float32 moves it by
_CHANCE = 1e-4  # that values which ignore the levels are taken to lie on them
_FINEST = 2.0**-50  # the least step that float64 resolves well, as a part of the value


@dataclass(frozen=True)
class GridFit:
    """Each array has one item for each feature."""

    on_grid: Array
    clipped: Array  # the part of the values
    too_fine: Array  # float64 cannot tell the levels apart

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, quantizer: Quantizer, chunks: Iterable[Array], features: int) -> "GridFit":
        """`chunks` have samples along their first axis. Clipped values say nothing of the grid."""
        count, inside = 0, np.zeros(features)
        off, stored_off, size, coarsest = np.zeros((4, features))
        least, most = np.full(features, math.inf), np.full(features, -math.inf)
        for chunk in chunks:
            x = chunk.real.astype(np.float64)
            step, kept = quantizer.step_at(x), ~is_clipped(quantizer, x)
            distance = abs(x - quantizer.nearest(x))
            count += x.size // features
            inside += kept.reshape(len(x), features, -1).sum((0, 2))
            for found, values in (
                (off, distance / step),
                (stored_off, (distance - _STORED * abs(x)) / step),
                (size, abs(x) / step),
                (coarsest, step),
                (most, x),
            ):
                np.fmax(found, _largest(values, kept, features), out=found)
            least = np.fmin(least, -_largest(-x, kept, features))
        # The chance that values at n different levels are all within d steps of them is (2 d)^n.
        levels = np.fmax(np.fmin(inside, np.floor((most - least) / coarsest) + 1), 1)
        on_grid = (off <= _MOST_OFF) & (stored_off <= _CHANCE ** (1 / levels) / 2)
        return cls(on_grid & (inside > 0), 1 - inside / count, size > 1 / _FINEST)


def _largest(values: Array, kept: Array, features: int) -> Array:
    """By feature. An exact 0 has no step in significant digits, and its NaN is passed over."""
    values = np.where(kept, values, -math.inf).reshape(len(values), features, -1)
    return np.asarray(np.fmax.reduce(values, (0, 2)))


@dataclass(frozen=True)
class TrueValues:
    """Samples in which each value that lies on a level is drawn from those that round to it.

    The reference takes these, and the quantiser gives a simulation the recorded ones back. Adding
    the error to the recorded ones would not do: a narrow input format could round it away again.
    """

    recorded: Samples
    grids: Mapping[str, tuple[Quantizer, Array]]  # by input, with where it is on the grid
    seed: int

    @property
    def count(self) -> int:
        return self.recorded.count

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        arrays = dict(self.recorded.read(start, stop))
        for name, (quantizer, on_grid) in self.grids.items():
            x = arrays[name].real.astype(np.float64)
            key = stream_key(self.seed, zlib.crc32(name.encode()), zlib.crc32(b"true values"))
            draws = uniform(Stream(key, start * math.prod(x.shape[1:])), x.shape)
            low, high = quantizer.cell(quantizer.nearest(x))
            moves = on_grid & ~is_clipped(quantizer, x)
            arrays[name] = np.where(moves, low + draws * (high - low), arrays[name])
        return arrays

    def part(self, start: int, stop: int) -> Samples:
        return replace(self, recorded=self.recorded.part(start, stop))
