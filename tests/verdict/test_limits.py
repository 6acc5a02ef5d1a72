"""All that is known of a budget key follows from its row."""

from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest

from nnprec.config.budget import KEYS, Limits
from nnprec.results import OutputResult
from nnprec.verdict.limits import spare_digits, variance_that_may_stay, wanted_digits
from nnprec.verdict.rules import past_limits


def test_every_key_has_a_row_that_names_a_figure():
    assert KEYS.keys() == Limits.model_fields.keys()
    assert {row.figure for row in KEYS.values()} <= {x.name for x in fields(OutputResult)}
    assert all(key.startswith(("min_", "max_")) for key in KEYS)


def with_errors(size):
    """Each figure by its definition, for errors of this size on values of size 1."""
    random = np.random.default_rng(0)
    true, errors = random.normal(size=(2, 1000, 8)) * np.array([1, size])[:, None, None]
    found = true + errors
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (true, found))
    divergence = (p * np.log(p / q)).sum(1).mean()
    lengths = np.linalg.norm(true, axis=1) * np.linalg.norm(found, axis=1)
    return OutputResult(
        name="y",
        type="dense",
        worst_sample_digits=-np.log10(size),
        lost_digits=7 + np.log10(size),
        max_abs_error=np.abs(errors).max(),
        proved_error=np.abs(errors).max(),  # if these are all the inputs
        agreement=1 - size,
        kl_divergence=divergence,
        perplexity_ratio=np.exp(divergence),
        cosine=((true * found).sum(1) / lengths).mean(),
    )


def just_met(key, size):
    return getattr(with_errors(size), KEYS[key].figure)


@pytest.mark.parametrize("key", KEYS)
def test_ten_times_the_error_is_one_digit_and_a_hundred_times_the_variance(key):
    limits, worse = Limits(**{key: just_met(key, 0.003)}), with_errors(0.03)
    assert [*spare_digits(limits, worse)] == [pytest.approx(-1, abs=0.02)]
    [miss] = past_limits(worse, limits)
    violation = SimpleNamespace(criterion=miss.rule, value=miss.value, limit=miss.limit)
    assert variance_that_may_stay(violation) == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("key", KEYS)
def test_a_limit_asks_for_about_the_digits_that_meet_it(key):
    wanted = wanted_digits(key, just_met(key, 0.01), start=7, typical=1.0, samples=1000)
    assert wanted == pytest.approx(2, abs=0.1)


def test_decisions_that_agree_do_not_show_by_how_much():
    assert [*spare_digits(Limits(min_agreement=0.5), with_errors(0.01))] == []


def test_a_lucky_perplexity_has_only_the_room_that_its_kl_divergence_leaves():
    lucky = OutputResult(name="y", type="dense", perplexity_ratio=0.99, kl_divergence=1e-3)
    limits = Limits(max_perplexity_ratio=np.exp(0.1))
    assert [*spare_digits(limits, lucky)] == [pytest.approx(1)]
