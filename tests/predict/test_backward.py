"""Gradients lose most where an error changes a decision, which no slope shows."""

import numpy as np
import pytest

import nnprec


def gaps(run):
    gradients = [x for x in run.outputs if x.backward]
    assert not any(x.beyond_first_order for x in gradients)
    return np.array([x.predicted_digits - x.digits for x in gradients])


def test_the_flips_of_a_yaml_networks_relus():
    hidden = [{"type": "dense", "units": 96, "activation": "relu"}] * 3
    network = {
        "input": {"shape": [32], "samples": 256},
        "layers": [*hidden, {"type": "dense", "units": 8}],
    }
    (run,) = nnprec.analyze(network, gradients=True, dtype="bfloat16").runs
    assert run.output.digits < run.format_digits - 1
    assert abs(gaps(run)).max() < 0.15


@pytest.mark.parametrize("kind", ["relu", "leaky_relu", "relu6", "max_pool", "amax", "abs"])
def test_the_flips_of_pytorchs_backward_kernels(kind):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    decide = {
        "max_pool": lambda x: functional.max_pool1d(x, 4),
        "amax": lambda x: x.unflatten(1, (-1, 4)).amax(2),
        "abs": torch.abs,
    }.get(kind) or getattr(functional, kind)

    class Deciding(torch.nn.Linear):
        def forward(self, x):
            return decide(super().forward(x))

    torch.manual_seed(0)
    module, x = Deciding(32, 256), torch.randn(512, 32)
    (run,) = nnprec.analyze(module, data=x, gradients=True, dtype="bfloat16").runs
    assert run.output.digits < run.format_digits - 1
    assert abs(gaps(run)).max() < 0.12


def test_a_dtype_that_runs_other_kernels_than_the_reference():
    """A CPU has oneDNN's LSTM in float32, and may run one cell after another in float16."""
    torch = pytest.importorskip("torch")

    class Outputs(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    torch.manual_seed(0)
    module, x = Outputs(16, 32, batch_first=True), torch.randn(8, 3, 16)
    (run,) = nnprec.analyze(module, data=x, gradients=True, dtype="float16", device="cpu").runs
    assert abs(gaps(run)).max() < 0.15
