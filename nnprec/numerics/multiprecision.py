"""The primitives in mpmath, on object arrays, with IEEE's answers where mpmath would raise."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import mpmath
import numpy as np
from mpmath.libmp import from_float

from nnprec.numerics import float64
from nnprec.numerics.arrays import Array

_HUGE = 1e15  # exp of more than this is as good as infinite, and costs mpmath dearly


def _each(function: Callable[..., Any], operands: int = 1) -> Callable[..., Array]:
    ufunc = np.frompyfunc(function, operands, 1)
    return lambda *arrays: np.asarray(ufunc(*arrays), object)


class Multiprecision:
    """Has a context of its own, so the user's mpmath precision is never touched."""

    def __init__(self, digits: int) -> None:
        self.context = context = mpmath.MPContext()
        context.dps = digits
        scalar = {name: self._bounded(name) for name in ("exp", "expm1", "tanh", "erf")}
        scalar |= {name: self._periodic(name) for name in ("sin", "cos")}
        self.functions: dict[str, Callable[..., Array]] = {
            "add": np.add,
            "sub": np.subtract,
            "mul": np.multiply,
            "div": _each(self._real("div", operator.truediv), 2),
            "pow": _each(self._real("pow", self._pow), 2),
            "neg": np.negative,
            "abs": np.abs,
            "rint": _each(self._real("rint", context.nint)),
            "maximum": _each(self._maximum, 2),
            "select": float64.FUNCTIONS["select"],
            "less": _each(lambda a, b: context.mpf(a < b), 2),
            "equal": _each(lambda a, b: context.mpf(a == b), 2),
            "sum": lambda x: self._along_rows(context.fsum, x),
            "cumsum": float64.FUNCTIONS["cumsum"],
            "max": lambda x: self._along_rows(self._max, x),
            "dot": self._dot,
        }
        for name in float64.FUNCTIONS.keys() - self.functions.keys():  # mpmath's of the same name
            function = scalar.get(name) or getattr(context, name)
            self.functions[name] = _each(self._real(name, function))

    def lift(self, value: Array | float | Fraction) -> Array:
        number = self.context.mpf
        if isinstance(value, Fraction):
            return np.asarray(number(value.numerator) / value.denominator, object)
        if isinstance(value, np.ndarray) and value.dtype == object:
            return value
        make = self.context.make_mpf  # a third of the constructor's time, for every weight
        high = _each(lambda x: make(from_float(x)))(np.asarray(value.real, np.float64))
        return np.asarray(high + value.imag if np.iscomplexobj(value) else high, object)

    def lower(self, value: Array) -> Array:
        """What is finite but too large becomes NaN, lest a simulated infinity seem to match it."""

        def to_pair(x: Any) -> complex:
            high = float(x)
            high = np.nan if np.isinf(high) and x != high else high
            return complex(high, float(x - high) if np.isfinite(high) else 0.0)

        return _each(to_pair)(value).astype(np.complex128) if value.dtype == object else value

    def _real(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def real(*args: Any) -> Any:
            try:
                result = function(*args)
            except (ZeroDivisionError, ValueError, OverflowError):
                signs = [float(self.context.sign(x)) if name == "div" else float(x) for x in args]
                return self.context.mpf(float(float64.FUNCTIONS[name](*signs)))
            return result if isinstance(result, self.context.mpf) else self.context.nan

        return real

    def _bounded(self, name: str) -> Callable[..., Any]:
        function, infinity = getattr(self.context, name), self.context.inf
        return lambda x: function(x * infinity if abs(x) > _HUGE else x)

    def _periodic(self, name: str) -> Callable[..., Any]:
        function = getattr(self.context, name)
        return lambda x: function(x) if np.isfinite(float(x)) else self.context.nan

    def _pow(self, x: Any, exponent: Any) -> Any:
        if x == 0 or not (self.context.isfinite(x) and self.context.isfinite(exponent)):
            raise ValueError("IEEE has its own rules here")
        return x**exponent

    def _maximum(self, a: Any, b: Any) -> Any:
        return a if a > b or self.context.isnan(a) else b

    def _max(self, row: Array) -> Any:
        largest = -self.context.inf
        for value in row:
            largest = self._maximum(largest, value)
        return largest

    def _along_rows(self, function: Callable[..., Any], *arrays: Array) -> Array:
        arrays = np.broadcast_arrays(*arrays)
        result = np.empty((*arrays[0].shape[:-1], 1), object)
        for index in np.ndindex(result.shape[:-1]):
            result[(*index, 0)] = function(*(array[index] for array in arrays))
        return result

    def _dot(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        rows, columns = a[..., :, None, :], b.mT[..., None, :, :]
        product = self._along_rows(self.context.fdot, rows, columns)[..., 0]
        return product if bias is None else product + bias
