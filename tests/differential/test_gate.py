"""The quick part of `python -m benchmarks.differential`: every hazard and its healthy twin."""

import pytest

from tests.differential.cases import ROUND, draw
from tests.differential.scoring import score


@pytest.mark.parametrize("seed", range(ROUND))
def test_verdict_blame_and_remedy_hold_in_an_independent_evaluator(seed):
    assert not score(draw(seed)).misses, f"python -m benchmarks.differential --show {seed}"
