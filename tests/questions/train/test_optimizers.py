import math

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import nnprec
from nnprec.frontends.job import load_job
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.optimizers import line_search, make_optimizer
from nnprec.questions.train.problem import load_problem
from tests.questions.train import by_hand
from tests.questions.train.by_hand import dense, sgd, small_problem

ADAM = {"type": "adam", "learning_rate": 0.01}


@pytest.mark.parametrize("optimizer", [sgd(0.05, 0.9), ADAM], ids=["momentum", "adam"])
@pytest.mark.parametrize(
    ("loss", "batch_size", "epochs"), [("mse", 20, 100), ("cross_entropy", 6, 25)]
)
def test_float64_follows_numpy_for_100_steps(write, optimizer, loss, batch_size, epochs):
    layers, x, y, weights = small_problem(loss)
    keys = {"optimizer": optimizer, "epochs": epochs, "batch_size": batch_size}
    path = write(layers, x, y, weights, loss=loss, shuffle=False, **keys)
    report = nnprec.train(path, dtype="float64")
    expected = by_hand.losses(weights, x, y, **keys)
    for curve in (report.reference, report.runs[0]):
        np.testing.assert_allclose([*curve.losses, curve.final_loss], expected, rtol=1e-9)
    assert report.runs[0].outcome == "learns"
    assert not report.runs[0].findings


def test_every_dtype_sees_the_same_shuffled_batches(write):
    layers, x, y, weights = small_problem()
    keys = {"optimizer": sgd(0.1), "epochs": 4, "batch_size": 3}
    path = write(layers, x, y, weights, **keys)
    report = nnprec.train(path)
    np.testing.assert_allclose(report.runs[0].losses, report.reference.losses, rtol=1e-5)
    assert abs(report.reference.final_loss - by_hand.losses(weights, x, y, **keys)[-1]) > 1e-4
    assert nnprec.train(path).to_json() == report.to_json()
    assert nnprec.train(path, seed=1).reference.final_loss != report.reference.final_loss


@pytest.mark.parametrize("features", [1, 4, 9])
def test_conjugate_gradient_solves_least_squares_in_n_steps(write, features):
    random = np.random.default_rng(features)
    x = random.normal(size=(40, features)) * np.linspace(1, 3, features) + 0.5
    y = random.normal(size=(40, 1))
    least = np.linalg.lstsq(np.c_[x, np.ones(40)], y)[1][0] / 40
    path = write([dense("fit", 1)], x, y, optimizer="conjugate_gradient", epochs=features + 1)
    run = nnprec.train(path, dtype="float64").runs[0]
    assert run.final_loss == pytest.approx(least, rel=1e-9)
    assert run.losses[-2] > least * (1 + 1e-6)


def test_conjugate_gradient_beats_momentum_on_a_nonlinear_fit(write):
    layers, x, y, weights = small_problem(samples=100)
    run = nnprec.train(
        write(layers, x, y, weights, optimizer="conjugate_gradient", epochs=60)
    ).runs[0]
    with np.errstate(all="ignore"):
        rivals = [
            by_hand.losses(weights, x, y, sgd(rate, momentum), 60, 100)[-1]
            for rate in (0.03, 0.1, 0.3, 1)
            for momentum in (0.5, 0.8, 0.9, 0.95)
        ]
    assert run.final_loss < np.nanmin(rivals)
    assert (np.diff(run.losses) < 1e-7).all()


@pytest.mark.parametrize("guess", [1e-6, 0.3, 1, 1e6])
def test_the_line_search_finds_a_parabolas_vertex(guess):
    assert line_search(lambda a: (a - 0.7) ** 2 + 3, guess) == pytest.approx(0.7, rel=1e-9)


def test_the_line_search_survives_flats_and_nans():
    assert 1 <= line_search(lambda a: math.nan if a > 2 else -math.floor(a), 1e-3) <= 2
    assert line_search(lambda a: a, 1.0) == 0
    assert line_search(lambda a: math.nan, 1.0) <= 1


