"""Fits the declared `noise` and `quantize` to the samples, and takes them out again.

Samples that lie on the quantiser's levels were rounded when they were recorded. Their true values
are then unknown, and are drawn.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.config.input import Features, InputConfig
from nnprec.engine.model import Box, Model, Samples
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Array
from nnprec.numerics.quantizers import Quantizer, is_clipped
from nnprec.results import QuantizeNote

_READ_AT_ONCE = 2**18  # values
_MOST_OFF = 1 / 8  # of a step: k / 255 in float16, or typed to three decimals, is within it
_STORED = 2.0**-24  # of a value: what storing a level in float32 moves it by
_STRAYS = 0.1  # the part of a feature that may lie off its grid, as filled-in values do
_CHANCE = 1e-4  # that values which ignore the levels are taken to lie on them
# Values at n different levels are all within d steps of them with the chance (2 d)^n. So d is:
_TOLERANCES = np.minimum(_CHANCE ** (1 / np.arange(1, 8)) / 2, _MOST_OFF)
_FINEST = 2.0**-50  # the least step that float64 resolves well, as a part of the value


@dataclass(frozen=True)
class ErringSamples:
    samples: Samples  # as the reference takes them
    noise: Mapping[str, Noise]  # of each input that errs
    assumptions: list[QuantizeNote]


def input_error(
    config: InputConfig,
    samples: Samples,
    inputs: Mapping[str, Features],
    seed: int,
    box: Box | None,
) -> ErringSamples:
    """`inputs` are those that take the error."""
    noises, grids, notes = {}, {}, list[QuantizeNote]()
    for name, features in inputs.items():
        noise = Noise()
        if config.noise:
            std, relative = (features.numbers(config.noise, key) for key in ("std", "relative"))
            noise = Noise(std, relative)
        if config.quantize:
            noise = noise.through(config.quantize.rounding(features))
        if quantizer := noise.quantizer:
            fit = _GridFit.of(quantizer, _chunks(samples, name, features), features.count)
            if fit.too_fine.any():
                which, _ = features.first_of(fit.too_fine)
                cause = f"the step{which} is too fine for float64, at the size of the samples"
                raise config.mistake("quantize", cause)
            if fit.on_grid.any():
                grids[name] = quantizer, features.along_first_axis(fit.on_grid) > 0
            notes += _notes(fit, features, name if len(inputs) > 1 else None)
        if noise.is_random or noise.quantizer:
            noises[name] = noise
    return ErringSamples(TrueValues(samples, grids, seed, box) if grids else samples, noises, notes)


def without_input_error(model: Model) -> Model:
    """The model on the samples as they were given, and exact."""
    return with_input_error(model, {})


def with_input_error(model: Model, noises: Mapping[str, Noise]) -> Model:
    """As if these errors, by input, had been declared instead. An exact input takes none."""
    samples, grids = _recorded(model), {}
    for name, noise in noises.items():
        if quantizer := noise.quantizer:
            features = features_of(model, name)
            fit = _GridFit.of(quantizer, _chunks(samples, name, features), features.count)
            if fit.on_grid.any():
                grids[name] = quantizer, features.along_first_axis(fit.on_grid) > 0
    by_node = {model.graph.inputs[name]: noise for name, noise in noises.items()}
    nodes = tuple(
        replace(x, attrs={"noise": by_node.get(x.args[0], Noise())}) if x.op == "noise" else x
        for x in model.graph.nodes
    )
    return replace(
        model,
        graph=replace(model.graph, nodes=nodes),
        samples=TrueValues(samples, grids, model.seed, model.box) if grids else samples,
        assumptions=tuple(x for x in model.assumptions if not isinstance(x, QuantizeNote)),
    )


def features_of(model: Model, input: str) -> Features:
    return Features(model.samples.read(0, 1)[input].shape[1:])


def sample_spans(model: Model, input: str) -> tuple[Array, Array]:
    """Each feature's least and largest value: in `input.range`, or else in the samples."""
    features = features_of(model, input)
    if model.box:
        low, high = (end.reshape(features.count, -1) for end in model.box[input])
        return low.min(1), high.max(1)
    least, most = np.full(features.count, math.inf), np.full(features.count, -math.inf)
    for chunk in _chunks(_recorded(model), input, features):
        values = chunk.real.reshape(len(chunk), features.count, -1)
        least, most = np.minimum(least, values.min((0, 2))), np.maximum(most, values.max((0, 2)))
    return least, most


