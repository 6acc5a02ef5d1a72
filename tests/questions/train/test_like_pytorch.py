"""Every key of `train:` against a loop in plain PyTorch, on gradients that both get alike."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import nnprec
from tests.questions.train.by_hand import dense

torch = pytest.importorskip("torch")

from benchmarks.training.pytorch_loop import real_run  # noqa: E402

RANDOM, WIDTH = np.random.default_rng(0), 400
START = RANDOM.normal(size=WIDTH) * np.geomspace(1e-3, 2, WIDTH)
ROWS = RANDOM.normal(size=(6, WIDTH)) * RANDOM.permutation(np.geomspace(1e-2, 8, WIDTH))

ADAM = {"optimizer": "adam", "lr": 3e-3, "eps": 2**-10}
ADAMW = {**ADAM, "optimizer": "adamw", "weight_decay": 1.5}
SGD = {"optimizer": "sgd", "lr": 3e-3}
WIDE = {"master_weights": "float32"}
KEYS = {
    "adamw": ADAMW,
    "adamw, fused": {**ADAMW, "fused": True},
    "adam with decay": {**ADAM, "weight_decay": 0.25},
    "sgd with decay": {**SGD, "momentum": 0.9, "weight_decay": 0.25},
    "nesterov": {**SGD, "lr": 2**-8, "momentum": 0.75, "nesterov": True},
    "accumulated": {**SGD, "accumulate_steps": 3},
    "accumulated long": {**SGD, "accumulate_steps": 96, "steps": 2},
    "accumulated wide": {**SGD, "accumulate_steps": 96, "gradient_dtype": "float32", "steps": 2},
    "clipped": {**SGD, "lr": 0.25, "max_grad_norm": 0.01},
    "clipped and scaled": {**ADAMW, **WIDE, "max_grad_norm": 0.01, "loss_scale": 64},
    "dynamic": {**ADAM, **WIDE, "loss_scale": "dynamic", "steps": 12},
}


class Product(torch.nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(START, dtype=torch.float32))

    def forward(self, x):
        return (self.weight * x.to(self.weight.dtype)).float().sum()


def agreement(saved, name, real):
    """A fused multiply and add changes a last bit now and then."""
    ours, theirs = load_file(saved)[name].ravel(), real.weights["weight"].float().numpy().ravel()
    assert (theirs != real.start["weight"].float().numpy().ravel()).mean() > 0.3
    return np.isclose(ours, theirs, 1e-6, 1e-9).mean()


def of_product(dtype, keys, **options):
    keys, data = {"steps": 6, **keys}, torch.tensor(ROWS, dtype=torch.float32)
    train = {**keys, "batch_size": 1}
    report = nnprec.train(Product(), data=data, dtype=dtype, device="cpu", train=train, **options)
    return report.runs[0], real_run(Product(), Product.__call__, data.split(1), dtype, keys)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [*KEYS, "momentum"])
def test_a_modules_weights_end_as_pytorchs(tmp_path, name, dtype):
    saved = tmp_path / "w.safetensors"
    run, real = of_product(dtype, KEYS.get(name, {**SGD, "momentum": 0.9}), save=saved)
    assert agreement(saved, "weight", real) >= 0.98
    assert run.layers[0].never_moved == pytest.approx(
        1 - real.moved["weight"].numpy().mean(), abs=0.01
    )
    assert (run.loss_scale, run.skipped_steps or 0) == (real.scale, real.overflows)


@pytest.mark.parametrize("name", KEYS)
def test_a_networks_weights_end_as_pytorchs(write, tmp_path, name):
    """Numbers are powers of two, as the CPU's add_ rounds its own, and a network's does not."""
    keys, saved = {"steps": 6, **KEYS[name]}, tmp_path / "w.safetensors"
    keys["lr"] = 2.0 ** round(np.log2(keys["lr"] * (200 if keys["optimizer"] == "sgd" else 1)))
    layers, start = [dense("w", WIDTH, bias=False)], {"w.weight": np.float32(START[:, None])}
    path = write(layers, np.ones((6, 1)), np.float32(ROWS), start, batch_size=1, shuffle=False)
    nnprec.train(path, dtype="bfloat16", train=keys, save=saved)

    def loss(module, target):
        return ((module.weight.float() - target) ** 2).mean()

    real = real_run(Product(), loss, torch.tensor(ROWS).float(), "bfloat16", keys)
    assert agreement(saved, "w.weight", real) >= 0.98


@pytest.mark.parametrize("update", ["lerp", "mul_add"])
@pytest.mark.parametrize(("format", "decay"), [("bfloat16", 0.9), ("float16", 0.99)])
def test_the_same_averages_move_as_in_pytorch(format, decay, update):
    keys = {**ADAM, "ema.decay": decay, "ema.dtype": format, "ema.update": update}
    run, real = of_product("float32", keys)
    average = real.average["weight"]
    still = (average == real.start["weight"].to(average.dtype)).numpy().mean()
    assert 0.1 < still < 0.9
    assert run.layers[0].average_never_moved == pytest.approx(still, abs=0.02)


def test_the_digits_of_a_long_sum_are_pytorchs_even_from_a_sample(monkeypatch):
    keys = {**SGD, **WIDE, "accumulate_steps": 510, "steps": 1}
    run, real = of_product("bfloat16", keys)
    true = torch.tensor(ROWS).mean(0)
    digits = -math.log10((real.gradient["weight"] - true).norm() / true.norm())
    assert run.layers[0].accumulated_digits == pytest.approx(digits, abs=0.03)
    monkeypatch.setattr("nnprec.questions.train.gradients.affordable", lambda *_: 1)
    assert of_product("bfloat16", keys)[0].layers[0].accumulated_digits == pytest.approx(
        digits, abs=0.15
    )


def test_a_dynamic_scale_grows_after_2000_steps_that_fit(write):
    path = write([dense("w", 1)], [[1]], [1], optimizer="sgd", loss_scale="dynamic", batch_size=1)
    scales = [nnprec.train(path, train={"steps": n}).runs[0].loss_scale for n in (2000, 2001)]
    assert scales == [2**16, 2**17]


def test_large_parameters_get_the_same_draws_in_slabs(write, tmp_path, monkeypatch):
    path = write([dense("w", 50)], np.ones((1, 6)), np.ones((1, 50)), epochs=3)
    options = {"dtype": "bfloat16", "set": "rounding=stochastic"}
    whole = nnprec.train(path, **options).to_json()
    monkeypatch.setattr("nnprec.questions.train.elementwise._SLAB", 7)
    monkeypatch.setattr("nnprec.questions.train.elementwise._WORTH_SLABS", 7)
    assert nnprec.train(path, **options).to_json() == whole
