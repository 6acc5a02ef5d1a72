"""A matrix unit in Python's integers, and hard inputs for it. Shares no code with nnprec."""

import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8_e5m2": ml_dtypes.float8_e5m2,
    "float6_e2m3fn": ml_dtypes.float6_e2m3fn,
    "float6_e3m2fn": ml_dtypes.float6_e3m2fn,
    "float4_e2m1fn": ml_dtypes.float4_e2m1fn,
    "tf32": np.float32,
}
_ONE = 600  # every value is an integer times 2^-600


class Unit(NamedTuple):
    terms: int
    fraction_bits: int
    adder_bits: int
    result_bits: int = 23


def unit_of(device: str, operands: str) -> Unit:
    terms, bits = {"v100": (4, 23), "h100": (16, 25), "b200": (16, 25)}.get(device, (8, 24))
    if operands in ("float16", "bfloat16", "tf32"):
        return Unit(terms // (2 if operands == "tf32" else 1), bits, bits)
    return Unit(32, 25, 25) if device == "b200" else Unit(2 * terms, 13, bits, 13)


def least_exponent(operands: str) -> int:
    return int(ml_dtypes.finfo(TYPES[operands]).minexp)


def _exponent(x: float, least: int) -> int:
    return max(math.frexp(x)[1] - 1, least)


def _block(unit: Unit, half: bool, c: float, a, b, least: tuple[int, int], shift: int) -> float:
    special = [x for x in (c, *map(float.__mul__, a, b)) if not math.isfinite(x)]
    if special:
        return sum(special)
    lowest, kept, beyond = (-14, 10, 16) if half else (-126, unit.result_bits, 128)
    terms = [(Fraction(c), _exponent(c, lowest))] + [
        (
            Fraction(x) * Fraction(y) * Fraction(2) ** shift,
            _exponent(x, least[0]) + _exponent(y, least[1]) + shift,
        )
        for x, y in zip(a, b, strict=True)
    ]
    top = max([(4 if half else -108) - unit.adder_bits, *(e for x, e in terms if x)])
    step = 1 << top - unit.fraction_bits + _ONE
    total = sum(int(x * 2**_ONE / step) for x, _ in terms) * step
    last = max(abs(total).bit_length() - 1, lowest + _ONE) - kept
    places = Fraction(total, 1 << last)
    total = (round(places) if half else int(places)) << last
    return total / 2**_ONE if abs(total) < 1 << beyond + _ONE else math.inf * (total / abs(total))


def dot(unit: Unit, a, b, least: tuple[int, int], c=0.0, half=False, shifts=None) -> float:
    """`shifts` has the sum of the two MX scales' exponents, for each block."""
    a, b, c = [*map(float, a)], [*map(float, b)], float(c)
    for number, k in enumerate(range(0, len(a), unit.terms)):
        block, shift = slice(k, k + unit.terms), 0 if shifts is None else int(shifts[number])
        c = _block(unit, half, c, a[block], b[block], least, shift)
    return c


def product(device: str, operands: str, a, b, half=False):
    unit, least = unit_of(device, operands), (least_exponent(operands),) * 2
    return np.array([[dot(unit, x, y, least, half=half) for y in b.T] for x in a])


def stored(values, operands: str):
    """In float32, rounded to the format."""
    with np.errstate(all="ignore"):
        values = np.asarray(values).astype(TYPES[operands]).astype(np.float32)
    return (values.view(np.int32) & -(1 << 13)).view(np.float32)  # as tf32 has it


HARD = ("mild", "positive", "wide", "subnormal", "tiny", "huge", "zeros", "special")


def hard_values(random, kind: str, shape, operands: str):
    limits = ml_dtypes.finfo(TYPES[operands])
    low, high = int(limits.minexp), int(limits.maxexp) - 1
    exponents = {
        "wide": (max(low - 3, -30), min(high, 30)),
        "subnormal": (low - 4, low + 1),
        "tiny": (low // 2 - 8, low // 2 + 1),  # the products are subnormal, or under the floor
        "huge": (high // 2 - 2, high // 2 + 2),
    }.get(kind, (-2, 1))
    values = random.uniform(1, 2, shape) * 2.0 ** random.integers(*exponents, shape)
    values *= 1 if kind == "positive" else random.choice([-1, 1], shape)
    if kind == "zeros":
        values *= random.random(shape) < 0.2
    if kind == "special":
        odd = random.choice([np.inf, -np.inf, np.nan, 0.0], shape, p=[0.4, 0.3, 0.1, 0.2])
        values = np.where(random.random(shape) < 0.6 / max(shape), odd, values)
    return stored(values, operands)