def test_noise_reaction_converges_to_the_gradient(write, tmp_path):
    layers, x, y, weights = small_problem()
    gradient = by_hand.loss_and_gradient(weights, x, y)[1]
    size = np.linalg.norm(np.concatenate([g.ravel() for g in gradient.values()]))
    for probes in (200, 20_000):
        snr = {"type": "snr", "probes": probes, "std": 0.001}
        path = write(layers, x, y, weights, optimizer=sgd(1), gradient=snr, epochs=1)
        nnprec.train(path, save=tmp_path / "after.safetensors")
        after = load_file(tmp_path / "after.safetensors")
        errors = [(weights[k] - after[k] - gradient[k]).ravel() for k in weights]
        expected = math.sqrt((51 + 1) / probes)  # for 51 parameters
        assert 0.6 * expected < np.linalg.norm(np.concatenate(errors)) / size < 1.4 * expected


@pytest.mark.parametrize("optimizer", [sgd(0.1, 0.5), ADAM, "conjugate_gradient"], ids=str)
def test_noise_reaction_trains_with_every_optimizer(write, optimizer):
    path = write(*small_problem(), optimizer=optimizer, gradient="snr", epochs=25)
    run = nnprec.train(path).runs[0]
    assert run.final_loss < run.losses[0] / 2


def adam_steps(write, dtype, eps, start, gradients):
    """nnprec's last weights, after these gradients."""
    layers, adam = [dense("w", len(start), bias=False)], {**ADAM, "eps": eps}
    job = load_job(write(layers, [[1]], start.T, optimizer=adam), dtypes=[dtype])
    problem = load_problem(job)
    optimizer = make_optimizer(Objective(problem, *job.precisions([])))
    weights, batch = {"w.weight": start}, problem.batch(np.arange(1))
    state = optimizer.update.at_rest(weights)
    for number, gradient in enumerate(gradients, 1):
        with np.errstate(all="ignore"):
            moved = optimizer.step(weights, {"w.weight": gradient}, state, batch, number)
        weights, state = moved.weights, moved.state
    return weights["w.weight"]


def adam_in_numpy(dtype, eps, w, gradients):
    """PyTorch's operations: each computes in float32, and stores in the dtype."""

    def stored(x):
        return x.astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)

    m = v = np.zeros_like(w)
    for t, g in enumerate(gradients, 1):
        m = stored(m + (1 - 0.9) * (g - m))  # lerp_
        v = stored(stored(v * 0.999) + (1 - 0.999) * g * g)  # mul_, addcmul_
        size = stored(stored(stored(np.sqrt(v)) / math.sqrt(1 - 0.999**t)) + eps)
        with np.errstate(all="ignore"):
            w = stored(w - 0.01 / (1 - 0.9**t) * (m / size))  # addcdiv_
    return w


def adam_in_pytorch(dtype, eps, w, gradients):
    torch = pytest.importorskip("torch")
    weight = torch.tensor(w).to(getattr(torch, dtype))
    adam = torch.optim.Adam([weight], lr=0.01, eps=eps)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient).to(weight.dtype)
        adam.step()
    return weight.float().numpy()


@pytest.mark.parametrize(("oracle", "share"), [(adam_in_numpy, 1), (adam_in_pytorch, 0.99)])
@pytest.mark.parametrize("eps", [1e-8, 1e-4])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_adam_rounds_where_pytorch_does(write, dtype, eps, oracle, share):
    """PyTorch may fuse a multiply and an add, which changes a last bit now and then."""
    random = np.random.default_rng(0)
    sizes = np.r_[0, np.geomspace(1e-4, 10, 499)][:, None]
    start, gradients = (
        x.astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)
        for x in (random.normal(size=(500, 1)), random.normal(size=(30, 500, 1)) * sizes)
    )
    expected = oracle(dtype, eps, start, gradients)
    found = adam_steps(write, dtype, eps, start, gradients)
    assert np.isnan(expected[0]) == ((dtype, eps) == ("float16", 1e-8))
    assert np.array_equal(np.isfinite(found), np.isfinite(expected))
    assert np.isclose(found, expected, 0, 0, equal_nan=True).mean() >= share
