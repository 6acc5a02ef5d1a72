"""What a small part's error is held against, by why it is small."""

import numpy as np
import pytest

from nnprec.reference.yardstick import FeatureSizes, Yardstick

SAMPLES = 101


def last_sample(own, unswitched, terms, width=1):
    """Its yardstick, among samples whose three sizes are all 1."""
    norms, sizes = np.ones((1, SAMPLES)), np.ones((2, 1, SAMPLES))
    norms[0, -1], sizes[:, 0, -1] = own, (unswitched, terms)
    return Yardstick(norms, sizes, [width]).of_outputs(norms, sizes)[0, -1]


@pytest.mark.parametrize(
    ("own", "unswitched", "terms", "against"),
    [
        pytest.param(50, 50, 50, 50, id="large"),
        pytest.param(1e-3, 1e-3, 1, 1, id="cancelled by chance"),
        pytest.param(1e-3, 1e-3, 1e-3, 1e-3, id="small by its kind"),
        pytest.param(1e-6, 1e-6, 1e-3, 1e-3, id="small by its kind, and cancelled too"),
        pytest.param(1e-9, 0.02, 0.02, 0.02, id="switched off"),
        pytest.param(1e-9, 1e6, 1e6, 1, id="switched off, and no more than the others"),
    ],
)
def test_a_sample(own, unswitched, terms, against):
    assert last_sample(own, unswitched, terms) == pytest.approx(against)


def test_many_values_do_not_all_cancel_by_chance():
    assert last_sample(1e-3, 1e-3, 1, width=100) == 1e-3


def test_many_values_that_move_as_one_may():
    norms = np.abs(np.random.default_rng(0).normal(size=(1, SAMPLES)))
    norms[0, -1] = 1e-3
    sizes = np.array([norms, np.ones_like(norms)])
    assert Yardstick(norms, sizes, [100]).of_outputs(norms, sizes)[0, -1] == np.median(norms)


def test_the_low_end_of_a_ramp_is_small_by_chance():
    norms = np.linspace(0.001, 1, 1000)[None]
    sizes = np.array([norms, norms])
    against = Yardstick(norms, sizes, [1]).of_outputs(norms, sizes)
    assert against == pytest.approx(np.maximum(norms, 0.5005))


def test_an_inner_layer_is_held_against_at_least_its_median_sample():
    norms, sizes = np.array([[1e-6, 2, 30], [1, 1, 1]]), np.ones((2, 1, 3))
    assert Yardstick(norms, sizes, [1]).of_points(norms, sizes)[0].tolist() == [2, 2, 30]


def features(count, own, unswitched, terms):
    """All three sizes are 1, but for the first feature's. The dwarfed values come last."""
    sizes = np.ones((5, count + 1))
    sizes[:3, 0] = own, unswitched, terms
    return FeatureSizes(*sizes), [slice(0, count)]


@pytest.mark.parametrize(
    ("unswitched", "against"), [(1e-6, 1e-6), (5e-6, 1e-6), (0.01, 0.01), (1e6, 0.75**0.5)]
)
def test_a_feature_that_is_switched_off(unswitched, against):
    sizes, axes = features(4, 1e-6, unswitched, unswitched)
    assert sizes.against(axes)[0] == pytest.approx(against)


@pytest.mark.parametrize(
    ("samples", "own", "against"), [(1, 0.01, 0.75**0.5), (1, 1e-6, 1e-6), (1000, 0.01, 0.01)]
)
def test_a_feature_cancels_by_chance_only_in_few_samples_and_not_too_far(samples, own, against):
    sizes, axes = features(4, own, own, 1)
    found = sizes.against_allowing_for_chance(axes, 4 * samples)
    assert found[0] == pytest.approx(against, rel=1e-4)
