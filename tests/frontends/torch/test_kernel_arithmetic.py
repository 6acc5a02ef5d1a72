"""What PyTorch's kernels do on a CPU, against PyTorch; and on CUDA, against loops that do it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnprec
from nnprec.frontends.torch.operators.registry import cpu_without_onednn
from tests.frontends.torch.awkward import (
    both_digits,
    digits,
    drawn,
    normal,
    simulated,
    uniform,
    whole,
    widened,
)
from tests.frontends.torch.opinfo import agrees
from tests.frontends.torch.real import real_digits

KELVIN, POSITIVE = normal(8, 256, mean=280, std=3), uniform(8, 256, low=0.5, high=20)
IMAGES, OFFSET, CHANNELS = normal(2, 8, 12, 12), normal(4, 8, 8, 8, mean=30), normal(8, mean=1)
NEAR_ONE, GAUSSIAN = normal(64, 256, mean=1, std=0.02), normal(8, 256)
BINS = whole(4000, below=16)


def into(shape, method, axis=0, **options):
    return lambda x, i: getattr(x.new_zeros(shape), method)(axis, i, x, **options)


CASES = {
    "sub": (lambda x: x - 273.15, KELVIN),
    "rsub": (lambda x: 273.15 - x, KELVIN),
    "alpha": (lambda x, y: torch.add(x, y, alpha=-0.997), KELVIN, KELVIN),
    "mul": (lambda x: x * 0.1, KELVIN),
    "exponent": (lambda x: x**2.3, POSITIVE),
    "base": (lambda x: 1.1**x, POSITIVE),
    "inverse square": (lambda x: x**-2, POSITIVE),
    "remainder": (lambda x: x % 6.283185, KELVIN),
    "fmod": (lambda x: torch.fmod(x, 6.283185), KELVIN),
    "truncated": (lambda x, y: torch.div(x, y, rounding_mode="trunc"), KELVIN, POSITIVE),
    "softshrink": (lambda x: F.softshrink(x, 273.15), KELVIN),
    "logit": (lambda x: torch.logit(x, 0.013), uniform(8, 256)),
    "prod": (lambda x: x.prod(-1), NEAR_ONE),
    "prod of rows": (lambda x: x.T.contiguous().prod(0), NEAR_ONE),
    "cumsum": (lambda x: x.cumsum(-1), uniform(8, 1024)),
    "cumprod": (lambda x: x.cumprod(-1), NEAR_ONE),
    "cross": (torch.linalg.cross, normal(256, 3, mean=5), normal(256, 3, mean=5)),
    "addbmm": (torch.addbmm, CHANNELS, uniform(256, 16, 4), uniform(256, 4, 8)),
    "instance_norm": (F.instance_norm, OFFSET),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), OFFSET, CHANNELS),
    "strided batch_norm": (
        lambda x, mean, w: F.batch_norm(x.mT, mean, w.abs()),
        *(OFFSET, normal(8, mean=30), CHANNELS),
    ),
    "strided linear": (
        lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
        *(normal(2, 16, 256, mean=1), uniform(8, 256), normal(8, mean=-128)),
    ),
    "avg_pool": (lambda x: F.avg_pool1d(x, 256, 4), uniform(2, 4, 512)),
    "adaptive_avg_pool3d": (lambda x: F.adaptive_avg_pool3d(x, 3), uniform(2, 4, 16, 16, 16)),
    "linear resize": (lambda x: F.interpolate(x, 701, mode="linear"), normal(2, 2, 300)),
    "small resize": (lambda x: F.interpolate(x, (37, 41), mode="bilinear"), IMAGES),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        normal(1, 2, 64, 64),
        uniform(1, 24, 24, 2, low=-1),
    ),
    "fold": (lambda x: F.fold(x, (23, 23), 8), uniform(2, 64, 256)),
    "conv_transpose2d": (F.conv_transpose2d, IMAGES, normal(8, 8, 16, 16), CHANNELS),
    "strided conv_transpose1d": (
        lambda x, w, b: F.conv_transpose1d(x, w, b, stride=2),
        *(normal(2, 8, 64), normal(8, 8, 32), CHANNELS),
    ),
    "index_add": (into(16, "index_add_"), uniform(4000), BINS),
    "index_add of rows": (into((16, 4), "index_add_"), uniform(4000, 4), BINS),
    "index_add inside": (into((2, 16, 4), "index_add_", 1), uniform(2, 4000, 4), BINS),
    "index_add with alpha": (into((16, 4), "index_add_", alpha=0.3), uniform(4000, 4), BINS),
    "index_add by int32": (
        lambda x, i: into((16, 4), "index_add_")(x, i.int()),
        *(uniform(4000, 4), BINS),
    ),
    "scatter_add": (into(16, "scatter_add_"), uniform(4000), BINS),
    "index_put": (lambda x, i: x.new_zeros(16).index_put_((i,), x, True), uniform(4000), BINS),
    "embedding_bag": (lambda x, i: F.embedding_bag(i, x), uniform(50, 8), whole(8, 500, below=50)),
    "mse_loss": (lambda x, y: F.mse_loss(x, y, reduction="none"), GAUSSIAN, GAUSSIAN),
    "huber_loss": (lambda x, y: F.huber_loss(x, y, "none", 0.37), GAUSSIAN, GAUSSIAN),
    "linspace": (lambda x: x * 0 + torch.linspace(-3.3, 7.7, 256, dtype=x.dtype), GAUSSIAN),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_a_cpu_s_digits(case, dtype):
    function, *makers = CASES[case]
    ours, real = both_digits(function, drawn(makers, dtype))
    assert ours == pytest.approx(real, abs=0.15)


@pytest.mark.parametrize("case", ["cumsum", "cumprod", "remainder", "avg_pool", "scatter_add"])
def test_a_cpu_s_digits_in_float32(case):
    function, *makers = CASES[case]
    ours, real = both_digits(function, drawn(makers, "float32"))
    assert ours == pytest.approx(real, abs=0.15)


def running_totals(x):
    totals = [x[0]]
    for row in x[1:]:
        totals.append(totals[-1] + row)
    return torch.stack(totals)


def added_one_by_one(shape, x, index):
    y = x.new_zeros(shape)
    for row, i in zip(x, index, strict=True):
        y[i] += row
    return y


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cuda_is_the_default(dtype):
    kelvin, x, index = drawn([KELVIN, uniform(600, 40), whole(600, below=2)], dtype)
    rounded_once = (kelvin.float() - 273.15).to(kelvin.dtype)
    assert simulated(lambda x: x - 273.15, [kelvin]).equal(rounded_once.double())
    assert simulated(lambda x: x.cumsum(0), [x]).equal(running_totals(x).double())

    def put(x, i):
        return x.new_zeros(2, x.shape[1]).index_put_((i,), x, True)

    def scattered(x, i):
        return x.new_zeros(2, 40).scatter_add_(0, i[:, None].expand(-1, 40), x)

    for function in (into((2, 40), "index_add_"), put, scattered):
        assert simulated(function, [x, index]).equal(added_one_by_one((2, 40), x, index).double())
    short = [x[:, :8], index]
    assert digits(simulated(put, short), put(*widened(short))) > 2.5


def test_cudnn_stores_a_convolution_before_its_bias():
    x, w = drawn([uniform(1, 16, 8, 8), uniform(4, 16, 3, 3)], "float16")
    bias = torch.full((4,), -36.0).half()
    exact, apart = F.conv2d(*widened([x, w, bias])), F.conv2d(x, w) + bias[:, None, None]
    on_gpu, on_cpu = (simulated(F.conv2d, [x, w, bias], device=x_) for x_ in ("cuda", "cpu"))
    assert digits(on_gpu, exact) == pytest.approx(digits(apart, exact), abs=0.02)
    assert digits(on_cpu, exact) > digits(on_gpu, exact) + 0.7


def test_the_user_s_keys_overrule_the_kernel_s():
    function, *makers = CASES["index_add"]
    tensors = drawn(makers, "bfloat16")
    exact = function(*widened(tensors))
    assert digits(simulated(function, tensors), exact) < 2
    assert digits(simulated(function, tensors, accumulate="float32"), exact) > 2.6


def test_fixed_point_has_no_device():
    x = torch.rand(8, 16)
    cpu, cuda = (
        nnprec.analyze(lambda x: (x - 0.3).cumsum(-1), data=x, dtype="q6.10", device=device)
        for device in ("cpu", "cuda")
    )
    assert cpu.runs[0].outputs[0].digits == cuda.runs[0].outputs[0].digits


def test_a_stagnating_index_add_is_found_and_the_remedy_is_one_that_pytorch_has():
    index = torch.zeros(1000, dtype=torch.long)
    x = torch.rand(4, 1000, 3, generator=torch.Generator().manual_seed(0))

    def total(x):
        return x.new_zeros(len(x), 2, 3).index_add_(1, index, x)

    report = nnprec.analyze(total, data=x, dtype="bfloat16")
    (run,) = report.runs
    real = digits(total(x.bfloat16()), total(x.double()))
    assert run.outputs[0].digits == pytest.approx(real, abs=0.02)
    assert run.real_run.digits == pytest.approx(run.real_run.simulated_digits, abs=0.02)
    assert (run.findings[0].code, run.findings[0].remedy) == (
        "stagnation",
        "Keep index_add in float32.",
    )
    assert any("running sum in bfloat16, in index_add" in line for line in report.assumptions)


def to_tf32(x):
    """To nearest. Ties are too rare to matter."""
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32).double()


def output_digits(module, x, **options):
    return nnprec.analyze(module, data=x, dtype="float32", **options).runs[0].outputs[0].digits


def test_float32_convolutions_use_tf32_on_a_gpu_that_has_it():
    torch.manual_seed(0)
    x, module = torch.randn(4, 8, 12, 12), nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3))
    y, exact = x, x.double()
    with torch.no_grad():
        for conv in module:
            y = F.conv2d(to_tf32(y), to_tf32(conv.weight), conv.bias.double()).float()
            exact = F.conv2d(exact, conv.weight.double(), conv.bias.double())
    assert output_digits(module, x, device="h100") == pytest.approx(digits(y, exact), abs=0.02)
    without = {"weights": "float32", "operands": "float32"}
    for options in ({}, {"device": "v100"}, {"device": "a100", "set": without}):
        assert output_digits(module, x, **options) > 6


def test_verify_allows_tf32_on_such_a_gpu_and_does_not_demand_it():
    torch.manual_seed(0)
    x, conv = torch.randn(16, 8, 12), nn.Conv1d(8, 8, 3).requires_grad_(False)
    narrow = F.conv1d(to_tf32(x), to_tf32(conv.weight), conv.bias.double()).float()

    def passes(y, dtype="float32", device="h100"):
        return nnprec.verify(conv, data=x, outputs=y.numpy(), dtype=dtype, device=device).passed

    assert passes(narrow) and passes(conv(x))
    assert not passes(narrow, device="cuda") and not passes(conv(x), "tf32")


def test_the_remedy_for_tf32_is_to_turn_it_off():
    torch.manual_seed(0)
    module, x = nn.Conv2d(8, 8, 3), torch.randn(4, 8, 12, 12)
    verdict = nnprec.check(module, data=x, dtype="float32", device="h100", min_digits=5)
    assert not verdict.passed
    assert "allow_tf32" in str(verdict) and "operands=float32" in str(verdict)


@pytest.mark.parametrize("module", [nn.Linear(12, 4), nn.Conv2d(8, 8, 3, groups=8)], ids=str)
def test_what_cudnn_does_not_run_stays_in_float32(module):
    assert output_digits(module, torch.randn(4, 8, 12, 12), device="h100") > 6


def test_the_meaning_of_overlapping_windows():
    torch.manual_seed(0)
    x, w, patches = (torch.randn(*s).double() for s in ((2, 4, 3, 5), (4, 3, 2, 3), (2, 12, 15)))
    agrees(
        lambda x, w, patches: [
            F.conv_transpose2d(x, w, None, (3, 2), (1, 0), (2, 1), 2, (2, 3)),
            F.fold(patches, (7, 9), (2, 3), (2, 1), (0, 1), 2),
            F.adaptive_avg_pool3d(x, (3, 2, 4)),
        ],
        *(x, w, patches),
    )


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return (state[0] if isinstance(state, tuple) else state) * 1.1


class Network(nn.Module):
    def __init__(self, kind, before):
        super().__init__()
        self.before, self.network = before, kind(8, 32, batch_first=True)

    def forward(self, x):
        return self.network(self.before(x))[0] * 1.1


RECURRENT = {
    "LSTMCell": lambda: Unrolled(nn.LSTMCell(8, 32)),
    "GRUCell": lambda: Unrolled(nn.GRUCell(8, 32)),
    "GRU": lambda: Network(nn.GRU, nn.Identity()),
    "GRU, traced twice": lambda: Network(nn.GRU, nn.SELU()),
    "GRU after a product": lambda: Network(nn.GRU, nn.Linear(8, 8)),
    "LSTM after a product": lambda: Network(nn.LSTM, nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_on_a_cpu_and_fused_on_cuda(name):
    torch.manual_seed(0)
    module, x = RECURRENT[name]().eval(), torch.randn(32, 3, 8)
    dtypes = ["float16", "bfloat16", "autocast-bfloat16"]
    on_cpu = nnprec.analyze(module, data=x, dtype=dtypes, device="cpu").runs
    for run in on_cpu:
        real = real_digits(module, {"x": x}, run.dtype)
        assert run.outputs[0].digits == pytest.approx(real, abs=0.07), run.dtype
        assert run.real_run.digits == pytest.approx(run.real_run.simulated_digits, abs=0.07)
    if "float16 on cpu" in cpu_without_onednn():
        (fused,) = nnprec.analyze(module, data=x, dtype="float16").runs
        assert 0.03 < fused.outputs[0].digits - on_cpu[0].outputs[0].digits < 0.3


def test_cudnn_runs_a_recurrent_network_in_tf32_but_no_lone_cell():
    torch.manual_seed(0)
    x = torch.randn(8, 3, 8)
    assert 3 < output_digits(RECURRENT["GRU"](), x, device="a100") < 4
    assert output_digits(RECURRENT["GRUCell"](), x, device="a100") > 6


def test_a_gru_outside_the_cpu_s_autocast_stays_in_float32():
    gru = nn.GRU(8, 8, batch_first=True)

    def guarded(x):
        with torch.autocast("cpu", enabled=False):
            return gru(x)[0]

    report = nnprec.analyze(guarded, data=torch.randn(8, 3, 8), dtype="autocast-bf16", device="cpu")
    assert report.runs[0].outputs[0].digits > 6
