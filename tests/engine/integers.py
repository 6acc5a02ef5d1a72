"""Fixed point in Python's integers and fractions, as firmware would compute it."""

import math
import re
from fractions import Fraction

HALF = Fraction(1, 2)
MODES = {
    "down": math.floor,
    "up": math.ceil,
    "toward_zero": math.trunc,
    "nearest_even": round,
    "nearest_up": lambda x: math.floor(x + HALF),
    "nearest_down": lambda x: math.ceil(x - HALF),
    "nearest_away": lambda x: math.trunc(x + (HALF if x > 0 else -HALF)),
    "nearest_zero": lambda x: math.ceil(x - HALF) if x > 0 else math.floor(x + HALF),
}


def stored(value, name, mode, overflow):
    if name == "exact":
        return Fraction(value)
    unsigned, whole, fraction = re.fullmatch(r"(u?)q(\d+)\.(\d+)", name).groups()
    bits, scale = int(whole) + int(fraction), 2 ** int(fraction)
    low = 0 if unsigned else -(2 ** (bits - 1))
    code = MODES[mode](Fraction(value) * scale) - low
    code = code % 2**bits if overflow == "wrap" else min(max(code, 0), 2**bits - 1)
    return Fraction(code + low, scale)


class Keys:
    def __init__(self, dtype, rounding="nearest_even", overflow="saturate", **others):
        self.storage, self.rounding, self.overflow, self.others = dtype, rounding, overflow, others

    def put(self, value, key="storage", default="exact"):
        name = self.storage if key == "storage" else self.others.get(key, default)
        return stored(value, name, self.rounding, self.overflow)

    def offline(self, value, name):
        mode = self.others.get("weight_rounding", "nearest_even")
        return stored(value, name, mode, self.overflow)


def dense(xs, weight, bias, keys):
    xs, ys = [keys.put(x, "operands") for x in xs], []
    for row, b in zip(weight, bias, strict=True):
        ws = [keys.offline(w, keys.others.get("weights", keys.storage)) for w in row]
        terms, b = [x * w for x, w in zip(xs, ws, strict=True)], keys.offline(b, keys.storage)
        first = keys.others.get("bias_first", False)
        total = 0
        for term in [b, *terms] if first else terms:
            term = term if keys.others.get("fma", True) else keys.put(term, "accumulate")
            total = keys.put(total + term, "accumulate")
        ys.append(keys.put(total if first else keys.put(total + b, "accumulate")))
    return ys


def relu(xs, keys):
    return [keys.put(max(keys.put(x, "operands"), 0)) for x in xs]


def added(xs, ys, keys):
    pairs = zip(xs, ys, strict=True)
    return [keys.put(keys.put(x, "operands") + keys.put(y, "operands")) for x, y in pairs]


def looked_up(xs, function, entries, reach, keys):
    step = Fraction(2 * reach, entries)
    places = (min(max(math.trunc(x / step), -entries // 2), entries // 2 - 1) for x in xs)
    return [keys.put(function(place * step)) for place in places]
