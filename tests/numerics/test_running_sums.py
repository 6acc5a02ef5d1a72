"""Each running total against the sum of its own terms, in exact fractions."""

from functools import partial

import numpy as np
import pytest

from nnprec.numerics.accumulation import running_sums
from nnprec.numerics.draws import Stream
from nnprec.numerics.formats import parse_format
from nnprec.numerics.rules import Accumulator, Rounding, parse_order
from tests.numerics.oracles import assert_same_bits, exactly, summed

ORDERS = ["sequential", "pairwise", "blocked:1", "blocked:4", "blocked:99"]


def totals(terms, name, mode, order, start=0):
    accumulator = Accumulator(Rounding(parse_format(name), mode), parse_order(order))
    native = (name, mode) == ("float32", "nearest_even")
    with np.errstate(all="ignore"):
        return running_sums(terms, accumulator, Stream(7, start), native)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("name", "mode"),
    [("float32", "nearest_even"), ("float32", "up"), ("float16", "nearest_even"), ("q6.4", "down")],
)
def test_each_total_is_the_sum_of_its_terms(name, mode, order):
    terms = np.random.default_rng(0).normal(size=(3, 21)).astype(np.float32).astype(float)
    terms[1] = abs(terms[1]) * 2**13  # overflows float16
    rounded = partial(exactly, name=name, mode=mode)
    wanted = [[summed(row[: k + 1], order, rounded) for k in range(21)] for row in terms.tolist()]
    assert_same_bits(totals(terms, name, mode, order), wanted)


@pytest.mark.parametrize("order", ORDERS)
def test_stochastic_totals_do_not_depend_on_the_batch(order):
    terms = np.ones((4, 2, 21)) / 3
    whole = totals(terms, "bfloat16", "stochastic", order)
    assert_same_bits(totals(terms[3:], "bfloat16", "stochastic", order, terms[:3].size), whole[3:])
    assert (whole[0] != whole[1]).any()
