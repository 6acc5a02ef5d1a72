import math
from fractions import Fraction

import numpy as np
import pytest

from nnprec.numerics.arrays import pair
from nnprec.numerics.draws import Stream
from nnprec.numerics.formats import FORMATS, parse_format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding
from tests.numerics.oracles import MODES, assert_same_bits, by_gfloat, exactly, info

FLOATS = [
    *FORMATS,
    "tf32",
    "e2m1",
    "e2m5",
    "e4m3",
    "e3m20",
    "e10m49",
    "e8m50",
    "e5m52",
    "e11m3",
    "e11m51",
]
FIXED = ["q1.1", "q2.0", "q8.0", "q1.15", "q8.8", "q32.0", "q25.26", "q1.52", "q53.0"]
SPECIAL = [
    0.0,
    5e-324,
    1e-310,
    1e-300,
    2.0**959,
    2.0**961,
    1.7976931348623157e308,
    math.inf,
    math.nan,
]


def landmarks(name, count):
    """Neighbouring values of the format, with the ties and quarters between them."""
    random = np.random.default_rng(0)
    if name in FIXED:
        integer, fraction = map(int, name[1:].split("."))
        half = 2 ** (integer + fraction - 1)
        steps, exponents = (
            np.r_[0, 1, 2, half - 1, half, random.integers(half, size=count)],
            -fraction,
        )
    else:
        format = info(name)
        one, least = 2 ** (format.precision - 1), 2 - format.bias - format.precision
        most = math.frexp(format.max)[1] - format.precision
        last = int(math.ldexp(format.max, -most))
        edges = [(s, least) for s in (0, 1, 2, one - 1, one)] + [(last - 1, most), (last, most)]
        edges += [(s, max(least, 1 - format.precision)) for s in (one, 2 * one - 1)]
        steps = np.r_[[s for s, _ in edges], random.integers(one, 2 * one, count)]
        exponents = np.r_[[e for _, e in edges], random.integers(least, most + 1, count)]
    with np.errstate(over="ignore"):
        points = np.concatenate([np.ldexp(steps + part, exponents) for part in (0, 0.25, 0.5, 1)])
    return np.r_[points, -points]


def probes(name, count):
    points = landmarks(name, count)
    with np.errstate(over="ignore"):
        beside = np.nextafter(points, np.inf), np.nextafter(points, -np.inf)
    return np.concatenate([points, *beside, SPECIAL, np.negative(SPECIAL)])


@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_as_gfloat_does(name):
    values = probes(name, 300)
    for mode in MODES:
        for saturate in (False, True):
            rounded = round_array(values, Rounding(parse_format(name), mode, saturate))
            assert_same_bits(rounded, by_gfloat(values, name, mode, saturate))
            paired = round_array(pair(values), Rounding(parse_format(name), mode, saturate))
            assert_same_bits(paired, rounded)


@pytest.mark.parametrize("name", FIXED)
def test_fixed_point_rounds_as_integers_do(name):
    values = probes(name, 8)
    for mode in MODES:
        rounded = round_array(values, Rounding(parse_format(name), mode, flush=True))
        assert_same_bits(rounded, [exactly(x, name, mode) for x in values.tolist()])


@pytest.mark.parametrize("name", ["float64", "float16", "float8_e4m3fnuz", "float4_e2m1fn"])
def test_flushing_zeroes_what_rounds_to_a_subnormal(name):
    values, format = probes(name, 20), info(name)
    for mode in MODES:
        kept = by_gfloat(values, name, mode)
        zero = np.copysign(0, kept) if format.has_nz else 0
        expected = np.where(np.abs(kept) < format.smallest_normal, zero, kept)
        assert_same_bits(
            round_array(values, Rounding(parse_format(name), mode, flush=True)), expected
        )


@pytest.mark.parametrize(
    "name", ["float64", "e11m51", "float32", "bfloat16", "float8_e4m3fn", "q8.8", "q1.52"]
)
def test_a_double_double_is_rounded_once(name):
    points = landmarks(name, 3)
    points = points[(np.abs(points) > 1e-290) & (np.abs(points) < 1e308)]
    tails = [part * np.spacing(points) for part in (0.5, -0.5, 0.25, -0.25, 2.0**-30, -(2.0**-30))]
    tails += [np.full_like(points, tiny) for tiny in (5e-324, -5e-324)]
    values = [
        Fraction(x) + Fraction(t) for tail in tails for x, t in zip(points, tail, strict=True)
    ]
    high = np.array([float(x) for x in values])
    paired = pair(high, np.array([float(x - Fraction(float(x))) for x in values]))
    for mode in MODES:
        expected = [exactly(x, name, mode) for x in values]
        assert_same_bits(round_array(paired, Rounding(parse_format(name), mode)), expected)


def test_rounding_up_sees_digits_past_float64():
    rounded = round_array(pair(1.0, 2.0**-60), Rounding(parse_format("float16"), "up"))
    assert rounded == 1 + 2**-10


@pytest.mark.parametrize("mode", ["nearest_even", "stochastic"])
def test_memory_layout_changes_nothing(mode):
    rounding = Rounding(parse_format("bfloat16"), mode)
    values = np.random.default_rng(0).normal(size=(3, 70, 130)).astype(np.float32)
    views = [values.T, values.mT, values[:, ::-1, ::2], np.broadcast_to(values[:, :1], (3, 5, 130))]
    for view in [*views, values[:0], values[0, 0, 0, ...], values[0, 0, 0]]:
        assert_same_bits(
            round_array(view, rounding), round_array(np.array(view, float, order="C"), rounding)
        )


@pytest.mark.parametrize(
    ("name", "below", "above"),
    [
        ("bfloat16", 1, 1 + 2**-7),
        ("float16", -(2**-24), 0),
        ("q8.0", -4, -3),
        ("float4_e2m1fn", 4, 6),
        ("float64", 1 - 2**-53, 1),
    ],
)
@pytest.mark.parametrize("chance", [0, 0.03, 0.5, 0.8, 1])
def test_stochastic_rounding_is_unbiased(name, below, above, chance):
    value, count = Fraction(below) + Fraction(chance) * Fraction(above - below), 40_000
    values = pair(np.full(count, float(value)), float(value - Fraction(float(value))))
    rounded = round_array(values, Rounding(parse_format(name), "stochastic"), Stream(7))
    assert set(rounded) <= {below, above}
    rose = rounded == above
    assert abs(rose.mean() - chance) <= 4 * math.sqrt(chance * (1 - chance) / count)
    assert abs((rose[1:] & rose[:-1]).mean() - chance**2) < 0.015


def test_stochastic_rounding_depends_only_on_key_and_position():
    values = np.random.default_rng(0).normal(size=1000)
    rounding = Rounding(parse_format("float16"), "stochastic")
    whole = round_array(values, rounding, Stream(5))
    parts = [round_array(values[a:b], rounding, Stream(5, a)) for a, b in [(0, 333), (333, 1000)]]
    assert_same_bits(np.concatenate(parts), whole)
    assert 0.25 < (round_array(values, rounding, Stream(6)) != whole).mean() < 0.42  # a third
