"""float64, double-double and the mpmath arithmetic, against plain mpmath and IEEE's edges."""

import itertools
import math
import operator
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from nnprec.graph.primitives import PRIMITIVES
from nnprec.numerics import double_double, float64
from nnprec.numerics.arrays import pair
from nnprec.numerics.formats import FLOAT32
from nnprec.numerics.multiprecision import Multiprecision
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding

mp = mpmath.MPContext()
mp.prec = 300
EDGES = [0.0, 1.0, -1.0, 0.5, -2.5, 2.0, -3.0, math.inf, -math.inf, math.nan]


def sizes(low, high, signed=True):
    def draw(random, count):
        signs = random.choice([-1, 1], count) if signed else 1
        return signs * 10 ** random.uniform(low, high, count)

    return draw


def between(low, high):
    return lambda random, count: random.uniform(low, high, count)


WIDE, NEAR = sizes(-130, 130), between(-9, 9)

# The true function, and the ranges of its operands.
CASES = {
    "add": (operator.add, [(WIDE, WIDE), (NEAR, NEAR)]),
    "sub": (operator.sub, [(WIDE, WIDE), (between(1, 1 + 1e-15),) * 2]),
    "mul": (operator.mul, [(WIDE, WIDE)]),
    "div": (operator.truediv, [(WIDE, WIDE)]),
    "pow": (
        operator.pow,
        [(sizes(-1, 1, False), between(-4, 4)), (NEAR, lambda r, n: r.integers(-3, 4, n))],
    ),
    "sqrt": (mp.sqrt, [(sizes(-280, 300, False),)]),
    "exp": (mp.exp, [(between(-660, 709.7),), (sizes(-40, 1),)]),
    "expm1": (mp.expm1, [(between(-800, 709),), (sizes(-250, 1),), (between(-2, 2),)]),
    "log": (
        mp.log,
        [(sizes(-290, 308, False),), (between(0.5, 2),), (between(1 - 1e-12, 1 + 1e-12),)],
    ),
    "log1p": (mp.log1p, [(sizes(-250, 300, False),), (between(-1, 2),), (sizes(-20, -1),)]),
    "tanh": (mp.tanh, [(sizes(-250, 300),), (between(-45, 45),), (between(-1, 1),)]),
    "erf": (mp.erf, [(sizes(-130, 3),), (NEAR,), (between(-0.02, 0.02),)]),
    "sin": (mp.sin, [(sizes(-130, 14),), (NEAR,)]),
    "cos": (mp.cos, [(sizes(-130, 14),), (NEAR,)]),
    "atan": (mp.atan, [(sizes(-130, 300),), (NEAR,)]),
    "neg": (operator.neg, [(WIDE,)]),
    "abs": (abs, [(WIDE,)]),
    "maximum": (max, [(between(1, 1 + 4e-16),) * 2, (WIDE, WIDE)]),
    "select": (lambda c, a, b: a if c else b, [(lambda r, n: r.integers(0, 2, n), WIDE, WIDE)]),
    "floor": (mp.floor, [(sizes(-3, 25),), (lambda r, n: r.integers(-9, 9, n) / 2,)]),
    "rint": (mp.nint, [(sizes(-3, 25),), (lambda r, n: r.integers(-9, 9, n) / 2,)]),
    "less": (operator.lt, [(between(1, 1 + 4e-16),) * 2]),
    "equal": (operator.eq, [(lambda r, n: r.integers(0, 2, n),) * 2, (between(1, 1),) * 2]),
}


def with_tail(high, random):
    whole = np.issubdtype(high.dtype, np.integer)
    return pair(high, 0 if whole else np.spacing(high) * random.uniform(-0.24, 0.24, high.shape))


def to_mp(values):
    return [mp.mpf(float(x.real)) + float(x.imag) for x in np.ravel(values)]


def operand_sets(name, count):
    random = np.random.default_rng(0)
    for ranges in CASES[name][1]:
        yield [with_tail(draw(random, count), random) for draw in ranges]


def worst_error(name, result, operands):
    """Relative, but absolute for sine and cosine, whose zeros no finite precision can follow."""
    worst = 0
    for got, *args in zip(to_mp(result), *map(to_mp, operands), strict=True):
        wanted = mp.mpf(CASES[name][0](*args))
        scale = min(1, abs(args[0])) if name == "sin" else 1 if name == "cos" else abs(wanted)
        assert mp.isfinite(got), args
        worst = max(worst, abs(got - wanted) / (scale or 1))
    return worst


def test_no_primitive_is_left_out():
    elementwise = {name for name, x in PRIMITIVES.items() if x.elementwise}
    assert set(CASES) == elementwise - {"per"}  # each arithmetic lowers `per` to mul or div
    for functions in (float64.FUNCTIONS, double_double.FUNCTIONS, Multiprecision(30).functions):
        assert set(functions) == {*CASES, "sum", "cumsum", "max", "dot"}


@pytest.mark.parametrize("name", CASES)
def test_double_double_keeps_30_digits(name):
    for operands in operand_sets(name, 150):
        with np.errstate(all="ignore"):
            result = double_double.FUNCTIONS[name](*operands)
        assert worst_error(name, result, operands) < 1e-30


@pytest.mark.parametrize("name", CASES)
def test_float64_is_within_a_few_units_in_the_last_place(name):
    for operands in operand_sets(name, 1000 if name == "erf" else 30):
        operands = [x.real for x in operands]
        assert worst_error(name, float64.FUNCTIONS[name](*operands), operands) < 6e-16