def _recorded(model: Model) -> Samples:
    return model.samples.recorded if isinstance(model.samples, TrueValues) else model.samples


def _chunks(samples: Samples, name: str, features: Features) -> Iterator[Array]:
    length = max(1, _READ_AT_ONCE // math.prod(features.shape))
    for start in range(0, samples.count, length):
        yield samples.read(start, min(start + length, samples.count))[name]


def _notes(fit: "_GridFit", features: Features, input: str | None) -> Iterator[QuantizeNote]:
    def some(chosen: Array) -> tuple[str, ...]:
        return () if chosen.all() else tuple(features.name(int(i)) for i in np.flatnonzero(chosen))

    if fit.on_grid.any():
        yield QuantizeNote(some(fit.on_grid), input)
    if (clipped := fit.clipped > 0).any():  # even one can outweigh the rounding of all the others
        yield QuantizeNote(some(clipped), input, float(fit.clipped[clipped].mean()))


@dataclass(frozen=True)
class _GridFit:
    """How the samples lie among a quantiser's levels. Each array is by feature."""

    on_grid: Array
    clipped: Array  # the part of the values
    too_fine: Array  # float64 cannot tell the levels apart

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, quantizer: Quantizer, chunks: Iterable[Array], features: int) -> "_GridFit":
        """`chunks` have samples along their first axis. Clipped values say nothing of the grid."""
        count = 0
        inside, telling, size, coarsest = np.zeros((4, features))
        strays = np.zeros((len(_TOLERANCES), features))
        least, most = np.full(features, math.inf), np.full(features, -math.inf)
        for chunk in chunks:
            x = chunk.real.astype(np.float64)
            step, kept = quantizer.step_at(x), ~is_clipped(quantizer, x)
            off = np.where(kept, _steps_off(quantizer, x), 0.0)
            # Any data may pile up at 0 and at the ends, so those values excuse no strays.
            piled = (x == 0) | (x == quantizer.low) | (x == quantizer.high)
            count += x.size // features
            inside += _count(kept, features)
            telling += _count(kept & ~piled, features)
            strays += [_count(off > tolerance, features) for tolerance in _TOLERANCES]
            size = np.fmax(size, _largest(abs(x) / step, kept, features))
            coarsest = np.fmax(coarsest, _largest(step, kept, features))
            most = np.fmax(most, _largest(x, kept, features))
            least = np.fmin(least, -_largest(-x, kept, features))
        levels = np.fmin(inside, (most - least) / coarsest + 1).clip(1, len(_TOLERANCES))
        on_grid = strays[levels.astype(int) - 1, np.arange(features)] <= _STRAYS * telling
        return cls(on_grid & (inside > 0), 1 - inside / count, size > 1 / _FINEST)


@np.errstate(all="ignore")
def _steps_off(quantizer: Quantizer, x: Array) -> Array:
    """How far each value is from its level, beyond what float32 explains."""
    step = quantizer.step_at(x)
    explained = np.minimum(_STORED * abs(x), _MOST_OFF * step)
    return np.where(step > 0, (abs(x - quantizer.nearest(x)) - explained) / step, 0.0)


def _count(chosen: Array, features: int) -> Array:
    return np.asarray(chosen.reshape(len(chosen), features, -1).sum((0, 2)))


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
    box: Box | None = None  # that no value may leave
    within_range: bool = False  # a value at one of the range's ends is drawn only inwards

    @property
    def count(self) -> int:
        return self.recorded.count

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        from nnprec.numerics.draws import Stream, stream_key, uniform  # which loads numba

        arrays = dict(self.recorded.read(start, stop))
        for name, (quantizer, on_grid) in self.grids.items():
            x = arrays[name].real.astype(np.float64)
            key = stream_key(self.seed, zlib.crc32(name.encode()), zlib.crc32(b"true values"))
            draws = uniform(Stream(key, start * math.prod(x.shape[1:])), x.shape)
            low, high = quantizer.cell(quantizer.nearest(x))
            if self.within_range:
                low, high = np.maximum(low, quantizer.low), np.minimum(high, quantizer.high)
            if self.box:
                low, high = (np.clip(end, *self.box[name]) for end in (low, high))
            moves = on_grid & (_steps_off(quantizer, x) <= _MOST_OFF)
            arrays[name] = np.where(moves, low + draws * (high - low), arrays[name])
        return arrays

    def part(self, start: int, stop: int) -> Samples:
        return replace(self, recorded=self.recorded.part(start, stop))
