"""Findings of a training step: the cause, its line, and a remedy that works in real PyTorch."""

import pytest

from tests.diagnose.planted import HAZARDS
from tests.diagnose.real_steps import judged

_SLOW = {"a decay rounds away"}  # which the benchmark runs


@pytest.mark.parametrize("name", sorted(HAZARDS.keys() - _SLOW))
def test_a_planted_hazard_is_named_and_cured_and_its_twin_passes(name):
    assert judged(HAZARDS[name]).faults == []
