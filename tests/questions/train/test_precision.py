"""The simulated steps, against gfloat's rounding and finite differences."""

import json

import numpy as np
import pytest
from gfloat import round_ndarray
from gfloat.formats import format_info_bfloat16, format_info_binary16
from safetensors.numpy import load_file, save_file

import nnprec
from nnprec.engine.program import Program
from nnprec.engine.simulation import Simulation
from nnprec.frontends.job import load_job
from nnprec.ops import linear
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import load_problem
from tests.engine.running import chain, simulate
from tests.questions.train import by_hand
from tests.questions.train.by_hand import codes, dense, sgd, small_problem

FORMATS = {"bfloat16": format_info_bfloat16, "float16": format_info_binary16}


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(("master", "scale"), [(None, 1), ("float32", 256)])
def test_steps_are_bit_equal_to_a_hand_written_kernel(write, tmp_path, dtype, master, scale):
    """Each sum has two terms with exact products, so that no order of summation is assumed."""

    def store(values):
        return round_ndarray(FORMATS[dtype], values.astype(np.float64)).astype(np.float32)

    hold = store if master is None else np.float32
    random = np.random.default_rng(2)
    x, y = random.normal(size=(2, 2)), random.normal(size=(2, 2))
    start = {name: random.normal(size=(2, 2)) for name in ("a.weight", "b.weight")}
    layers = [dense("a", 2, bias=False), dense("b", 2, bias=False)]
    path = write(layers, x, y, start, optimizer=sgd(0.02, 0.7), epochs=12)
    saved = tmp_path / "saved.safetensors"
    nnprec.train(path, dtype=dtype, master_weights=master, loss_scale=scale, save=saved)

    weights, velocities = [hold(w) for w in start.values()], [np.float32(0)] * 2
    for _ in range(12):
        a, b = map(store, weights)
        hidden = store(store(x) @ a.T)
        outer = store((store(hidden @ b.T) - np.float32(y)) * np.float32(scale / 2))
        gradients = store(store(outer @ b).T @ store(x)), store(outer.T @ hidden)
        for i, gradient in enumerate(gradients):
            velocities[i] = hold(velocities[i] * np.float32(0.7) + gradient / np.float32(scale))
            weights[i] = hold(weights[i] - velocities[i] * np.float32(0.02))
    for name, expected in zip(start, weights, strict=True):
        np.testing.assert_array_equal(load_file(saved)[name], expected)


NETWORKS = {
    "cnn": (
        (2, 6, 6),
        [
            {"type": "conv2d", "channels": 4, "kernel": 3, "padding": 1, "activation": "gelu"},
            "batch_norm",
            {"type": "max_pool", "kernel": 2},
            {"type": "conv2d", "channels": 4, "kernel": 2, "groups": 2, "activation": "elu"},
            {"type": "avg_pool", "kernel": 2},
            "flatten",
            "dropout",
            dense("out", 3),
            "softmax",
        ],
    ),
    "transformer": (
        (5,),
        [
            {"type": "embedding", "name": "tokens", "vocabulary": 7, "width": 4},
            {"type": "attention", "name": "mix", "heads": 2, "causal": True},
            {"type": "add", "inputs": ["tokens", "mix"]},
            "layer_norm",
            dense("up", 6, activation="silu"),
            "rms_norm",
            {"type": "mean", "axis": 1},
            {"type": "mul", "constant": 0.5},
            dense("out", 3),
        ],
    ),
}


def network(write, name, **train):
    shape, layers = NETWORKS[name]
    random = np.random.default_rng(3)
    x = random.normal(size=(7, *shape)) if name == "cnn" else random.integers(7, size=(7, *shape))
    return write(layers, x, random.integers(3, size=7), loss="cross_entropy", **train)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_match_finite_differences(write, name):
    problem = load_problem(load_job(network(write, name)))
    objective, batch = Objective(problem), problem.batch(np.arange(7))
    gradient, random = objective.gradient(problem.start, batch, 1.0), np.random.default_rng(4)
    assert not any(key.endswith(("running_mean", "running_var", "constant")) for key in gradient)
    for key, value in problem.start.items():
        way = 1e-6 * random.normal(size=value.shape)
        up, down = (objective.loss({**problem.start, key: value + d}, batch) for d in (way, -way))
        assert np.vdot(gradient[key], way) == pytest.approx((up - down) / 2, rel=1e-5), key


