import pytest

from nnprec.harm import is_breaking, is_broken, is_far_below, is_usable, stands_out
from nnprec.results import Harm, IntegerOutput, OutputResult


def test_exactly_one_digit_is_not_broken_and_an_unknown_figure_is():
    assert [is_broken(x) for x in (1.0, 0.999, 0.0, None)] == [False, True, True, True]


def test_a_part_stands_out_by_one_digit_and_is_far_below_by_two():
    assert [stands_out(x, 3.5) for x in (2.6, 2.5, 1.5)] == [False, True, True]
    assert [is_far_below(x, 3.5) for x in (2.5, 1.6, 1.5)] == [False, False, True]


@pytest.mark.parametrize(
    ("digits", "health", "usable"),
    [(1.2, None, True), (0.8, None, False), (0.1, "works", True), (5.0, "degraded", False)],
)
def test_health_takes_the_place_of_digits(digits, health, usable):
    assert is_usable(OutputResult(name="y", type="dense", digits=digits, health=health)) == usable
    assert is_breaking(Harm(part="output", digits=digits, health=health)) != usable


@pytest.mark.parametrize(
    ("agreement", "digits", "usable"),
    [(0.9, None, True), (0.89, None, False), (0.1, 2.0, True), (0.99, 0.5, False)],
)
def test_labels_go_by_agreement_and_quantities_by_digits(agreement, digits, usable):
    output = IntegerOutput(name="y", tensor="y", agreement=agreement, digits=digits)
    assert is_usable(output) == usable
