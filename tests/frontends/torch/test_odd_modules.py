"""Modules, inputs and outputs that are out of the ordinary."""

import threading

import pytest
import torch
from torch import nn

import nnprec
from nnprec.errors import UserError
from tests.frontends.torch.real import real_digits

MIXES = "The model mixes its samples, so all 7 form one batch."


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(8, 8))
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("calls", torch.zeros(()))
        self.also = [self.weight]

    def forward(self, weight):
        """Its input has a parameter's name."""
        return self.function(self, weight)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def digits(module, x, dtype="bfloat16"):
    return nnprec.analyze(module, data=x, dtype=dtype, device="cpu").runs[0].outputs[0].digits


def counted(m, x):
    m.calls += 1.3
    return x * m.calls


def written_through_a_view(m, x):
    y = x * m.scale
    row = y[:, 0]
    y.mul_(1.7)
    return y + row[:, None]


def wider_in_place(m, x):
    return (x @ m.weight).add_(x.float() * 1.01)


def positions_in_the_dtype(m, x):
    return x[:, :1] + torch.arange(999, dtype=x.dtype).long().remainder(2) * m.scale


def old_causal_mask(_, x):
    mask = torch.full((8,), torch.finfo(x.dtype).min).to(x.dtype)
    return (x * 0 + mask).softmax(-1) * x


ODD = {
    "clash": lambda m, x: x @ m.weight,
    "listed parameter": lambda m, x: x @ m.also[0],
    "scalar": lambda m, x: x * m.scale + m.scale.exp().sum(0),
    "empty": lambda m, x: (torch.cat([x[:, :0], x * 1.1], 1) + x[:, :0].sum(), x[:, :0]),
    "input returned": lambda _, x: x,
    "parameter returned": lambda m, x: (m.weight, x),
    "view returned": lambda m, x: (m.weight.t()[2:], x),
    "buffer": counted,
    "view": written_through_a_view,
    "wider in place": wider_in_place,
    "wider in place, decomposed": lambda m, x: wider_in_place(m, torch.selu(x)),
    "positions": positions_in_the_dtype,
    "finfo": old_causal_mask,
}


@pytest.mark.parametrize("name", ODD)
def test_digits_are_pytorch_s(name):
    module, x = Calling(ODD[name]), torch.randn(16, 8)
    assert digits(module, x) == pytest.approx(
        real_digits(module, {"weight": x}, "bfloat16", "float32"), abs=0.02
    )
    assert module.calls == 0


def test_a_parameter_returned_under_autocast():
    assert digits(Calling(ODD["parameter returned"]), torch.randn(4, 8), "autocast-float16") > 7


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.bool])
def test_inputs_that_are_no_floats(dtype):
    module = Calling(lambda m, x: (x + x).to(m.weight.dtype) / 255 @ m.weight)  # uint8 wraps
    x = torch.randint(0, 2 if dtype == torch.bool else 256, (16, 8)).to(dtype)
    assert digits(module, x) == pytest.approx(
        real_digits(module, {"weight": x}, "bfloat16"), abs=0.02
    )


def locked(module):
    module.lock, module.derived = threading.Lock(), [module.weight * 2]
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, locked])
def test_wrapped_modules(wrap):
    module, x = Calling(ODD["clash"]), torch.randn(16, 8)
    wanted = digits(module, x)
    assert digits(wrap(module), {"weight": x, "other": x + 1}) == wanted


@pytest.mark.filterwarnings("ignore")
def test_the_older_weight_norm():
    module, x = nn.utils.weight_norm(nn.Linear(8, 8)), torch.randn(64, 8)
    found = digits(module, x)
    with torch.no_grad():
        exact = module.double()(x.double())
        error = module.bfloat16()(x.bfloat16()) - exact
    assert found == pytest.approx(-(error.norm() / exact.norm()).log10().item(), abs=0.02)


def test_a_function_that_calls_a_module_in_training_leaves_it_alone():
    norm = nn.BatchNorm1d(8)
    assert 2 < digits(lambda x: norm(x), torch.randn(16, 8)) < 3
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


@pytest.mark.filterwarnings("ignore")
def test_modules_that_are_refused():
    for module, message in (
        (nn.Sequential(nn.LazyLinear(3)), "'0' is lazy"),
        (torch.jit.script(nn.Linear(8, 3)), "is TorchScript"),
        (nn.Linear(8, 3, device="meta"), "meta device"),
    ):
        with pytest.raises(UserError, match=message):
            digits(module, torch.randn(4, 8))


REFUSED = {
    "is random": lambda _, x: x + torch.rand_like(x),
    "random even in eval": lambda _, x: nn.functional.dropout(x),
    "lgamma.* is not supported": lambda _, x: x.lgamma(),
    "depends on a tensor's values": lambda _, x: x[x > 0],
    "only on a contiguous": lambda _, x: x[:, ::2].as_strided((2,), (1,)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_line(message):
    with pytest.raises(UserError, match=message) as caught:
        digits(Calling(REFUSED[message]), torch.randn(4, 8))
    assert caught.value.place == f"{__file__}:{REFUSED[message].__code__.co_firstlineno}"


MIXING = {
    "a row number": (lambda _, x: x + torch.arange(len(x))[:, None], True),
    "a table's rows": (lambda m, x: x + m.weight[: len(x)], True),
    "a hidden count": (lambda _, x: x * len(x), True),
    "an index": (lambda _, x: x[torch.arange(len(x)), x.argmax(1)], False),
    "an expansion": (lambda m, x: torch.cat([m.weight[:1].expand(len(x), -1), x], 1), False),
}


@pytest.mark.parametrize("name", MIXING)
def test_which_models_mix_their_samples(name):
    function, mixes = MIXING[name]
    module = nn.Sequential(Calling(lambda _, x: x * 3 + 1), Calling(function))
    report = nnprec.analyze(module, data=torch.randn(7, 8), dtype="float32")
    assert (MIXES in report.assumptions) == mixes