@pytest.mark.parametrize("name", NETWORKS)
def test_healthy_networks_keep_their_formats_digits(write, name):
    path = network(write, name, epochs=3, batch_size=4, master_weights="float32", bootstrap=2)
    wide, narrow = nnprec.train(path, dtype="float32,bfloat16").runs
    assert all(5.5 < layer.gradient_digits < 8 for layer in wide.layers)
    assert all(0.7 < layer.gradient_digits < 3.2 for layer in narrow.layers)
    assert not codes(wide, "error") + codes(narrow, "error")


def test_gradient_figures_match_their_definitions(write, tmp_path):
    layers, x, y, weights = small_problem()
    weights = {k: round_ndarray(format_info_bfloat16, w) for k, w in weights.items()}
    path = write(layers, x, y, weights, optimizer=sgd(1), epochs=1, master_weights="float64")
    run = nnprec.train(path, dtype="bfloat16", save=tmp_path / "after.safetensors").runs[0]
    after, exact = (
        load_file(tmp_path / "after.safetensors"),
        by_hand.loss_and_gradient(weights, x, y)[1],
    )
    for layer in run.layers:
        names = [f"{layer.name}.weight", f"{layer.name}.bias"]
        true = np.concatenate([exact[k].ravel() for k in names])
        found = np.concatenate([(weights[k] - after[k]).ravel() for k in names])
        assert layer.gradient_rms == pytest.approx(np.sqrt(np.mean(true**2)))
        digits = -np.log10(np.linalg.norm(found - true) / np.linalg.norm(true))
        assert layer.gradient_digits == pytest.approx(digits)


def test_a_layer_rule_reaches_the_backward_pass_and_the_update(write):
    precision = {"dtype": "bfloat16", "layers": {"b": "float32"}}
    path = write(*small_problem(), precision=precision, optimizer=sgd(1e-4), epochs=3)
    narrow, wide = nnprec.train(path).runs[0].layers
    assert narrow.lost_updates > 0.9
    assert wide.lost_updates == 0


@pytest.mark.parametrize("dtype", ["tf32", "fp8", "mxfp8", "nvfp4", "w4a16", "int8"])
def test_recipes_train(write, dtype):
    layers, x, y, weights = small_problem()
    path = write(layers, x, y, weights, optimizer=sgd(0.2), epochs=15, master_weights="float32")
    run = nnprec.train(path, dtype=dtype, set="accumulate=float32").runs[0]
    assert run.final_loss < 0.7 * run.losses[0]
    assert all(0.2 < layer.gradient_digits < 3.7 for layer in run.layers)


def test_tensor_scales_follow_the_gradient(write):
    path = write(*small_problem(), optimizer=sgd(0.2), epochs=5)
    small, large = (nnprec.train(path, dtype="fp8", loss_scale=s).runs[0] for s in (2**-20, 2**20))
    assert small.losses == large.losses


@pytest.mark.parametrize("dtype", ["fp8", "int8", "nvfp4"])
def test_dynamic_scales_are_those_of_calibrating_on_each_sample_alone(dtype):
    random = np.random.default_rng(5)
    w, x = random.normal(size=(3, 20)), random.normal(size=(2, 20)) * [[1], [1000]]
    x = round_ndarray(format_info_bfloat16, x)  # calibration sees the inputs before they are stored
    keys = {"dtype": dtype, "accumulate": "float32"}

    def network(samples):
        return chain(samples, fc=lambda x: linear.dense(x, x.builder.parameter("w", w)))

    model = network(x)
    table, y = build_table(model.graph, Precision(keys), dynamic=True), model.graph.outputs["y"]
    found = Simulation(Program(model.graph), table, 0).run(model.feed(range(2)), 0)[y]
    np.testing.assert_array_equal(found, [simulate(network(row[None]), keys)["fc"] for row in x])


