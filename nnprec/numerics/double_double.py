"""The primitives in double-double: series and Newton steps on the arithmetic of `pairs`."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np

from nnprec.numerics import float64, pairs
from nnprec.numerics.arrays import Array, as_product, pair
from nnprec.numerics.pairs import add, div, mul, polynomial, sub

_LN2 = (0.6931471805599453, 2.3190468138462996e-17, 5.707708438416212e-34)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_TWO_OVER_ROOT_PI = complex(1.1283791670955126, 1.533545961316588e-17)
_ERF_TERMS = {1.0: 32, 2.5: 60, 5.0: 110, 8.8: 230}  # by largest |x|; past 8.8, erf is 1


def lift(value: Array | float | Fraction) -> Array:
    if isinstance(value, Fraction):
        return pair(float(value), float(value - Fraction(float(value))))
    return np.asarray(value, np.complex128)


@cache
def _series(coefficient: Callable[[int], Fraction], terms: int) -> Array:
    return np.array([lift(coefficient(n)) for n in range(terms)])


def _expm1_term(n: int) -> Fraction:
    return Fraction(1, math.factorial(n + 1))


def _sin_term(n: int) -> Fraction:
    return Fraction((-1) ** n, math.factorial(2 * n + 1))


def _cos_term(n: int) -> Fraction:
    return Fraction((-1) ** n, math.factorial(2 * n))


def _erf_term(n: int) -> Fraction:
    """Of a series in x^2 / 64, which keeps the coefficients in range."""
    return Fraction(128**n, math.prod(range(1, 2 * n + 2, 2)))


def _ldexp(x: Array, exponent: Array) -> Array:
    return pair(np.ldexp(x.real, exponent), np.ldexp(x.imag, exponent))


def _reduce(x: Array, period: tuple[float, ...], count: Array) -> Array:
    for part in period:
        x = sub(x, mul(count, part))
    return x


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """k and r, where exp(x) = 2^k * (1 + r)."""
    x = np.where(np.abs(x.real) > 800, np.copysign(800, x.real), x)
    count = np.rint(np.nan_to_num(x.real) / _LN2[0])
    rest = _reduce(x, _LN2, count)
    return count.astype(np.int32), mul(rest, polynomial(_series(_expm1_term, 23), rest))


def _exp(x: Array) -> Array:
    exponent, rest = _exp_parts(x)
    return _ldexp(add(rest, 1), exponent)


def _expm1(x: Array) -> Array:
    exponent, rest = _exp_parts(x)
    return add(_ldexp(rest, exponent), sub(np.ldexp(1.0, exponent), 1))


def _log_near_one(excess: Array) -> Array:
    guess = np.log1p(excess.real)
    reached = _expm1(lift(guess))
    return add(guess, sub(excess, reached).real / (1 + reached.real))


def _log(x: Array) -> Array:
    exponent = np.frexp(x.real * math.sqrt(0.5))[1]
    return _reduce(_log_near_one(sub(_ldexp(x, -exponent), 1)), _LN2, -exponent)


def _log1p(x: Array) -> Array:
    return np.where(np.abs(x.real) < 0.5, _log_near_one(x), _log(add(x, 1)))


def _sqrt(x: Array) -> Array:
    root = np.sqrt(x.real)
    return add(root, sub(x, mul(root, root)).real / (2 * root))


def _abs(x: Array) -> Array:
    return _times_sign(x, x)


def _times_sign(value: Array, x: Array) -> Array:
    sign = np.copysign(1.0, x.real)
    return pair(value.real * sign, value.imag * sign)


def _pow(x: Array, exponent: Array) -> Array:
    logarithm = mul(exponent, _log(_abs(x)))
    size = _exp(logarithm)
    # A low part within the formula's own error is dropped, so that 3^2 rounds up to 9.
    noise = 2.0**-102 * np.abs(logarithm.real) * size.real
    size = np.where(np.abs(size.imag) < noise, size.real, size)
    return mul(size, np.power(np.sign(x.real), exponent.real))


def _tanh(x: Array) -> Array:
    decay = _expm1(mul(_abs(x), -2))
    return _times_sign(div(-decay, add(decay, 2)), x)


def _erf(x: Array) -> Array:
    """From the series with only positive terms, 2x/sqrt(pi) exp(-x^2) sum (2x^2)^n / (2n+1)!!."""
    result = pair(np.sign(x.real))
    todo = np.ones(x.shape, bool)
    for limit, terms in _ERF_TERMS.items():
        chosen = todo & (np.abs(x.real) < limit)
        todo &= ~chosen
        if chosen.any():
            square = mul(x[chosen], x[chosen])
            series = polynomial(_series(_erf_term, terms), mul(square, 1 / 64))
            result[chosen] = mul(mul(x[chosen], _TWO_OVER_ROOT_PI), mul(_exp(-square), series))
    return _times_sign(np.minimum(_abs(result), 1), x)  # the series' own error must not pass 1


def _sin(x: Array, quarter_turns: int = 0) -> Array:
    count = np.rint(x.real / _HALF_PI[0])
    rest, quadrant = _reduce(x, _HALF_PI, count), (count + quarter_turns) % 4
    square = mul(rest, rest)
    sine = mul(rest, polynomial(_series(_sin_term, 16), square))
    value = np.where(quadrant % 2, polynomial(_series(_cos_term, 17), square), sine)
    # Past 2^51 turns the count itself is inexact; NaN hands those over to float64.
    return mul(value, np.where(np.abs(count) < 2**51, np.where(quadrant < 2, 1, -1), np.nan))


def _cos(x: Array) -> Array:
    return _sin(x, quarter_turns=1)


def _atan(x: Array) -> Array:
    guess = lift(np.arctan(x.real))
    sine, cosine = _sin(guess), _cos(guess)
    return add(guess, sub(mul(x, cosine), sine).real / (cosine.real + x.real * sine.real))


def _floor(x: Array) -> Array:
    whole = np.floor(x.real)
    return add(whole, np.where(whole == x.real, np.floor(x.imag), 0))


def _rint(x: Array) -> Array:
    broken_tie = (x.real % 1 == 0.5) & (x.imag != 0)
    whole = np.rint(np.where(broken_tie, x.real + np.copysign(0.5, x.imag), x.real))
    return pair(whole, np.rint(x.imag))


def _dot(a: Array, b: Array, bias: Array | None = None) -> Array:
    return pairs.dot(a, b) if bias is None else add(pairs.dot(a, b), bias)


def _with_ieee_edges(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """Where a formula meets an infinity, a zero or a NaN, float64 knows the answer."""

    def guarded(*args: Array) -> Array:
        result = function(*map(lift, args))
        finite = np.isfinite(result)
        if finite.all():
            return result
        return np.where(finite, result, float64.FUNCTIONS[name](*(x.real for x in args)))

    return guarded


_FORMULAS: dict[str, Callable[..., Array]] = {
    "pow": _pow,
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "sin": _sin,
    "cos": _cos,
    "atan": _atan,
    "sum": lambda x: pairs.dot(*as_product(x)),
    "cumsum": pairs.cumsum,
    "dot": _dot,
}

# NumPy orders complex numbers by real and then imaginary part, which is double-double's order.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: float64.FUNCTIONS[name] for name in ("neg", "maximum", "max", "select")},
    **{name: _with_ieee_edges(name, function) for name, function in _FORMULAS.items()},
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "abs": _abs,
    "floor": _floor,
    "rint": _rint,
    "less": lambda a, b: lift(np.less(a, b)),
    "equal": lambda a, b: lift(np.equal(a, b)),
}
