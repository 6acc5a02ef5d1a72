"""Rounding and matrix products beside their peers, in one process and on one thread.

Each side gets its operands in its own type, converted beforehand, and must give the same answer.
"""

import time
from functools import partial
from typing import Any

import apytypes
import flint
import gfloat
import ml_dtypes
import mpmath
import numpy as np
import pychop
from apytypes import APyFloatAccumulatorContext, APyFloatArray, QuantizationMode
from gfloat import Domain, FormatInfo, RoundMode
from threadpoolctl import threadpool_limits

from benchmarks.timing import Row, Work
from nnprec.numerics import pairs
from nnprec.numerics.arrays import Array, pair
from nnprec.numerics.formats import FLOAT16, FORMATS, Format
from nnprec.numerics.quick_products import narrow_product
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Accumulator, Mode, Rounding, parse_order

VALUES = 2**20
TRIAL = 2**15  # values on which the peers are ranked
ROUNDS = 9

# As gfloat, APyTypes and pychop name them.
MODES: dict[Mode, tuple[RoundMode, QuantizationMode, int]] = {
    "nearest_even": (RoundMode.TiesToEven, QuantizationMode.TIES_EVEN, 1),
    "nearest_away": (RoundMode.TiesToAway, QuantizationMode.TIES_AWAY, 8),
    "toward_zero": (RoundMode.TowardZero, QuantizationMode.TO_ZERO, 4),
    "up": (RoundMode.TowardPositive, QuantizationMode.TO_POS, 2),
    "down": (RoundMode.TowardNegative, QuantizationMode.TO_NEG, 3),
    "stochastic": (RoundMode.Stochastic, QuantizationMode.STOCH_WEIGHTED, 5),
}


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _race(name: str, ours: Work, peer: str, theirs: Work, goal: float, rounds: int = ROUNDS) -> Row:
    """The best times. The two take turns, so that a busy machine slows both."""
    with threadpool_limits(1):
        times = [(min(_seconds(ours), _seconds(ours)), _seconds(theirs)) for _ in range(rounds)]
    seconds, peer_seconds = np.min(times, axis=0).tolist()
    return Row(name, seconds, peer, peer_seconds, goal)


def _require(agreed: bool | np.bool, name: str) -> None:
    if not agreed:
        raise RuntimeError(f"{name}: the two sides disagree")


def _rounders(values: Array, format: Format, mode: Mode) -> dict[str, Work]:
    """Every way in which a peer can attempt this rounding."""
    in_gfloat, in_apytypes, in_pychop = MODES[mode]
    exponent, mantissa = format.bits - format.precision, format.precision - 1
    bias = 1 - format.min_exponent
    info = FormatInfo(
        format.name,
        format.bits,
        format.precision,
        bias=bias,
        is_signed=True,
        domain=Domain.Finite,  # the values stay within the range
        has_nz=True,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    )
    random_bits = np.random.default_rng(0).integers(2**30, size=values.shape)
    wide = APyFloatArray.from_float(values, 11, 52)
    peers: dict[str, Work] = {
        "gfloat": partial(gfloat.round_ndarray, info, values, in_gfloat, True, random_bits, 30),
        "APyTypes cast": partial(wide.cast, exponent, mantissa, bias, in_apytypes),
        "pychop": partial(pychop.Chop(exponent, mantissa, in_pychop), values),
    }
    if mode == "nearest_even":
        library = np if format == FLOAT16 else ml_dtypes
        peers[library.__name__] = partial(values.astype, getattr(library, format.name))
        peers["APyTypes"] = partial(APyFloatArray.from_float, values, exponent, mantissa, bias)
    return peers


def _agrees(result: Any, values: Array, rounding: Rounding) -> bool:
    rounded = np.asarray(result).astype(np.float64)
    if rounding.mode != "stochastic":
        return np.array_equal(rounded, round_array(values, rounding))
    below, above = (round_array(values, Rounding(rounding.format, mode)) for mode in ("down", "up"))
    neighbours = np.all((rounded == below) | (rounded == above))
    far = np.abs(rounded - values) > (above - below) / 2
    return bool(neighbours and abs(far.mean() - 0.25) < 0.02)  # as when chances are proportional


def _rounding_row(values: Array, rounding: Rounding) -> Row:
    name = f"Round to {rounding.format.name}, {rounding.mode}"
    ours = partial(round_array, values, rounding)
    trials, peers = (_rounders(x, rounding.format, rounding.mode) for x in (values[:TRIAL], values))
    by_speed = sorted(peers, key=lambda peer: min(_seconds(trials[peer]) for _ in range(3)))
    peer = next((peer for peer in by_speed if _agrees(peers[peer](), values, rounding)), "")
    _require(bool(peer) and _agrees(ours(), values, rounding), name)
    return _race(name, ours, peer, peers[peer], goal=5)


def rounding_rows() -> list[Row]:
    """Each format narrower than float32 in each mode, against the fastest peer that is right."""
    apytypes.reset_thread_pool(1)
    values = np.random.default_rng(0).normal(size=VALUES) / 2  # within the narrowest range
    narrow = [format for format in FORMATS.values() if format.bits < 32]
    return [_rounding_row(values, Rounding(format, mode)) for format in narrow for mode in MODES]


def accumulator_rows() -> list[Row]:
    """Sequential and unfused, which is the one order that APyTypes has."""
    apytypes.reset_thread_pool(1)
    name, random = "Matmul 256 x 256 x 256, float16 accumulator", np.random.default_rng(0)
    a, b = random.normal(size=(2, 256, 256)).astype(np.float16).astype(np.float64)
    left, right = (APyFloatArray.from_float(x, 5, 10) for x in (a, b))
    accumulator = Accumulator(Rounding(FLOAT16), parse_order("sequential"), fused=False)
    ours = partial(narrow_product, a, b, accumulator)

    def theirs() -> Any:
        with APyFloatAccumulatorContext(exp_bits=5, man_bits=10):
            return left @ right

    _require(np.array_equal(ours(), theirs().to_numpy()), name)
    return [_race(name, ours, "APyTypes", theirs, goal=100)]


def _double_double_row(size: int, peer: str, number: Any, matrix: Any, goal: float) -> Row:
    name = f"Matmul {size} x {size} x {size}, 30 digits"
    high = np.random.default_rng(0).normal(size=(2, size, size))
    a, b = pair(high, np.spacing(high) / 3)

    def converted(x: Array) -> Any:
        return matrix([[number(z.real) + number(z.imag) for z in row] for row in x.tolist()])

    left, right = converted(a), converted(b)
    product, expected = converted(pairs.dot(a, b)), left * right
    gaps = [float(product[i, j] - expected[i, j]) for i, j in np.ndindex(size, size)]
    _require(np.linalg.norm(gaps) < 1e-30 * np.linalg.norm(a.real @ b.real), name)
    return _race(name, partial(pairs.dot, a, b), peer, lambda: left * right, goal, rounds=3)


def double_double_rows() -> list[Row]:
    with flint.ctx.workprec(106), mpmath.workprec(106):
        return [
            _double_double_row(256, "python-flint", flint.arb, _midpoints, goal=2),
            _double_double_row(96, "mpmath", mpmath.mpf, mpmath.matrix, goal=500),
        ]


def _midpoints(rows: list[list[Any]]) -> Any:
    """Without radii, python-flint has the least to do."""
    return flint.arb_mat(rows).mid()


def rows() -> list[Row]:
    return [*rounding_rows(), *accumulator_rows(), *double_double_rows()]
