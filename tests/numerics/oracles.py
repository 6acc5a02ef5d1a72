"""Rounding and summation from gfloat and exact fractions, sharing no code with nnprec."""

import math
import re
from decimal import ROUND_HALF_EVEN, Context, Decimal
from fractions import Fraction

import gfloat
import ml_dtypes
import numpy as np
from gfloat import Domain, FormatInfo, RoundMode
from gfloat import formats as known

MODES = {
    "nearest_even": RoundMode.TiesToEven,
    "nearest_away": RoundMode.TiesToAway,
    "toward_zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
}


def _info(name, exponent, mantissa, bias, domain, high_nans, signed_zero=True):
    return FormatInfo(
        name,
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=bias,
        is_signed=True,
        domain=domain,
        has_nz=signed_zero,
        num_high_nans=high_nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


NAMED = {
    "float64": known.format_info_binary64,
    "float32": known.format_info_binary32,
    "float16": known.format_info_binary16,
    "bfloat16": known.format_info_bfloat16,
    "float8_e4m3fn": known.format_info_ocp_e4m3,
    "float8_e5m2": known.format_info_ocp_e5m2,
    "float8_e4m3fnuz": _info("e4m3fnuz", 4, 3, 8, Domain.Finite, 0, signed_zero=False),
    "float8_e5m2fnuz": _info("e5m2fnuz", 5, 2, 16, Domain.Finite, 0, signed_zero=False),
    "float6_e2m3fn": known.format_info_ocp_e2m3,
    "float6_e3m2fn": known.format_info_ocp_e3m2,
    "float4_e2m1fn": known.format_info_ocp_e2m1,
}
assert NAMED["float8_e4m3fnuz"].max == float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fnuz).max)
assert NAMED["float8_e5m2fnuz"].max == float(ml_dtypes.finfo(ml_dtypes.float8_e5m2fnuz).max)


def info(name):
    if name in NAMED:
        return NAMED[name]
    exponent, mantissa = map(int, re.findall(r"\d+", "e8m10" if name == "tf32" else name))
    bias = 2 ** (exponent - 1) - 1
    return _info(name, exponent, mantissa, bias, Domain.Extended, 2**mantissa - 1)


def always_saturates(format):
    return not format.num_infs and not format.num_nans


def by_gfloat(values, name, mode="nearest_even", saturate=False):
    format = info(name)
    with np.errstate(all="ignore"):
        values = np.asarray(values, np.float64)
        return gfloat.round_ndarray(
            format, values, MODES[mode], saturate or always_saturates(format)
        )


def _whole(steps, mode):
    if mode == "nearest_away":
        return math.floor(abs(steps) + Fraction(1, 2)) * (1 if steps > 0 else -1)
    by_mode = {"nearest_even": round, "toward_zero": int, "up": math.ceil, "down": math.floor}
    return by_mode[mode](steps)


def exactly(value, name, mode="nearest_even", saturate=False, flush=False):
    """A Fraction or a float, rounded once. The sign of an exact zero is not kept."""
    if isinstance(value, float) and math.isnan(value):
        return value
    if fixed := re.fullmatch(r"q(\d+)\.(\d+)", name):
        half, unit = 2 ** (int(fixed[1]) + int(fixed[2]) - 1), Fraction(1, 2 ** int(fixed[2]))
        steps = _whole(Fraction(min(max(value, -half), half)) / unit, mode)
        return float(min(max(steps, -half), half - 1) * unit)
    format = info(name)
    if value in (math.inf, -math.inf, 0):
        return float(by_gfloat(float(value), name, mode, saturate)) if value else 0.0
    value = Fraction(value)
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, 1 - format.bias) - format.precision + 1)
    rounded, sign = _whole(value / unit, mode) * unit, 1.0 if value > 0 else -1.0
    if abs(rounded) > format.max:
        inward = mode in ("toward_zero", "down" if value > 0 else "up")
        return sign * format.max if inward else exactly(sign * math.inf, name, mode, saturate)
    if rounded == 0 or (flush and abs(rounded) < Fraction(2) ** (1 - format.bias)):
        return sign * 0.0 if format.has_nz else 0.0
    return float(rounded)


def exact(operation, *operands):
    """A Fraction, unless an infinity or a NaN takes part."""
    finite = all(isinstance(x, Fraction) or math.isfinite(x) for x in operands)
    return operation(*map(Fraction if finite else float, operands))


def summed(terms, order, rounded):
    """The terms (Fractions or floats) added in a named order, through `rounded` at each step."""

    def add(a, b):
        return rounded(exact(lambda a, b: a + b, a, b))

    def one_by_one(terms):
        total = 0.0
        for term in terms:
            total = add(total, term)
        return total

    run = {"sequential": len(terms) + 1, "pairwise": 2}.get(order) or int(order.split(":")[1])
    sums = [one_by_one(terms[start : start + run]) for start in range(0, len(terms), run)]
    while order == "pairwise" and len(sums) > 1:
        sums = [one_by_one(sums[start : start + 2]) for start in range(0, len(sums), 2)]
    return one_by_one(sums)


def matmul(a, b, order, fused, rounded):
    product = np.empty((len(a), b.shape[1]))
    for i, j in np.ndindex(product.shape):
        terms = [
            exact(lambda x, y: x * y, float(x), float(y))
            for x, y in zip(a[i], b[:, j], strict=True)
        ]
        product[i, j] = summed(terms if fused else [*map(rounded, terms)], order, rounded)
    return product


def assert_same_bits(actual, expected):
    """NaNs aside, whose payloads and signs mean nothing."""
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def in_digits(values, digits):
    """To so many significant decimal digits."""
    context = Context(prec=digits, rounding=ROUND_HALF_EVEN)
    return np.array([float(context.plus(Decimal(x))) for x in values])
