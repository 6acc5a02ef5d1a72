"""Complex steps and Fourier transforms, against PyTorch."""

import math

import pytest
import torch
from torch import nn

import nnprec
from nnprec.errors import UserError
from tests.frontends.torch.awkward import both_digits, drawn, normal
from tests.frontends.torch.opinfo import AGREES, agrees, operators, outcomes, samples_of
from tests.frontends.torch.real import errors_of, real_digits


class Rotary(nn.Module):
    """Attention's scores, with pairs of features turned as complex numbers."""

    def __init__(self):
        super().__init__()
        self.queries, self.keys = nn.Linear(16, 16), nn.Linear(16, 16)
        angles = torch.outer(torch.arange(32.0), 100 ** -torch.linspace(0, 1, 8))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def turned(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turns = self.turns.to(x.device)[: x.shape[1]].view(1, x.shape[1], -1)
        return torch.view_as_real(pairs * turns).flatten(2).type_as(x)

    def forward(self, x):
        return self.turned(self.queries(x)) @ self.turned(self.keys(x)).mT


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(100))
        self.register_buffer("filters", torch.rand(8, 51) ** 8)
        self.head = nn.Conv1d(8, 4, 3)

    def forward(self, x):
        spectrum = torch.stft(x.float(), 100, 40, window=self.window.float(), return_complex=True)
        mel = self.filters.float() @ spectrum[..., :-1].abs() ** 2
        return self.head(mel.clamp(min=1e-10).log10().to(x.dtype))


class FourierLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Conv2d(2, 4, 1)
        self.modes = nn.Parameter(torch.randn(4, 4, 3, 3, 2))

    def forward(self, x):
        h = self.lift(x)
        spectrum = torch.fft.rfft2(h.float())
        kept = torch.zeros(spectrum.shape, dtype=torch.cfloat)
        modes = torch.view_as_complex(self.modes.float())
        kept[:, :, :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :3], modes)
        return torch.fft.irfft2(kept, s=h.shape[-2:]).to(h.dtype) + h


MODULES = {Rotary: (6, 12, 16), LogMel: (6, 600), FourierLayer: (6, 2, 12, 10)}


@pytest.mark.parametrize("kind", MODULES)
def test_models_keep_pytorch_s_digits(kind):
    torch.manual_seed(0)
    module, x = kind().eval(), torch.randn(MODULES[kind])
    for run in nnprec.analyze(module, data=x, dtype="float16,bfloat16", device="cpu").runs:
        real = real_digits(module, {"x": x}, run.dtype, reference="float32")
        assert run.outputs[0].digits == pytest.approx(real, abs=0.05)
        assert run.real_run.digits == pytest.approx(run.real_run.simulated_digits, abs=0.05)
        assert not errors_of(run)


@pytest.mark.parametrize(
    "names",
    [
        "fft.fft fft.ifft2 fft.irfftn fft.hfft fft.fftshift stft",
        "abs angle imag conj add rsub mul div.no_rounding_mode exp log pow sgn",
        "matmul einsum cat sum where index_put nn.functional.pad.constant ones_like bool",
    ],
)
def test_pytorch_s_complex_samples(names):
    found = (samples_of(operators()[name], torch.complex128, most=2) for name in names.split())
    assert set(outcomes([case for cases in found for case in cases])) == {(AGREES, "")}


def test_transforms_of_every_kind_of_length():
    def transforms(x):
        spectra = [torch.fft.rfft(x, n) for n in (1, 2, 3, 12, 67, 134, 400, 512)]
        return [*spectra, torch.fft.irfft(spectra[-1], 71), torch.fft.rfftn(x, norm="ortho")]

    agrees(transforms, *drawn([normal(3, 400)], "float64"))


def test_a_spectrogram_and_back():
    def masked(x):
        options = {"n_fft": 32, "hop_length": 6, "win_length": 25, "normalized": True}
        window = torch.hamming_window(25, dtype=x.dtype)
        spectrum = torch.stft(x, window=window, return_complex=True, **options)
        changed = torch.polar(spectrum.abs().sqrt(), spectrum.angle())
        changed = changed * torch.exp(2j * torch.fft.rfftfreq(32, dtype=x.dtype)[:, None])
        return torch.istft(changed, window=window, length=95, **options)

    agrees(masked, *drawn([normal(2, 100)], "float64"))


@pytest.mark.parametrize("periodic", [True, False])
def test_windows(periodic):
    windows = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window

    def every(x):
        made = [window(n, periodic, dtype=x.dtype) for window in windows for n in (1, 6, 7)]
        return x + torch.cat([*made, torch.fft.fftfreq(5, 0.1, dtype=x.dtype)])

    agrees(every, torch.zeros(1, dtype=torch.float64))


@pytest.mark.parametrize("length", [64, 400, 4096, 16000, 1009])
def test_a_transform_keeps_a_library_s_digits_in_float32(length):
    tensors = drawn([normal(4, length)], "float32")
    ours, real = both_digits(lambda x: torch.view_as_real(torch.fft.rfft(x)), tensors)
    assert ours == pytest.approx(real, abs=0.2)


def test_the_real_bins_have_no_phase():
    x = torch.randn(8, 60, generator=torch.Generator().manual_seed(0))
    (run,) = nnprec.analyze(lambda x: torch.fft.rfft(x).angle(), data=x, dtype="float32").runs
    assert run.outputs[0].digits > 6


def test_complex_parameters_and_outputs():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4, dtype=torch.cfloat))
    module[1].register_forward_pre_hook(lambda _, args: torch.fft.fft(args[0]))
    x = torch.randn(16, 8)
    (run,) = nnprec.analyze(module, data=x, dtype="float32").runs
    assert 6.5 < run.outputs[0].digits < 7.5


def test_a_recipe_narrows_no_transform():
    torch.manual_seed(0)
    layer, x = nn.Linear(33, 8), torch.randn(32, 64)
    whole = nnprec.analyze(lambda x: layer(torch.fft.rfft(x).abs()), data=x, dtype="int8")
    by_type = {each.type: each.digits for each in whole.runs[0].layers}
    assert by_type["abs"] > 6.5 > 3 > by_type["linear"]


def test_a_magnitude_does_not_overflow_where_its_square_would():
    x = torch.randn(8, 16, 2, generator=torch.Generator().manual_seed(0)) * 1e25
    (run,) = nnprec.analyze(lambda x: torch.view_as_complex(x).abs(), data=x, dtype="float32").runs
    assert run.outputs[0].digits > 7 and math.isfinite(run.outputs[0].digits)


def test_an_operator_with_no_complex_form_is_refused_with_its_line():
    with pytest.raises(UserError, match=r"test_complex.py:\d+.*tanh.*complex numbers"):
        nnprec.analyze(lambda x: torch.fft.fft(x).tanh().real, data=torch.randn(4, 8))


def test_a_transform_of_bfloat16_cannot_run():
    x = torch.randn(4, 12)
    verdict = nnprec.check(
        lambda x: torch.fft.rfft(x).abs(), data=x, dtype="bfloat16", min_digits=1
    )
    assert not verdict.passed and "cannot run" in str(verdict).replace("_", " ")
