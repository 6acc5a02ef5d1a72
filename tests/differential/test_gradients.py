"""The quick part of `python -m benchmarks.gradients`."""

import numpy as np
import pytest

import nnprec

torch = pytest.importorskip("torch")
steps = pytest.importorskip("tests.differential.steps")


@pytest.mark.parametrize(
    ("name", "dtype"), [("gpt2", "float16"), ("unet", "bfloat16"), ("gru", "autocast-bfloat16")]
)
def test_digits_are_pytorchs_and_are_predicted(name, dtype):
    case = steps.built(steps.MODELS[name], 0)
    assert not steps.scores(case, [dtype], 0)[dtype].misses()


class Reused(torch.nn.Linear):
    def forward(self, x):
        return sum(torch.nn.Linear.forward(self, part).float().sum() for part in x.unbind(1))


@pytest.mark.parametrize("device", ["cpu", None])
def test_under_autocast_the_uses_of_a_weight_add_up_in_16_bits(device):
    case = steps.built(lambda: steps.Case(Reused(16, 16), {"x": torch.rand(4, 64, 16)}), 0)
    options = {"dtype": "autocast-bfloat16", "device": device, "gradients": True}
    (run,) = nnprec.analyze(case.module, data=case.data, **options).runs
    true = {"weight": steps.true_gradients(case, 0)["weight"]}
    score = steps.Score.of(run, steps.gradients(case, run.dtype, 0), true)
    assert np.allclose(score.simulated, score.theirs, atol=0.01) and not score.alarms
