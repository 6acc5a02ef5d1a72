import math

import numpy as np
import pytest

from nnprec.numerics.draws import Stream, gaussian, stream_key, uniform
from nnprec.numerics.norms import all_finite, norms, peak


@pytest.mark.parametrize("scale", [0, 1e-310, 1e-200, 1e-145, 1, 1e145, 1e200, 1e306])
def test_norms_neither_overflow_nor_underflow(scale):
    rows = np.random.default_rng(0).normal(size=(3, 37)) * [[scale], [1], [scale]]
    np.testing.assert_allclose(norms(rows, 3), [math.hypot(*row) for row in rows], rtol=1e-12)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_noticed_but_is_no_peak(bad):
    rows = np.array([[3.0, -4.0], [bad, 1.0]])
    assert norms(rows, 2).tolist() == [5, math.inf]
    assert (peak(rows), all_finite(rows), all_finite(rows[0])) == (4, False, True)


@pytest.mark.parametrize(
    ("draw", "cumulative"),
    [(uniform, lambda x: x), (gaussian, np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2))],
)
def test_draws_follow_their_law_and_are_independent(draw, cumulative):
    count = 40_000
    first, second = (draw(Stream(stream_key(0, node)), (count,)) for node in (1, 2))
    distance = np.abs(cumulative(np.sort(first)) - np.arange(count) / count).max()
    assert distance < 2 / math.sqrt(count)  # Kolmogorov and Smirnov's test, at 0.1%
    for other in (second, np.roll(first, 1), np.roll(first, 64)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / math.sqrt(count)
    np.testing.assert_array_equal(
        draw(Stream(stream_key(0, 1), 100), (5, 2)).ravel(), first[100:110]
    )
