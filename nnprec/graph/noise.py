"""The input's own error, which a `noise` step adds in a simulation and never in the reference."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from nnprec.graph.nodes import Graph
from nnprec.numerics.arrays import Array
from nnprec.numerics.quantizers import Levels, Quantizer

_FAR = 40.0  # standard deviations, at which a normal density is 0 in float64


@dataclass(frozen=True, eq=False)
class Converter:
    """2^bits even levels from `low`. The last is `high`, or else one step below it."""

    bits: Array | float
    low: Array | float
    high: Array | float
    includes_high: bool = True

    @property
    def levels(self) -> Levels:
        if self.includes_high:
            return Levels((self.high - self.low) / (2**self.bits - 1), self.low, self.high)
        step = (self.high - self.low) / 2**self.bits
        return Levels(step, self.low, self.high - step)


@dataclass(frozen=True)
class Noise:
    """Gaussian noise with the variance std^2 + (relative * value)^2, and then a quantiser.

    Each number is a float, or an array that broadcasts against a sample.
    """

    std: Array | float = 0.0
    relative: Array | float = 0.0
    quantizer: Quantizer | None = None
    converter: Converter | None = None  # whose levels the quantiser has, if it has a range

    def through(self, rounding: Converter | Quantizer) -> "Noise":
        if isinstance(rounding, Converter):
            return replace(self, quantizer=rounding.levels, converter=rounding)
        return replace(self, quantizer=rounding, converter=None)

    @property
    def is_random(self) -> bool:
        return bool(np.any(self.std) or np.any(self.relative))

    def erring(self, clean: Array, draws: Array) -> Array:
        """What is measured in place of the clean values, given standard normal draws."""
        from nnprec.numerics import pairs  # here, so that reading a file loads no numba

        return self.quantized(pairs.add(clean, self._std_at(clean) * draws))

    def quantized(self, x: Array) -> Array:
        return self.quantizer.nearest(x.real) if self.quantizer else x

    def moments(self, clean: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of each value's error."""
        std = self._std_at(clean)
        if self.quantizer is None:
            return np.zeros(()), std
        quiet = _quantizer_moments(self.quantizer, clean.real)
        if not self.is_random:
            return quiet
        noisy = _noisy_moments(self.quantizer, clean.real, np.where(std > 0, std, 1.0))
        return np.where(std > 0, noisy[0], quiet[0]), np.where(std > 0, noisy[1], quiet[1])

    def _std_at(self, clean: Array) -> Array:
        return np.asarray(np.hypot(self.std, self.relative * clean.real))


def _quantizer_moments(quantizer: Quantizer, x: Array) -> tuple[Array, Array]:
    """A value errs evenly within a step, with the variance step^2 / 12.

    That fails where values pile up: at 0, and at or past the range's ends. There it is known.
    """
    step = quantizer.step_at(x)
    zero = quantizer.nearest(np.zeros(x.shape[1:]))
    mean, known = np.zeros(x.shape), np.zeros(x.shape, bool)
    for level, is_near in (
        (zero, abs(x - zero) <= step / 2),
        (quantizer.low, x < quantizer.low + step / 2),
        (quantizer.high, x > quantizer.high - step / 2),
    ):
        mean, known = np.where(is_near, level - x, mean), known | is_near
    return mean, np.where(known, 0.0, step / math.sqrt(12))


def _noisy_moments(quantizer: Quantizer, x: Array, std: Array) -> tuple[Array, Array]:
    """Between the range's ends the variances add, to std^2 + step^2 / 12.

    Half a step past each end, z standard deviations from x, the noisy value is clipped. With the
    chance P of that, and the normal density p at z, the end adds

        to the mean:         P (end - x), and p (std + c) inward
        to the mean square:  P ((end - x)^2 - std^2 - step^2 / 12) - z p std (std + 2 c)

    c = step^2 / (12 std) is the first term of Euler and Maclaurin's series, for a sum over levels
    in place of an integral. It is held at its value for std = step / 2, below which that diverges.
    """
    from nnprec.numerics.float64 import erf

    step = quantizer.step_at(np.maximum(abs(x), std))  # noise moves a 0 to where digits have a step
    unit = np.hypot(std, step / math.sqrt(12))  # errors are in this, so that no square overflows
    s, c = std / unit, step / unit * (step / np.maximum(std, step / 2)) / 12
    mean, square = np.zeros(x.shape), np.ones(x.shape)
    for end, outward in ((quantizer.low, -1), (quantizer.high, 1)):
        z = np.clip((outward * (end - x) + step / 2) / std, -_FAR, _FAR)
        beyond, density = (1 - erf(z / math.sqrt(2))) / 2, np.exp(-z * z / 2) / math.sqrt(math.tau)
        clipped = np.where(beyond > 0, end - x, 0.0) / unit
        mean += beyond * clipped - outward * density * (s + c)
        square += beyond * (clipped**2 - 1) - z * density * s * (s + 2 * c)
    return mean * unit, np.sqrt(np.maximum(square - mean**2, 0.0)) * unit


def noises_of(graph: Graph) -> list[Noise]:
    return [node.attrs["noise"] for node in graph.nodes if node.op == "noise"]


def is_noisy(graph: Graph) -> bool:
    return any(noise.is_random or noise.quantizer for noise in noises_of(graph))


def noise_fingerprint(graph: Graph) -> str:
    """Of the declared `noise` and `quantize`, to six digits. Empty if none is."""
    numbers = []
    for noise in noises_of(graph):
        levels = vars(noise.quantizer).values() if noise.quantizer else ()
        for each in (noise.std, noise.relative, *levels):
            numbers.append([f"{x:.6g}" for x in np.ravel(each)])
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16] if numbers else ""