@pytest.mark.parametrize("name", CASES)
def test_the_mpmath_arithmetic_keeps_all_that_a_pair_can_hold(name):
    numbers = Multiprecision(50)
    for operands in operand_sets(name, 10):
        result = numbers.lower(numbers.functions[name](*map(numbers.lift, operands)))
        assert worst_error(name, result, operands) < 2e-32


@pytest.mark.parametrize("name", CASES)
def test_infinities_and_nans_are_ieees_in_every_arithmetic(name):
    count = len(CASES[name][1][0])
    # NumPy's own answer for (-inf)^0.5 depends on whether the exponent is a scalar.
    edges = [
        x for x in itertools.product(EDGES, repeat=count) if (name, *x) != ("pow", -math.inf, 0.5)
    ]
    operands = np.array(edges).T
    numbers = Multiprecision(40)
    with np.errstate(all="ignore"):
        function = np.vectorize(math.erf) if name == "erf" else float64.FUNCTIONS[name]
        expected = function(*operands)
        paired = double_double.FUNCTIONS[name](*map(double_double.lift, operands))
        exact = numbers.lower(numbers.functions[name](*map(numbers.lift, operands)))
        for result in (float64.FUNCTIONS[name](*operands), paired, exact):
            np.testing.assert_allclose(result.real, expected, rtol=1e-15, equal_nan=True)
            assert np.isfinite(result.imag).all()


@pytest.mark.parametrize("name", [name for name in CASES if len(CASES[name][1][0]) == 1])
def test_double_double_follows_float64_to_the_ends_of_its_range(name):
    ends = np.array([5e-324, 1e-310, 1e-160, 709.7, 710, 744, 746, 1e17, 1e160, 1.7e308])
    with np.errstate(all="ignore"):
        for x in (ends, -ends):
            result = double_double.FUNCTIONS[name](double_double.lift(x))
            np.testing.assert_allclose(
                result.real, float64.FUNCTIONS[name](x), rtol=1e-15, atol=1e-323
            )


@pytest.mark.parametrize("mode", ["up", "down"])
def test_exact_results_stay_exact_under_directed_rounding(mode):
    whole = np.arange(1.0, 200)
    for name, operands, expected in [
        ("pow", (whole, 3.0), whole**3),
        ("pow", (whole**4, 0.25), whole),
        ("pow", (-2.0, np.arange(-100.0, 100)), (-2.0) ** np.arange(-100, 100)),
        ("sqrt", (whole**2,), whole),
        ("div", (whole * 7, 7.0), whole),
        ("exp", (0.0,), 1),
        ("cos", (0.0,), 1),
        ("log", (1.0,), 0),
    ]:
        with np.errstate(all="ignore"):
            result = double_double.FUNCTIONS[name](*map(double_double.lift, operands))
        np.testing.assert_array_equal(round_array(result, Rounding(FLOAT32, mode)), expected, name)


@pytest.mark.parametrize("name", ["erf", "tanh", "sin", "cos"])
def test_bounded_functions_never_pass_1(name):
    x = double_double.lift(
        np.r_[np.linspace(0, 50, 5001), np.arange(40) * np.pi / 2, 10.0 ** -np.arange(30)]
    )
    assert round_array(double_double.FUNCTIONS[name](x), Rounding(FLOAT32, "up")).max() == 1


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 501), (501, 2)),
        ((1, 7), (7, 300)),
        ((2, 2, 3, 4), (2, 4, 3)),
        ((3, 4), (2, 4, 3)),
        ((2, 0), (0, 2)),
    ],
)
def test_products_and_sums_keep_30_digits_of_their_terms(shapes):
    random = np.random.default_rng(0)
    a, b = (with_tail(random.normal(size=shape), random) for shape in shapes)
    bias = with_tail(random.normal(size=shapes[1][-1]), random)
    exact_a, exact_b, exact_bias = (
        np.array(to_mp(x), object).reshape(x.shape) for x in (a, b, bias)
    )
    numbers = Multiprecision(50)
    for name, operands, expected in [
        ("dot", (a, b, bias), exact_a @ exact_b + exact_bias),
        ("sum", (a,), exact_a.sum(-1, keepdims=True)),
        ("cumsum", (a,), exact_a.cumsum(-1)),
        ("max", (b.mT,), exact_b.mT.max(-1, keepdims=True, initial=-mp.inf)),
    ]:
        in_mpmath = numbers.lower(numbers.functions[name](*map(numbers.lift, operands)))
        for result in (double_double.FUNCTIONS[name](*operands), in_mpmath):
            assert result.shape == expected.shape
            for got, wanted in zip(to_mp(result), expected.ravel(), strict=True):
                assert got == wanted or abs(got - wanted) < 1e-30 * math.sqrt(shapes[0][-1])


def test_an_infinite_term_leaves_other_rows_their_digits():
    terms = pair(np.array([[1.0, np.inf], [1.0, 2.0**-70]]))
    assert double_double.FUNCTIONS["sum"](terms).tolist() == [[np.inf], [complex(1, 2.0**-70)]]


def test_fractions_are_lifted_with_all_their_digits():
    assert abs(to_mp(double_double.lift(Fraction(1, 3)))[0] * 3 - 1) < 1e-32
