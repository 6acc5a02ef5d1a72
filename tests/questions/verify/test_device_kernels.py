"""`assert_close`, on what a GPU's matrix unit gives."""

import pytest
import torch

from nnprec import assert_close
from tests.numerics import unit_oracle as oracle


def on_h100(dtype, terms):
    a, b = torch.randn(2, 5, terms, generator=torch.Generator().manual_seed(0)).to(dtype)
    name = str(dtype).removeprefix("torch.")
    y = oracle.product("h100", name, a.float().numpy(), b.float().numpy().T)
    return torch.from_numpy(y).float(), a, b.T


def widened(a, b):
    return a.float() @ b.float()


@pytest.mark.parametrize(("dtype", "terms"), [(torch.float8_e4m3fn, 512), (torch.float16, 8192)])
def test_the_unit_takes_the_inputs_in_their_own_type(dtype, terms):
    y, a, b = on_h100(dtype, terms)
    assert_close(y, widened, a, b, device="NVIDIA H100 80GB HBM3")
    with pytest.raises(AssertionError, match=r"matrix unit.*h100"):
        assert_close(y, widened, a, b)
    for wrong in (y - widened(a[:, -1:], b[-1:]), y * 1.01):
        for device in (None, "h100"):
            with pytest.raises(AssertionError) as failure:
                assert_close(wrong, widened, a, b, device=device)
            assert "matrix unit" not in str(failure.value)


def test_inputs_may_be_scaled_first():
    def scaled(a, b, left, right):
        return (left * a.float()) @ (b.float() / right)

    y, a, b = on_h100(torch.float8_e4m3fn, 512)
    left, right = torch.linspace(1e-4, 2e-4, 5)[:, None], torch.tensor(300.0)
    assert_close(y * left / right, scaled, a, b, left, right, device="h100")
    with pytest.raises(AssertionError):
        assert_close(y * left.flip(0) / right, scaled, a, b, left, right, device="h100")


def test_float32_inputs_get_no_allowance():
    y, a, b = on_h100(torch.float8_e4m3fn, 512)
    with pytest.raises(AssertionError):
        assert_close(y, torch.matmul, a.float(), b.float(), device="h100")
