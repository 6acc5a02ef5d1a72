"""`shifts`, against NumPy's own rounding."""

import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.ops.activations import relu
from nnprec.ops.linear import dense
from tests.engine.running import chain, simulate

X = np.random.default_rng(0).uniform(-1, 1, (50, 2)) * [6000, 0.05]
WEIGHTS = np.array([[3.1e-4, 17.3], [-1.2e-4, -8.9]])


def layer(x):
    return dense(x, x.builder.parameter("w", WEIGHTS))


def test_each_feature_and_its_weights_move_their_binary_points_apart():
    found = simulate(chain(X, fc=layer), {"dtype": "q4.12", "shifts": "10, -7"})
    steps = np.exp2([10 - 12, -7 - 12])
    x, w = np.rint(X / steps) * steps, np.rint(WEIGHTS * steps * 2**24) / steps / 2**24
    np.testing.assert_array_equal(found["input"], x)
    np.testing.assert_array_equal(found["fc"], np.rint(x @ w.T * 4096) / 4096)


def test_a_layer_in_floating_point_reads_the_true_values():
    keys, rules = {"dtype": "q4.12", "shifts": "10, -7"}, {"fc": {"dtype": "float64"}}
    found, steps = simulate(chain(X, fc=layer), keys, rules), np.exp2([10 - 12, -7 - 12])
    np.testing.assert_allclose(found["fc"], np.rint(X / steps) * steps @ WEIGHTS.T, atol=1e-14)


@pytest.mark.parametrize(
    ("function", "keys", "cause"),
    [
        (layer, {"shifts": "1"}, "has 1 number, and the input has 2 features"),
        (relu, {"shifts": "1, 2"}, "only dense layers"),
    ],
)
def test_shifts_that_do_not_fit_the_network_are_refused(function, keys, cause):
    with pytest.raises(UserError, match=cause):
        simulate(chain(X, f=function), {"dtype": "q4.12", **keys})
