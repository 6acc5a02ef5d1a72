"""Figures that are merged batch by batch are those of all the samples at once."""

from itertools import pairwise

import numpy as np
import pytest

from nnprec.graph.nodes import Node
from nnprec.measure.errors import ErrorStats, Groups, TypicalSamples
from nnprec.measure.outputs import LabelStats, OutputSpread, OutputStats, measure_output
from nnprec.measure.vectors import Figure, VectorStats, measure_vectors
from nnprec.reference.judged import JudgedValues

CUTS = [(0, 60), (0, 1, 2, 60), (0, 7, 30, 31, 60)]
in_batches = pytest.mark.parametrize("cuts", CUTS)


def output(seed=0, width=5, error=0.3):
    """The true values of 60 samples, and a reading's."""
    random = np.random.default_rng(seed)
    true = random.normal(size=(60, width))
    return true, true + error * random.normal(size=true.shape)


def batches(cuts, true, found):
    for start, stop in pairwise(cuts):
        node = Node(
            index=0,
            op="input",
            args=(),
            shape=(1, true.shape[1]),
            layer=0,
            integer=False,
            constant=False,
            attrs={},
        )
        truth = JudgedValues(node, true[start:stop, None], stop - start, slice(None))
        yield start, truth.leaving_out({}, hopeless=False), found[start:stop, None]


def error_stats(errors, norms, cuts):
    """Of one output of one value, whose terms never cancel."""
    errors, norms, sizes = errors[None], norms[None], np.array([[norms], [norms]])
    typical = TypicalSamples(1, [1], Groups(errors.size, seed=0))
    stats = ErrorStats(typical)
    for part in (slice(start, stop) for start, stop in pairwise(cuts)):
        typical.add(part.start, norms[:, part], sizes[..., part])
        stats.add(part.start, errors[:, part], norms[:, part], sizes[..., part])
    return stats


@pytest.mark.parametrize("cuts", [*CUTS, (0, 25_000), (0, 9_000, 9_001, 22_000, 25_000)])
def test_digits_and_the_worst_sample(cuts):
    random, samples = np.random.default_rng(1), cuts[-1]
    norms, errors = random.uniform(1, 2, samples), random.uniform(0, 1e-3, samples)
    norms[samples - 3], errors[samples - 3] = 2.0, 0.05
    stats = error_stats(errors, norms, cuts)
    (digits,) = stats.digits(np.array([16.0]))
    assert digits.value == pytest.approx(np.log10(np.linalg.norm(norms) / np.linalg.norm(errors)))
    assert digits.interval[0] < digits.value < digits.interval[1]
    assert [x[0, 0] for x in stats.worst_samples] == [0.025, samples - 3]


def test_the_interval_does_not_depend_on_the_batches():
    norms, errors = np.random.default_rng(2).uniform(1, 2, (2, 60)) * [[1], [1e-3]]
    assert len({error_stats(errors, norms, x).digits(np.array([16.0]))[0] for x in CUTS}) == 1


def test_the_standard_error_is_that_of_the_delta_method():
    """digits = -log10(mean e^2) / 2, so its error is std(e^2) / mean(e^2) / (2 ln 10 sqrt n)."""
    errors = np.abs(np.random.default_rng(3).normal(size=2000)) * 1e-3
    (digits,) = error_stats(errors, np.ones(2000), (0, 2000)).digits(np.array([16.0]))
    expected = np.std(errors**2) / np.mean(errors**2) / (2 * np.log(10) * np.sqrt(2000))
    assert digits.stderr == pytest.approx(expected, rel=0.15)


@in_batches
def test_one_infinite_error_leaves_no_digits(cuts):
    errors = np.where(np.arange(60) == 30, np.inf, 1e-6)
    stats = error_stats(errors, np.ones(60), cuts)
    assert stats.digits(np.array([16.0]))[0].value == 0
    assert (stats.nonfinite[0], stats.worst_samples[1][0, 0]) == (1, 30)


@in_batches
def test_extremes_features_and_agreement(cuts):
    (true, found), stats = output(), OutputStats(Groups(60, seed=0))
    for first, truth, value in batches(cuts, true, found):
        stats.add(first, measure_output(truth, value, 1, truth.samples, typical=1.0))
    assert stats.errors.column_peaks == pytest.approx(np.abs(found - true).max(0))
    assert stats.errors.features[:-1] == pytest.approx(np.linalg.norm(found - true, axis=0))
    agreeing = np.mean(found.argmax(1) == true.argmax(1))
    assert stats.agreement.estimate("values").value == pytest.approx(agreeing) and agreeing < 1


@in_batches
def test_a_lone_value_is_a_logit_if_any_batch_shows_it(cuts):
    true, found = np.full((60, 1), 0.4), np.full((60, 1), 0.6)
    for last, agreement in ((0.4, 0), (-0.4, 59 / 60)):
        true[-1], stats = last, OutputStats(Groups(60, seed=0))
        for first, truth, value in batches(cuts, true, found):
            stats.add(first, measure_output(truth, value, 1, truth.samples, typical=1.0))
        assert stats.agreement.estimate("values").value == pytest.approx(agreement)


@in_batches
def test_the_spread_beside_a_huge_offset(cuts):
    true = output()[0] + 1e8 * np.arange(5)
    first, *others = (OutputSpread.of(x, x.samples) for _, x, _ in batches(cuts, true, true))
    assert sum(others, first).value == pytest.approx(true.var(0, ddof=1).mean() ** 0.5, rel=1e-6)


@in_batches
def test_whole_numbers_are_forgiven_one_level_only_as_quantities(cuts):
    true, found = (np.rint(100 * x) for x in output(error=0.02))
    each = (LabelStats.of(truth, x, truth.samples) for _, truth, x in batches(cuts, true, found))
    stats, beyond = sum(each, LabelStats()), np.maximum(np.abs(found - true) - 1, 0)
    assert stats.harm(quantity=False) == pytest.approx(np.mean(found != true))
    assert stats.harm(quantity=True) == pytest.approx(np.linalg.norm(beyond) / np.linalg.norm(true))
    assert stats.largest == beyond.max()


@in_batches
def test_the_kl_divergence(cuts):
    (true, found), stats = output(), VectorStats("logits", Groups(60, seed=0))
    for first, truth, value in batches(cuts, true, found):
        stats.add(first, measure_vectors("logits", truth, value, truth.samples, None))
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (true, found))
    divergences = (p * np.log(p / q)).sum(1)
    assert stats.loss().value == pytest.approx(divergences.mean())
    assert stats.worst_samples[Figure.LOSS] == pytest.approx(divergences)
