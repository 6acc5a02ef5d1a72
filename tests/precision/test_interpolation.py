"""`table_step` and `constants`, against NumPy's own interpolation and rounding."""

import math

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from nnprec.ops import activations, norms
from tests.engine.running import chain, simulate

X = np.arange(-(2**13), 2**13, 7).reshape(-1, 1) / 2**10


def test_tanh_is_a_chord_between_rounded_entries():
    knots = np.arange(0, 9, 1 / 8)
    entries = np.minimum(np.rint(np.tanh(knots) * 1024), 1023)
    expected = np.sign(X) * np.floor(np.interp(abs(X), knots, entries) + 0.5) / 1024
    found = simulate(chain(X, f=activations.tanh), {"dtype": "q4.10", "table_step": "1/8"})
    np.testing.assert_array_equal(found["f"], expected)


@pytest.mark.parametrize(
    ("function", "true"),
    [
        (activations.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (activations.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
        (lambda x: x.apply("erf"), np.vectorize(math.erf)),
    ],
)
def test_the_error_falls_with_the_square_of_the_step(function, true):
    def error(step):
        found = simulate(chain(X, f=function), {"dtype": "q4.24", "table_step": step})
        return abs(found["f"] - true(X)).max()

    assert error("1/8") < 1 / 8**3
    assert error("1/8") / error("1/32") == pytest.approx(16, rel=0.15)


def test_floating_point_and_an_exponential_of_any_sign_have_no_table():
    for function, dtype in ((activations.tanh, "float16"), (lambda x: x.apply("exp"), "q12.10")):
        model = chain(X, f=function)
        tabled, plain = (simulate(model, {"dtype": dtype, **x}) for x in ({"table_step": "1"}, {}))
        np.testing.assert_array_equal(tabled["f"], plain["f"])


def test_a_batch_norms_gain_is_worked_out_first_and_rounded_once():
    def batch_norm(x):
        mean, variance = (
            x.builder.parameter(n, np.array([v])) for n, v in (("m", 1.3), ("v", 0.3))
        )
        return norms.batch_norm(x, 1e-5, mean, variance)

    gain = np.rint(16 / math.sqrt(0.3 + 1e-5)) / 16
    found = simulate(chain(X, f=batch_norm), {"dtype": "q8.14", "constants": "q4.4"})
    np.testing.assert_array_equal(found["f"], X * gain + np.rint(-1.3 * gain * 16) / 16)


def test_a_step_is_a_power_of_two():
    model = {"input": {"shape": [2]}, "layers": ["tanh"]}
    run = nnprec.analyze(model, dtype="q4.12", set="table_step=0.25").runs[0]
    assert run.precision["table_step"] == "1/4"
    assert run.output.predicted_digits == pytest.approx(run.output.digits, abs=0.05)
    with pytest.raises(UserError, match="a power of two"):
        nnprec.analyze(model, dtype="q4.12", set="table_step=0.1")
