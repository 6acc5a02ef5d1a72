"""The three kernels that accumulate: the general one against oracles, the others against it."""

from functools import partial

import numpy as np
import pytest
from apytypes import APyFloatAccumulatorContext, APyFloatArray, QuantizationMode

from nnprec.numerics.accumulation import accumulate
from nnprec.numerics.arrays import as_product
from nnprec.numerics.draws import Stream
from nnprec.numerics.formats import parse_format
from nnprec.numerics.native_product import native_product, pairwise_sum
from nnprec.numerics.quick_products import narrow_product
from nnprec.numerics.rules import Accumulator, Rounding, parse_order
from tests.numerics.oracles import MODES, assert_same_bits, by_gfloat, exactly, matmul

APYTYPES_MODES = {
    "nearest_even": QuantizationMode.TIES_EVEN,
    "nearest_away": QuantizationMode.TIES_AWAY,
    "toward_zero": QuantizationMode.TO_ZERO,
    "up": QuantizationMode.TO_POS,
    "down": QuantizationMode.TO_NEG,
}

SHAPES = [
    ((0, 5), (5, 3)),
    ((3, 0), (0, 4)),
    ((3, 5), (5, 0)),
    ((0, 3, 5), (0, 5, 2)),
    ((0, 2, 3, 5), (2, 5, 2)),
    ((1, 1), (1, 1)),
    ((1, 300), (300, 70)),
    ((41, 300), (300, 1)),
    ((13, 17), (17, 33)),
    ((400, 9), (9, 35)),
    ((3, 9), (9, 531)),
    ((2, 3, 5, 7), (7, 4)),
    ((5, 7), (2, 3, 7, 4)),
    ((2, 3, 14, 9), (3, 9, 1)),
    ((2, 1, 5, 7), (1, 3, 7, 18)),
    ((2, 3, 5, 7), (2, 1, 7, 18)),
]


def accumulator(name, order="sequential", fused=True, mode="nearest_even", **edges):
    return Accumulator(Rounding(parse_format(name), mode, **edges), parse_order(order), fused)


def drawn(name, *shapes, spread=2.0):
    random = np.random.default_rng(1)
    return [
        by_gfloat(random.normal(size=s) * 2 ** random.normal(0, spread, s), name) for s in shapes
    ]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("exponent", "mantissa"), [(5, 10), (8, 7), (8, 23), (5, 2), (4, 3)])
def test_sequential_unfused_sums_are_apytypes(exponent, mantissa, mode):
    name = f"e{exponent}m{mantissa}"
    a, b = drawn(name, (9, 150), (150, 21), spread=1)
    left, right = (APyFloatArray.from_float(x, exponent, mantissa) for x in (a, b))
    with APyFloatAccumulatorContext(exponent, mantissa, quantization=APYTYPES_MODES[mode]):
        expected = (left @ right).to_numpy()
    total = accumulate(a, b, accumulator(name, fused=False, mode=mode)).total
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "order", ["sequential", "pairwise", "blocked:1", "blocked:4", "blocked:23"]
)
@pytest.mark.parametrize(
    ("operands", "name", "settings"),
    [
        ("float16", "float16", {}),
        ("float64", "bfloat16", {"mode": "up"}),
        ("float32", "float32", {"mode": "toward_zero"}),
        ("float64", "float64", {}),
        ("float64", "float64", {"mode": "down"}),
        ("float16", "e4m3", {}),
        ("float16", "e3m4", {"saturate": True, "flush": True}),
        ("float16", "float8_e4m3fn", {"mode": "nearest_away"}),
        ("float32", "q6.6", {}),
    ],
)
def test_every_order_follows_a_loop_in_fractions(operands, name, settings, order, fused):
    a, b = drawn(operands, (3, 23), (23, 2), spread=2.5)
    expected = matmul(a, b, order, fused, partial(exactly, name=name, **settings))
    total = accumulate(a, b, accumulator(name, order, fused, **settings)).total
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize("terms", range(19))
def test_pairwise_trees_of_every_small_size(terms):
    a, b = drawn("bfloat16", (2, terms), (terms, 2))
    expected = matmul(a, b, "pairwise", True, partial(exactly, name="bfloat16"))
    assert_same_bits(accumulate(a, b, accumulator("bfloat16", "pairwise")).total, expected)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_stacks_broadcast_as_in_numpy(shapes):
    a, b = (np.random.default_rng(0).integers(-9, 10, shape).astype(float) for shape in shapes)
    assert_same_bits(accumulate(a, b, accumulator("float32", "blocked:4")).total, a @ b + 0.0)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["float32", "float64"])
