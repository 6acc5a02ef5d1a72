"""`verify` in fixed point, on firmware in integers that shares no code with ours."""

import numpy as np
import pytest

import nnprec
from tests.networks import dense, write

BITS = 8  # of q8.8's fraction
ONE = 2**BITS


def shifted(total, truncates=False):
    """By BITS, to nearest even unless it truncates."""
    whole, rest = np.divmod(total, ONE)
    return whole if truncates else whole + (2 * rest + whole % 2 > ONE)


def tanh(words, rounding=np.rint):
    return rounding(np.tanh(words / ONE) * ONE).astype(int)


ACTIVATIONS = {
    "relu": lambda words: words.clip(0),
    "tanh": tanh,
    "leaky_relu": lambda words: np.where(words > 0, words, shifted(words * 655 // ONE)),
}


class Controller:
    def __init__(self, folder, activation, seed=0, samples=200, head=()):
        random = np.random.default_rng(seed)
        self.activation = ACTIVATIONS[activation if isinstance(activation, str) else "tanh"]
        self.x = 2 * random.normal(size=(samples, 12))
        self.weights = {
            "fc1.weight": random.normal(0, 0.3, (32, 12)),
            "fc1.bias": random.normal(0, 0.3, 32),
            "fc2.weight": random.normal(0, 0.2, (3, 32)),
            "fc2.bias": random.normal(0, 0.3, 3),
        }
        layers = [dense(32, name="fc1"), activation, dense(3, name="fc2"), *head]
        self.path = write(folder, layers, data=self.x, weights=self.weights)

    def words(self, activation=None, truncates=False):
        w = {name: np.rint(x * ONE).astype(int) for name, x in self.weights.items()}
        x = (np.floor if truncates else np.rint)(self.x * ONE).astype(int)
        h = shifted(x @ w["fc1.weight"].T + w["fc1.bias"] * ONE, truncates)
        h = (activation or self.activation)(h)
        return shifted(h @ w["fc2.weight"].T + w["fc2.bias"] * ONE, truncates)

    def verify(self, words, **options):
        return nnprec.verify(self.path, dtype="q8.8", outputs=words / ONE, **options)


def test_where_the_keys_define_every_bit_one_step_is_too_many(tmp_path):
    net = Controller(tmp_path, "relu")
    words = net.words()
    assert "bits in all 600 values" in net.verify(words).reason
    assert "600 of its 600 values, by up to 5 steps" in net.verify(words + 5).reason
    words[[17, 90], [2, 0]] -= 1
    report = net.verify(words)
    assert [(x.outcome, x.sample) for x in report.arrays] == [("wrong_bits", 17)]
    assert "2 of its 600 values, by up to 1 step, first at value 2 in sample 17" in report.reason


def test_a_device_that_truncates_must_say_so(tmp_path):
    net = Controller(tmp_path, "relu")
    report = net.verify(net.words(truncates=True))
    assert not report.passed and "rounding=down" in str(report)
    assert net.verify(net.words(truncates=True), set="rounding=down").passed
    assert not net.verify(net.words(), set="rounding=down").passed


def test_outputs_may_have_been_printed_with_few_digits(tmp_path):
    net = Controller(tmp_path, "relu")
    np.savetxt(tmp_path / "y.csv", net.words() / ONE, "%.4f", ",")
    assert nnprec.verify(net.path, dtype="q8.8", outputs=tmp_path / "y.csv").passed


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("activation", ["tanh", "leaky_relu"])
def test_an_open_step_earns_only_its_own_tolerance(tmp_path, activation, seed):
    net, random = Controller(tmp_path, activation, seed), np.random.default_rng(seed)
    others = [
        lambda h: tanh(h, np.floor),
        lambda h: tanh(h, np.trunc),
        lambda h: tanh(h) + 1,
        lambda h: tanh(h) + random.integers(-1, 2, h.shape),
    ]
    for own in [None, *others] if activation == "tanh" else [None]:
        net.verify(net.words(own)).assert_passed()
    words = net.words()
    signs, one = random.choice([-1, 1], words.shape), np.arange(600).reshape(200, 3) == 77
    for steps in (5, -10, 5 * signs, [0, 10, 0], 20 * one):
        assert not net.verify(words + np.array(steps)).passed, steps


def test_a_table_leaves_nothing_open(tmp_path):
    table = {"type": "tanh", "variant": "table", "entries": 256, "range": [-4, 4]}
    net = Controller(tmp_path, table)
    words = net.words(lambda h: tanh(np.trunc(h / 8).clip(-128, 127) * 8))
    assert net.verify(words).passed
    words[3, 1] += 1
    assert net.verify(words).arrays[0].outcome == "wrong_bits"


def test_a_last_layer_in_floating_point_hides_no_wrong_step(tmp_path):
    net = Controller(tmp_path, "relu", head=[{"type": "sigmoid", "name": "head"}])
    for steps, passes in ((0, True), (1, False)):
        y = 1 / (1 + np.exp(-np.float32((net.words() + steps) / ONE)))
        assert net.verify(y * ONE, set="layers.head=float32").passed == passes
