"""The quick part of the differential suite's modules, and the oracle that judges them."""

from dataclasses import replace

import pytest

from tests.differential.modules.cases import ROUND, draw
from tests.differential.modules.oracle import Oracle
from tests.differential.modules.scoring import score

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the old weight norm's
HEALTHY = 1  # the twin of the case with no hazard


@pytest.mark.parametrize("seed", [*range(0, ROUND, 2), *range(1, ROUND, 8)])
def test_the_verdict_is_pytorchs_and_the_module_is_left_as_it_was(seed):
    command = f"python -m benchmarks.differential --kind modules --show {seed}"
    assert not score(draw(seed)).misses, command


def verdict(way, dtype, digits):
    case = replace(draw(HEALTHY), ways=(way,), dtype=dtype, declared=False)
    return Oracle(replace(case, budget={"min_digits": digits})).verdict


def test_the_exact_run_is_not_rounded_by_the_modules_own_casts():
    assert verdict(("block", "through float16"), "float32", 5) == "fail"
    assert verdict(("block", "through float64"), "float32", 5) == "pass"


def test_a_module_that_raises_in_the_dtype_must_fail():
    assert verdict(("holder", "plain_list"), "float16", 2) == "fail"
    assert verdict(("holder", "plain_list"), "autocast-float16", 2) == "pass"
    assert verdict(("holder", "closure"), "float16", 2) == "pass"
