"""One layer's arithmetic as docs/formats.md defines it, a value at a time and in fractions.

It knows no graph, and skips no rounding.
"""

import math
import operator
from fractions import Fraction

import mpmath
import numpy as np

from tests.numerics.oracles import exact, exactly, summed

mp = mpmath.MPContext()
mp.prec = 400

# The formats in the tests that hold every value of another, and more.
_NARROW = {"float8_e4m3fn", "float8_e4m3fnuz", "float6_e2m3fn", "q3.4"}
_WIDER = {
    "float64": {"float32", "float16", "bfloat16", "q16.16", "q6.10", *_NARROW},
    "float32": {"float16", "bfloat16", "q6.10", *_NARROW},
    "float16": _NARROW,
    "bfloat16": _NARROW,
}


def _is_fixed(name):
    return name.startswith("q")


class Arithmetic:
    def __init__(self, dtype, **keys):
        storage = keys.get("storage", dtype)
        usual = "float32" if storage in {"float32", *_WIDER["float32"]} else "float64"
        self.keys, self.formats, self.fixed = keys, {"storage": storage}, _is_fixed(storage)
        defaults = {"weights": storage, "operands": storage, "compute": usual}
        if self.fixed:
            defaults |= {"operands": "exact", "compute": "exact"}
        for key, default in defaults.items():
            self.formats[key] = keys.get(key, default).replace("storage", storage)
        accumulate = keys.get("accumulate", "exact" if self.fixed else self.formats["compute"])
        self.formats["accumulate"] = accumulate.replace("storage", storage)

    def rounded(self, key, value, offline=False):
        name, keys = self.formats[key], self.keys
        if name == "exact":
            return value
        if offline and _is_fixed(name):
            keys = {**keys, "rounding": "nearest_even"}
        if key in ("compute", "accumulate") and self.formats["storage"] in _WIDER.get(name, ()):
            keys = {}
        saturate, flush = keys.get("overflow") == "saturate", keys.get("subnormals") == "flush"
        return exactly(value, name, keys.get("rounding", "nearest_even"), saturate, flush)

    def cast(self, key, values, offline=False):
        return np.vectorize(lambda x: self.rounded(key, x, offline), [object])(values)

    def read(self, values):
        return self.cast("operands" if self.fixed else "storage", values)

    def parameter(self, values, key="storage"):
        return self.cast(key, values, offline=True)

    def store(self, values):
        return self.cast("storage", values)

    def constant(self, value):
        return self.rounded("compute", value)

    def step(self, operation, *operands):
        def one(*args):
            return self.rounded("compute", exact(operation, *args))

        return np.vectorize(one, [object])(*operands)

    def add(self, a, b):
        return self.step(operator.add, a, b)

    def sub(self, a, b):
        return self.step(operator.sub, a, b)

    def mul(self, a, b):
        return self.step(operator.mul, a, b)

    def div(self, a, b):
        return self.step(lambda a, b: a / b if b else np.float64(a) / 0.0, a, b)

    def function(self, name, values):
        def true(x):
            if isinstance(x, float):
                return float(getattr(np, name)(x))
            y = getattr(mp, name)(mp.mpf(x.numerator) / x.denominator)
            return Fraction(*mpmath.libmp.to_rational(y._mpf_))

        return self.step(true, values)

    def whole(self, function, values):
        return self.step(lambda x: function(x) if math.isfinite(x) else x, values)

    def _accumulated(self, value):
        return self.rounded("accumulate", value)

    def sum(self, terms):
        return summed(list(terms), self.keys.get("order", "pairwise"), self._accumulated)

    def mean(self, terms):
        return self.mul(self.sum(terms), self.constant(Fraction(1, len(terms))))

    def dense(self, x, weight, bias):
        operands, results = self.cast("operands", x), []
        for row, offset in zip(
            self.parameter(weight, "weights"), self.parameter(bias), strict=True
        ):
            terms = [exact(operator.mul, a, b) for a, b in zip(operands, row, strict=True)]
            terms = terms if self.keys.get("fma", True) else [*map(self._accumulated, terms)]
            total = summed(terms, self.keys.get("order", "blocked:256"), self._accumulated)
            results.append(self._accumulated(exact(operator.add, total, offset)))
        return np.array(results, object)
