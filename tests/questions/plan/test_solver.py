"""The solver by itself, on prices that are drawn at random."""

import numpy as np
import pytest

from nnprec.questions.plan.prices import Prices
from nnprec.questions.plan.solver import cheapest


@pytest.mark.parametrize("seed", range(6))
def test_the_last_bits_of_the_prices_do_not_choose_among_equally_cheap_plans(seed):
    random, bits = np.random.default_rng(seed), np.arange(4, 13)
    sizes = np.outer(random.choice([8, 16], 8), bits) / 8
    variances = random.uniform(1, 4, (8, 1, 1)) * 4.0 ** -bits[:, None]

    def solved():
        moved = (x * (1 + 1e-14 * random.standard_normal(x.shape)) for x in (sizes, variances))
        prices = Prices([], *moved, reads={}, holds=np.ones((9, 9), bool), barred={})
        return cheapest(prices, np.array([3e-4]), tried=[])

    first = solved()
    assert first and all(solved() == first for _ in range(3))