def test_first_weights_are_not_left_mapped_from_their_file(write, tmp_path):
    path = write([dense("a", 80, bias=False)], np.ones((1, 80)), np.ones((1, 80)))
    save_file({"a.weight": np.ones((80, 80), np.float32)}, tmp_path / "start.safetensors")
    path.write_text(json.dumps({**json.loads(path.read_text()), "weights": "start.safetensors"}))
    assert load_problem(load_job(path)).start["a.weight"].flags.owndata


def test_stochastic_rounding_draws_afresh_at_each_step(write, tmp_path):
    """Each step is an eighth of the spacing. With one draw, a weight would move always or never."""
    start = {"w.weight": np.ones((256, 1))}
    targets = np.full((1, 256), 1 - 2.0**15)
    path = write(
        [dense("w", 256, bias=False)], [[1]], targets, start, optimizer=sgd(2**-19), epochs=64
    )
    saved = tmp_path / "saved.safetensors"
    nnprec.train(path, dtype="bfloat16", set="rounding=stochastic", save=saved)
    moves = (1 - load_file(saved)["w.weight"]) * 256
    assert moves.mean() == pytest.approx(8, abs=0.6)
    assert moves.std() == pytest.approx(np.sqrt(64 * 7 / 64), abs=0.5)


@pytest.mark.parametrize(
    ("dtype", "rel"), [("float64", 1e-12), ("float32", 1e-5), ("bfloat16", 0.02), ("float16", 3e-3)]
)
def test_a_row_that_relu_zeroes_has_no_gradient_through_l2_normalize(write, dtype, rel):
    random = np.random.default_rng(0)
    x, y, w = random.normal(size=(32, 4)), random.normal(size=(32, 3)), random.normal(size=(3, 4))
    assert (x @ w.T <= 0).all(1).any()
    layers = [dense("a", 3, bias=False, activation="relu"), "l2_normalize"]
    path = write(layers, x, y, {"a.weight": w}, optimizer=sgd(0.5), epochs=4)
    expected = []
    for _ in range(4):
        hidden = np.maximum(x @ w.T, 0)
        norm = np.maximum(np.linalg.norm(hidden, axis=1, keepdims=True), 1e-12)
        out = hidden / norm
        expected.append(np.mean((out - y) ** 2))
        outer = 2 * (out - y) / y.size
        inner = (outer - out * (outer * out).sum(1, keepdims=True)) / norm
        w = w - 0.5 * (inner * (hidden > 0)).T @ x
    assert nnprec.train(path, dtype=dtype).runs[0].losses == pytest.approx(expected, rel=rel)


def test_an_all_zero_sample_trains_through_l2_normalize(write):
    _, x, y, _ = small_problem()
    x[3] = 0
    path = write([dense("a", 3, bias=False), "l2_normalize"], x, y, optimizer=sgd(0.1), epochs=5)
    assert [run.outcome for run in nnprec.train(path, dtype="fp64,fp32").runs] == ["learns"] * 2


def test_noise_reaction_digits_are_the_dtypes_and_not_the_estimators(write):
    path = write(*small_problem(), optimizer=sgd(0.1), gradient="snr", epochs=3)
    runs = nnprec.train(path, dtype="float64,float32,bfloat16").runs
    double, single, brain = (run.layers[0].gradient_digits for run in runs)
    assert (double > 12, 4 < single < 7, brain < 2) == (True, True, True)


def test_a_shared_rows_gradient_is_summed_in_float64(write):
    """In float32, 1 would swallow each of the small terms after it."""
    y = np.array([1, *[2.0**-25] * 255], np.float32).reshape(1, 256, 1) * -128
    layers = [{"type": "embedding", "name": "e", "vocabulary": 2, "width": 1}]
    path = write(layers, np.zeros((1, 256), int), y, {"e.weight": np.zeros((2, 1))}, epochs=1)
    assert nnprec.train(path, dtype="float32").runs[0].layers[0].gradient_digits > 7


@pytest.mark.filterwarnings("error")
def test_targets_near_the_limit_of_float64_diverge_with_no_warning(write):
    layers, x, y, start = small_problem()
    path = write(layers, x, np.full_like(y, 1.7e308), start, epochs=2)
    assert nnprec.train(path, dtype="float64").runs[0].outcome == "diverges"
