"""The range of safe loss scales, against a network that PyTorch runs in float16."""

import numpy as np
import pytest

from nnprec.diagnose.loss_scale import loss_scale_range
from nnprec.frontends.job import load_job
from nnprec.frontends.shared.needs import Needs

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(32, 8)), RANDOM.normal(size=(32, 4))
WEIGHTS = {"a.weight": RANDOM.normal(size=(16, 8)) / 3, "b.weight": RANDOM.normal(size=(4, 16))}


def found_range(dtype, gain=1.0, x=X):
    network = {
        "input": {"data": x},
        "layers": [
            {"type": "dense", "name": "a", "units": 16, "bias": False, "activation": "tanh"},
            {"type": "dense", "name": "b", "units": 4, "bias": False},
            {"type": "mul", "constant": gain},
        ],
        "train": {"targets": Y * gain},
    }
    job = load_job(network, dtypes=[dtype], weights=WEIGHTS, needs=Needs(step=True))
    return loss_scale_range(job.model, *job.precisions([]))


def pytorch_error(scale, gain):
    """The largest relative error of a float16 gradient."""
    torch = pytest.importorskip("torch")

    def gradients(dtype):
        a, b = (torch.tensor(w).to(dtype).requires_grad_() for w in WEIGHTS.values())
        y = torch.tanh(torch.tensor(X).to(dtype) @ a.T) @ b.T * gain
        loss = ((y.double() - torch.tensor(Y * gain)) ** 2).mean()
        return [x.double() for x in torch.autograd.grad(loss * scale, (a, b))]

    pairs = zip(gradients(torch.float16), gradients(torch.float64), strict=True)
    return np.max([float((x - true).norm() / true.norm()) for x, true in pairs])


@pytest.mark.parametrize("gain", [30, 1, 1e-2, 1e-3])
def test_the_ends_are_safe_in_pytorch_and_little_more_is(gain):
    low, high = found_range("float16", gain)
    best = pytorch_error(high, gain)
    assert best < 2e-3
    assert not np.isfinite(pytorch_error(4 * high, gain))
    assert pytorch_error(low, gain) < 10**0.5 * best < pytorch_error(low / 16, gain)  # half a digit


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_formats_with_float32s_range_take_any_scale_in_use(dtype):
    low, high = found_range(dtype)
    assert (low < 2**-80, high > 2**100) == (True, True)


def test_no_scale_is_safe_where_the_forward_pass_overflows():
    assert found_range("float16", gain=6e4) is None
