"""Each rule of the verdict, on figures that are written by hand."""

import math

import pytest

from nnprec.config.budget import Limits
from nnprec.errors import UserError
from nnprec.results import IntegerOutput, LostFeature, OutputResult
from nnprec.verdict.baseline import BaselineRun
from nnprec.verdict.rules import changed, dropped, past_limits, unfit

HALF = 3.7  # the digits that one rounding to float16 leaves


def output(digits=3.0, worst=None, feature=None, **figures):
    return OutputResult(
        name="fc",
        type="dense",
        tensor="y",
        digits=digits,
        worst_sample_digits=digits if worst is None else worst,
        lost_feature=None if feature is None else LostFeature(name="feature 2", digits=feature),
        **figures,
    )


def logits(health, digits=3.0, **figures):
    return output(digits, health=health, kl_divergence=0.01, **figures)


def rules(misses):
    return [miss.rule for miss in misses]


@pytest.mark.parametrize(
    ("figures", "limits", "missed"),
    [
        (output(1.0), {}, []),
        (output(0.99), {}, ["floor"]),
        (output(0.99), {"max_lost_digits": 9}, ["floor"]),
        (output(0.5), {"min_digits": 0.2}, []),
        (output(0.5), {"min_worst_sample_digits": 0.2}, []),
        (output(0.0), {"min_digits": 0}, ["no_digits"]),
        (output(math.nan), {"min_digits": 0}, ["no_digits"]),
        (output(0.0), {"max_abs_error": 1}, []),
        (output(0.0, nonfinite_samples=1), {"max_abs_error": 1}, ["not_finite"]),
        (output(0.5), {"max_kl": 1}, ["floor"]),
        (logits("works", 0.0), {}, []),
        (logits("degraded", 2.8), {}, []),
        (logits("degraded", 2.6), {}, ["floor"]),
        (logits("degraded", 0.0), {"max_kl": 1}, []),
        (logits("ruined"), {}, ["ruined"]),
        (logits("ruined"), {"min_digits": 2}, []),
        (logits("ruined"), {"min_digits": 2, "max_kl": 1}, ["ruined"]),
        (logits("ruined", 0.0), {"max_kl": 1}, ["ruined", "no_digits"]),
    ],
)
def test_a_whole_output(figures, limits, missed):
    assert rules(unfit(figures, [Limits(**limits)], HALF)) == missed


@pytest.mark.parametrize(
    ("figures", "limits", "missed"),
    [
        (output(worst=1.0), {}, []),
        (output(worst=0.9), {}, ["lost_sample"]),
        (output(1.8, worst=0.9), {}, []),
        (output(worst=2.1), {"min_digits": 2.5}, []),
        (output(worst=2.0), {"min_digits": 2.5}, ["lost_sample"]),
        (output(worst=2.0), {"min_digits": 2.0}, []),
        (output(9.0, worst=2.8), {"min_digits": 3}, []),
        (output(worst=0.9), {"min_worst_sample_digits": 0.5}, []),
        (output(worst=0.9), {"max_abs_error": 1}, []),
        (output(feature=0.9), {}, ["lost_feature"]),
        (output(feature=1.5), {}, []),
        (output(feature=1.5), {"min_digits": 2}, ["lost_feature"]),
        (output(feature=0.9), {"min_worst_sample_digits": 0.5}, ["lost_feature"]),
        (logits("degraded", worst=0.5, feature=0.5), {}, []),
        (logits("works", worst=0.5), {"min_digits": 2}, ["lost_sample"]),
    ],
)
def test_a_part_fails_if_it_stands_out_and_is_under_the_limit(figures, limits, missed):
    assert rules(unfit(figures, [Limits(**limits)], HALF)) == missed


def test_the_strictest_of_several_limits_holds_a_part():
    [miss] = unfit(output(worst=1.5), [Limits(min_digits=1), Limits(min_digits=2), Limits()], HALF)
    assert (miss.rule, miss.value, miss.limit) == ("lost_sample", 1.5, 2)


def test_a_coarse_format_may_lose_one_digit_of_its_own():
    assert [rules(unfit(output(x), [], ordinary=1.5)) for x in (0.5, 0.49)] == [[], ["floor"]]


@pytest.mark.parametrize(
    ("key", "field", "limit", "worse"),
    [
        ("min_worst_sample_digits", "worst", 2.0, 1.99),
        ("max_lost_digits", "lost_digits", 1.0, 1.01),
        ("min_agreement", "agreement", 0.9, 0.89),
        ("max_abs_error", "max_abs_error", 0.1, 0.11),
        ("max_kl", "kl_divergence", 0.1, 0.11),
        ("max_perplexity_ratio", "perplexity_ratio", 1.1, 1.11),
        ("min_cosine", "cosine", 0.9, 0.89),
    ],
)
def test_a_limit_is_met_by_itself_and_by_nothing_worse(key, field, limit, worse):
    found = [
        past_limits(output(**{field: x}), Limits(**{key: limit})) for x in (limit, worse, math.nan)
    ]
    assert [*map(rules, found)] == [[], [key], [key]]


def test_each_feature_has_its_own_limit():
    figures = output(max_abs_error=5, feature_max_abs_errors=[5, 0.2, 0.01])
    [miss] = past_limits(figures, Limits(max_abs_error=[9, 0.1, 0.1]))
    assert (miss.value, miss.limit) == (0.2, 0.1) and "feature 1" in miss.message


def test_an_output_with_no_agreement_is_refused_unless_labels_have_one():
    assert rules(past_limits(output(), Limits(min_agreement=1), has_labels=True)) == []
    with pytest.raises(UserError, match="no agreement"):
        rules(past_limits(output(), Limits(min_agreement=1)))


LABELS, PIXELS = {"agreement": 0.85}, {"agreement": 0.1, "digits": 0.8, "max_abs_error": 3}


@pytest.mark.parametrize(
    ("figures", "limits", "missed"),
    [
        ({"agreement": 0.9}, {"min_digits": 9}, []),
        (LABELS, {}, ["labels"]),
        (LABELS, {"min_agreement": 0.8}, []),
        (LABELS, {"min_agreement": 0.86}, ["min_agreement"]),
        (PIXELS, {"min_agreement": 1}, ["floor"]),
        (PIXELS, {"min_digits": 0.5}, []),
        (PIXELS, {"min_worst_sample_digits": 2}, ["min_worst_sample_digits"]),
        (PIXELS, {"max_abs_error": 3}, []),
        (PIXELS, {"max_abs_error": 2}, ["max_abs_error"]),
        (PIXELS, {"max_lost_digits": 2}, ["floor", "max_lost_digits"]),
    ],
)
def test_whole_numbers(figures, limits, missed):
    integers = IntegerOutput(name="fc", tensor="y", **figures)
    assert rules(changed(integers, Limits(**limits), HALF)) == missed


@pytest.mark.parametrize(
    ("before", "now", "drop"),
    [
        ({"": 3.25}, output(3.0), None),
        ({"": 3.5}, output(3.0), 0.5),
        ({"": 30.0}, output(15.0), None),
        ({"": 3.0, " against its spread": 3.0}, output(4.0, rms_error=0.01, spread=1.0), 1.0),
        ({"": 3.0, " by its KL divergence": 3.0}, output(3.0, kl_divergence=5e-5), 1.0),
    ],
)
def test_a_drop_from_the_baseline(before, now, drop):
    found = dropped(now, BaselineRun({"y": before}, {}), most=0.25, cap=15.0)
    assert [miss.value for miss in found] == ([] if drop is None else [pytest.approx(drop)])
