"""The input's quantisers against decimal and a list of levels, and their errors against draws."""

import numpy as np
import pytest

from nnprec.graph.noise import Noise
from nnprec.numerics.quantizers import Levels, SignificantDigits
from tests.numerics.oracles import in_digits


@pytest.mark.parametrize("digits", range(1, 13))
def test_significant_digits_are_those_of_decimal(digits):
    random = np.random.default_rng(digits)
    x = random.uniform(1, 10, 500) * 10.0 ** random.integers(-9, 9, 500)
    powers = np.array([float(f"1e{n}") for n in range(-9, 9)])
    x = np.concatenate([x, -x, powers, *(np.nextafter(powers, end) for end in (0, 1e9)), [0, 12.5]])
    np.testing.assert_array_equal(SignificantDigits(digits).nearest(x), in_digits(x, digits))


def test_significant_digits_at_any_size():
    x = np.random.default_rng(0).uniform(1, 10, 600) * 10.0 ** np.arange(-300, 300)
    np.testing.assert_allclose(SignificantDigits(3).nearest(x), in_digits(x, 3), rtol=1e-15)


@pytest.mark.parametrize("bits", range(1, 11))
def test_the_nearest_level_is_taken(bits):
    random = np.random.default_rng(bits)
    low, high = np.sort(random.normal(0, 100, 2))
    levels = np.linspace(low, high, 2**bits)
    x = random.uniform(2 * low - high, 2 * high - low, 1000)
    found = Levels((high - low) / (2**bits - 1), low, high).nearest(x)
    expected = levels[abs(x[:, None] - levels).argmin(1)]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)
    assert (found.min(), found.max()) == (low, high)


def test_a_cell_holds_the_values_that_round_to_its_level():
    quantizer, levels = SignificantDigits(3), np.array([1.0, -1.0, 9.99, 0.001, 250.0])
    low, high = quantizer.cell(levels)
    np.testing.assert_allclose(low, [0.9995, -1.005, 9.985, 0.0009995, 249.5])
    np.testing.assert_allclose(high, [1.005, -0.9995, 9.995, 0.001005, 250.5])
    assert quantizer.cell(np.zeros(1)) == (0, 0)


@pytest.mark.parametrize("std", [0.6, 3.0, 40.0])
@pytest.mark.parametrize("value", [-200, -4, -0.2, 1.3, 30.4, 62, 66, 300])
def test_the_moments_of_noisy_levels_are_those_of_draws(value, std):
    draws = np.random.default_rng(0).normal(value, std, 200_000)
    errors = np.clip(np.round(draws), 0, 63) - value
    mean, spread = Noise(std, 0.0, Levels(1.0, 0.0, 63.0)).moments(np.array([float(value)]))
    size = np.sqrt(np.mean(errors**2))
    assert mean[0] == pytest.approx(errors.mean(), abs=0.04 * size)
    assert spread[0] == pytest.approx(errors.std(), abs=0.04 * size)


def test_errors_are_known_only_at_zero_and_at_the_ends():
    x = np.array([-30, -9.8, -4.3, 0, 0.2, 7.1, 10, 12])
    mean, std = Noise(quantizer=Levels(1.0, -10.0, 10.0)).moments(x)
    np.testing.assert_allclose(mean, [20, -0.2, 0, 0, -0.2, 0, 0, -2])
    np.testing.assert_allclose(std**2 * 12, [0, 0, 1, 0, 0, 1, 0, 0])


def test_an_exact_zero_has_no_error_in_significant_digits():
    noise = Noise(relative=1e-3, quantizer=SignificantDigits(3))
    mean, std = noise.moments(np.array([0.0, 250.0]))
    assert not mean.any()
    np.testing.assert_allclose(std**2, [0, 0.25**2 + 1 / 12])
