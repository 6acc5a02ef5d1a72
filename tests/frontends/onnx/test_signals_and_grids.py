"""Fourier transforms against NumPy's, and grids against ONNX Runtime."""

import numpy as np
import pytest

import nnprec
from nnprec.report.assumptions import in_words
from tests.frontends.onnx.building import (
    agreeing,
    load,
    normal,
    parse,
    reference,
    runtime,
    save,
    single,
)
from tests.frontends.onnx.exporting import exported


def transformed(folder, x, length, **attributes):
    proto, data = single("DFT", [x, [np.array(length)]], **attributes)
    y = reference(load(save(folder, proto), data))["y"][:, 0]
    return y[..., 0] + 1j * y[..., 1] if y.shape[-1] == 2 else y[..., 0]


@pytest.mark.parametrize("length", [1, 5, 8, 12, 21])
def test_transforms_crop_or_pad_as_numpy_does(tmp_path, length):
    x = normal(2, 8, 2)
    z = x.astype(float).view(complex)[..., 0]
    for given, attributes, expected in [
        (x, {}, np.fft.fft(z, length)),
        (x, {"inverse": 1}, np.fft.ifft(z, length)),
        (x[..., :1], {"onesided": 1}, np.fft.rfft(z.real, length)),
        (x, {"onesided": 1, "inverse": 1}, np.fft.irfft(z, length)),
    ]:
        got = transformed(tmp_path, given, length, **attributes)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13)  # angles reach 21 pi


def test_parts_that_vanish_for_a_real_signal_are_exactly_zero(tmp_path):
    assert not transformed(tmp_path, normal(2, 16, 1), 16, onesided=1)[:, [0, -1]].imag.any()


MEL = """(float[N,64,1] x) => (float[N,7,4] y) {
    window = HannWindow(length)
    spectrum = STFT<onesided=1>(x, step, window, length)
    power = ReduceSumSquare<keepdims = 0>(spectrum, last)
    mel = MelWeightMatrix(bins, length, rate, low, high)
    y = MatMul(power, mel) }"""
NUMBERS = {"length": 16, "step": 8, "last": [-1], "bins": 4, "rate": 8000}


def test_a_mel_spectrogram_is_read_and_exported(tmp_path):
    proto, x = parse(MEL, **NUMBERS, low=np.float32(0), high=np.float32(4000)), normal(3, 64, 1)
    model = agreeing(tmp_path, proto, x=x)
    assert model.graph.rows == 1
    assert any("HannWindow, MelWeightMatrix" in in_words(note) for note in model.assumptions)
    dtypes = dict.fromkeys(["input", "spectrum", "power", "y"], "float16")
    exported(tmp_path / "net.onnx", tmp_path / "mixed.onnx", {"x": x}, dtypes)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grids_that_reach_far_outside(tmp_path, mode, padding, corners):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    proto, data = single("GridSample", [normal(3, 2, 4, 5), 2 * normal(3, 6, 7, 2)], **attributes)
    assert agreeing(tmp_path, proto, **data).graph.rows == 1


def test_a_spatial_transformer_is_read_and_exported(tmp_path):
    text = """(float[N,2,4,5] x, float[N,2,3] theta) => (float[N,2,4,5] y) {
        size = Shape(x)  grid = AffineGrid(theta, size)  y = GridSample(x, grid) }"""
    data = {"x": normal(3, 2, 4, 5), "theta": normal(3, 2, 3)}
    assert agreeing(tmp_path, parse(text, 20), **data).graph.rows == 1
    dtypes = dict.fromkeys(["input", "grid", "y"], "float16")
    exported(tmp_path / "net.onnx", tmp_path / "mixed.onnx", data, dtypes)


@pytest.mark.parametrize("length", [64, 100])
def test_the_runtimes_transform_keeps_the_simulated_digits(tmp_path, length):
    """It keeps over a digit fewer for a length that is no power of 2."""
    proto, data = single("DFT", [normal(8, length, 1)], onesided=1)
    path, exact = save(tmp_path, proto), np.fft.rfft(data["in0"][..., 0].astype(float))
    y = runtime(path, data)["y"]
    error = np.linalg.norm(y[..., 0] + 1j * y[..., 1] - exact) / np.linalg.norm(exact)
    (run,) = nnprec.analyze(path, data=data, dtype="float32").runs
    assert run.output.digits == pytest.approx(-np.log10(error), abs=0.25)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_point_that_crosses_into_the_next_pixel_is_predicted(tmp_path, mode):
    proto, data = single("GridSample", [normal(16, 2, 9, 9), normal(16, 9, 9, 2) / 2], mode=mode)
    (run,) = nnprec.analyze(save(tmp_path, proto), data=data, dtype="bfloat16").runs
    assert run.output.predicted_digits == pytest.approx(run.output.digits, abs=0.1)


@pytest.mark.parametrize("length", [256, 400])
def test_verify_accepts_the_runtimes_transform_and_a_careful_one(tmp_path, length):
    proto, data = single("DFT", [normal(8, length, 1)], onesided=1)
    path, z = save(tmp_path, proto), np.fft.rfft(data["in0"][..., 0]).astype(np.complex64)
    careful = np.stack([z.real, z.imag], -1)
    for y, passes in [(runtime(path, data)["y"], True), (careful, True), (careful * 1.001, False)]:
        assert nnprec.verify(path, data=data, dtype="float32", outputs={"y": y}).passed == passes
