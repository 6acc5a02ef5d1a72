"""Each primitive's record, against its arithmetic. A fact that is wrong or missing fails here."""

import itertools

import numpy as np
import pytest

from nnprec.graph.primitives import PRIMITIVES, Fact, Kind
from nnprec.numerics.float64 import FUNCTIONS

ELEMENTWISE = [name for name, x in PRIMITIVES.items() if x.elementwise and name != "per"]
ONE_OPERAND = [name for name in ELEMENTWISE if len(PRIMITIVES[name].slopes) == 1]
CURVES = [name for name in ONE_OPERAND if PRIMITIVES[name].kind is Kind.FUNCTION]
SIZES = [1e-200, 0.3, 1, 2, 7.5, 800, 1e200, 1.7e308]
NONZERO = [*SIZES, *(-x for x in SIZES)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def table(name, values):
    """Every choice of operands, and the results."""
    choices = itertools.product(values, repeat=len(PRIMITIVES[name].slopes))
    operands = np.array([*choices], float).T
    return operands, FUNCTIONS[name](*operands)


def curve(name, *points):
    return FUNCTIONS[name](np.array(points, float))


def slope(name, x):
    step = 1e-7 * np.minimum(np.abs(x), 1)
    return (curve(name, *(x + step)) - curve(name, *(x - step))) / (2 * step)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_its_range_and_its_domain(name):
    primitive = PRIMITIVES[name]
    operands, y = table(name, NONZERO)
    regular = operands[-1] != primitive.pole
    assert primitive.has(Fact.OVERFLOWS) == np.isinf(y[regular]).any()
    assert primitive.has(Fact.PARTIAL) == np.isnan(y).any()
    # A sum, a logarithm and the exact steps give 0 because that is their value.
    vanishes = primitive.kind in (Kind.PRODUCT, Kind.FUNCTION) and (y[operands[0] != 1] == 0).any()
    assert primitive.has(Fact.UNDERFLOWS) == vanishes


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_its_pole(name):
    primitive = PRIMITIVES[name]
    lasts = np.arange(-3.0, 4.0)
    y = FUNCTIONS[name](*[np.full(7, 2.0)] * (len(primitive.slopes) - 1), lasts)
    assert lasts[np.isinf(y)].tolist() == ([] if primitive.pole is None else [primitive.pole])


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_what_it_does_to_digits(name):
    primitive = PRIMITIVES[name]
    _, y = table(name, [1, 2, 3, 7])
    assert primitive.has(Fact.WHOLE) == (y == np.rint(y)).all()
    operands, y = table(name, np.float16([-2.7, -0.3, 0.11, 1.9, 5.3]))
    assert primitive.exact == (y.astype(np.float16) == y).all()
    assert primitive.keeps_sizes == (np.abs(operands) == np.abs(y)).any(0).all()


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_whether_it_is_linear(name):
    primitive, function = PRIMITIVES[name], FUNCTIONS[name]
    a, b = np.random.default_rng(0).integers(-9, 9, (2, len(primitive.slopes), 100)) / 4
    both = a + b
    for place in set(range(len(a))) - set(primitive.values or range(len(a))):
        a[place] = b[place] = both[place] = a[place] > 0
    assert primitive.has(Fact.LINEAR) == np.allclose(function(*a) + function(*b), function(*both))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_whether_it_rises(name):
    primitive = PRIMITIVES[name]
    operands, y = table(name, [-2.5, -0.3, 0, 0.4, 1, 2, 4.5])
    y = y.reshape([7] * len(operands))
    falls = any((np.diff(y, axis=axis) < 0).any() for axis in range(y.ndim))
    assert primitive.has(Fact.RISING) == (not falls)


@pytest.mark.parametrize("name", CURVES)
def test_the_shape_of_its_curve(name):
    has = PRIMITIVES[name].has
    assert has(Fact.LINEAR_AT_ZERO) == (0.5 < curve(name, 1e-9)[0] / 1e-9 < 2)
    assert has(Fact.STEEP_AT_ZERO) == (slope(name, np.array([1e-12]))[0] > 1e3)
    assert has(Fact.SATURATES) == (curve(name, -40, 40).tolist() == [-1, 1])
    low, lower, high, higher = curve(name, -40, -41, 40, 41)
    assert has(Fact.EXPONENTIAL) == (higher > 2 * high > 1e9 and abs(low - lower) < 1e-9)
    x = np.linspace(0.01, 60, 999)
    y = curve(name, *x)
    assert has(Fact.CROSSES_ZERO) == (y.min() < 0 < y.max())
    assert has(Fact.AMPLIFIES) == (np.median(np.abs(x * slope(name, x) / y)) > 5)
