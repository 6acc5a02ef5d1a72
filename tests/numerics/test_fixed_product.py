from fractions import Fraction

import numpy as np
import pytest

from nnprec.numerics.formats import parse_format
from nnprec.numerics.quick_products import fixed_product
from nnprec.numerics.rules import Accumulator, Rounding, parse_order
from tests.engine.integers import MODES, stored
from tests.numerics.oracles import assert_same_bits


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
@pytest.mark.parametrize("name", ["q4.3", "uq4.3"])
def test_bits_are_those_of_fractions(name, overflow, mode):
    random = np.random.default_rng(0)
    a, b = random.integers(-16, 16, (3, 6)) / 4, random.integers(-24, 24, (6, 17)) / 8
    expected = np.zeros((3, 17))
    for i, j in np.ndindex(expected.shape):
        for x, w in zip(a[i], b[:, j], strict=True):
            total = Fraction(expected[i, j]) + stored(x * w, name, mode, overflow)
            expected[i, j] = stored(total, name, mode, overflow)
    rounding = Rounding(parse_format(name), mode, wrap=overflow == "wrap")
    accumulator = Accumulator(rounding, parse_order("sequential"), fused=False)
    assert_same_bits(fixed_product(a, b, accumulator), expected)
    assert fixed_product(a / 3, b / 3, accumulator) is None  # float64 would round these products