def test_the_native_product_gives_the_general_bits(name, shapes):
    a, b = drawn(name, *shapes)
    for order in ("blocked:256", "blocked:4", "sequential"):
        total = native_product(a, b, parse_order(order).run, getattr(np, name))
        assert_same_bits(total, accumulate(a, b, accumulator(name, order)).total)


@pytest.mark.parametrize("scale", [1e-24, 1e-20, 1e18])
def test_the_native_product_underflows_and_overflows_alike(scale):
    a, b = (by_gfloat(x * scale, "float32") for x in drawn("float32", (15, 12), (12, 40)))
    a[0, 0], a[1, 1], b[2, 2] = np.inf, np.nan, -np.inf
    expected = accumulate(a, b, accumulator("float32", "blocked:8")).total
    assert_same_bits(native_product(a, b, 8, np.float32), expected)


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_the_native_pairwise_sum_gives_the_general_bits(name):
    for count in (*range(12), 100, 1001):
        (terms,) = drawn(name, (2, 3, count))
        terms[0, 0] = -0.0
        expected = accumulate(*as_product(terms), accumulator(name, "pairwise")).total
        assert_same_bits(pairwise_sum(terms, getattr(np, name)), expected)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("fused", [True, False])
def test_the_narrow_product_gives_the_general_bits(fused, shapes):
    for operands, name, scale in [
        ("float16", "float16", 1),
        ("float16", "float16", 2**-13),
        ("bfloat16", "bfloat16", 1),
        ("bfloat16", "float8_e5m2fnuz", 2**-9),
        ("float16", "q12.8", 1),
        ("bfloat16" if fused else "float32", "float32", 1),
    ]:
        a, b = (x * scale for x in drawn(operands, *shapes, spread=0.5))
        for order in ("sequential", "blocked:4"):
            how = accumulator(name, order, fused)
            assert_same_bits(narrow_product(a, b, how), accumulate(a, b, how).total)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_far_below_float64s_last_place_still_breaks_a_fused_tie(sign):
    a, b = np.array([[sign * 2.0**-80, 17]]), np.array([[1.0], [17]])  # 289 is a tie
    assert narrow_product(a, b, accumulator("bfloat16")) == 289 + sign
    assert accumulate(a, b, accumulator("bfloat16")).total == 289 + sign


@pytest.mark.parametrize(
    ("a", "b", "how"),
    [
        ([60000, 60000, -60000], [1, 1, 1], accumulator("float16")),
        ([4000] * 20, [1] * 20, accumulator("float16", "blocked:1")),
        ([-7000, 35000], [1, 2], accumulator("float16", fused=False)),
        ([np.nan, 1], [1, 1], accumulator("float16")),
        ([np.inf, 1], [0, 1], accumulator("float16", fused=False)),
        ([1e-3, 1], [0.1, 1], accumulator("float16", fused=False)),
        ([1 + 2**-23], [1 + 2**-23], accumulator("float16")),
        ([1], [1], accumulator("float16", mode="up")),
        ([1], [1], accumulator("float16", flush=True)),
        ([1], [1], accumulator("float16", "pairwise")),
    ],
)
def test_the_narrow_product_declines_what_it_might_get_wrong(a, b, how):
    assert narrow_product(np.array([a], float), np.array([b], float).T, how) is None


def test_absorbed_terms_are_those_after_the_sum_stops_growing():
    total, absorbed = accumulate(*as_product(np.full((1, 10_000), 0.75)), accumulator("float16"))
    running, stalled = np.float16(0), 0
    for _ in range(10_000):
        stalled += running + np.float16(0.75) == running
        running += np.float16(0.75)
    assert (total, absorbed) == (2048, 0.75 * stalled)


@pytest.mark.parametrize("fused", [True, False])
def test_a_stochastic_sum_does_not_stagnate(fused):
    how = accumulator("bfloat16", fused=fused, mode="stochastic")
    totals = accumulate(np.full((400, 2000), 0.7), np.full((2000, 1), 0.9), how, Stream(3)).total
    assert abs(totals.mean() - 1260) < 4 * totals.std() / 20


@pytest.mark.parametrize(
    "shapes", [((40, 1, 9), (9, 3)), ((40, 2, 9), (9, 300)), ((40, 20, 9), (40, 9, 2))]
)
def test_stochastic_sums_do_not_depend_on_the_batches(shapes):
    (a, b), how = (
        drawn("float16", *shapes),
        accumulator("bfloat16", "blocked:4", False, "stochastic"),
    )
    whole = accumulate(a, b, how, Stream(3)).total
    for start, stop in [(0, 1), (1, 3), (3, 40)]:
        right = b[start:stop] if b.ndim == 3 else b
        part = accumulate(a[start:stop], right, how, Stream(3, start * whole[0].size)).total
        assert_same_bits(part, whole[start:stop])
