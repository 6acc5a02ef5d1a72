"""Every YAML layer against its definition, with weights from a file."""

from dataclasses import replace

import numpy as np
import pytest

from nnprec.config.layers import TYPES
from nnprec.frontends.yaml import build_network
from tests.loading import load, output
from tests.ops import oracle

AFFINE = {"weight": (5,), "bias": (5,)}
RUNNING = {"running_mean": (3,), "running_var": (3,)}
PROJECTIONS = {"in_proj_weight": (18, 6), "out_proj.weight": (6, 6)}
ATTENTION = {**PROJECTIONS, "in_proj_bias": (18,), "out_proj.bias": (6,)}


def case(keys, expected, shape=(3, 5), weights=None):
    """The layer is named `it`. It may also take `other`, the tanh of the input."""
    return pytest.param(keys, expected, shape, weights or {}, id=keys)


CASES = [
    case("relu", lambda x, w: np.maximum(x, 0)),
    case("leaky_relu", lambda x, w: np.where(x > 0, x, 0.01 * x)),
    case("LeakyReLU, negative_slope: 0.2", lambda x, w: np.where(x > 0, x, 0.2 * x)),
    case("elu, alpha: 2", lambda x, w: np.where(x > 0, x, 2 * (np.exp(x) - 1))),
    case("sigmoid", lambda x, w: oracle.sigmoid(x)),
    case("tanh", lambda x, w: np.tanh(x)),
    case("gelu", lambda x, w: oracle.gelu(x)),
    case("gelu_tanh", lambda x, w: oracle.gelu_tanh(x)),
    case("gelu, approximate: tanh", lambda x, w: oracle.gelu_tanh(x)),
    case("silu", lambda x, w: x * oracle.sigmoid(x)),
    case("softplus", lambda x, w: oracle.softplus(x)),
    case("softplus, variant: naive", lambda x, w: oracle.softplus(x)),
    case("softmax", lambda x, w: oracle.softmax(x)),
    case("softmax, variant: naive, dim: 1", lambda x, w: oracle.softmax(x, 0)),
    case("log_softmax", lambda x, w: np.log(oracle.softmax(x))),
    case("log_softmax, variant: naive", lambda x, w: np.log(oracle.softmax(x))),
    case("logsumexp", lambda x, w: np.log(np.exp(x).sum(-1))),
    case("logsumexp, variant: naive", lambda x, w: np.log([np.exp(x).sum()]), (5,)),
    case("identity", lambda x, w: x),
    case("dropout, p: 0.3", lambda x, w: x),
    case("flatten", lambda x, w: x.ravel()),
    case("reshape, shape: [5, -1]", lambda x, w: x.reshape(5, 3)),
    case("transpose", lambda x, w: x.T),
    case("transpose, axes: [1, 3]", lambda x, w: x.swapaxes(0, 2), (2, 3, 4)),
    case("mean", lambda x, w: x.mean(-1)),
    case("mean, axis: 1, keepdims: true", lambda x, w: x.mean(0, keepdims=True)),
    case("mean, axis: [1, 2]", lambda x, w: np.array([x.mean()])),
    case("add, inputs: [input, other, other]", lambda x, w: x + 2 * np.tanh(x)),
    case("add, constant: [0, 0, -1e9]", lambda x, w: x + np.array([0, 0, -1e9]), (3,)),
    case("add, constant: [0, 0, -.inf]", lambda x, w: x + np.array([0, 0, -np.inf]), (3,)),
    case("add, constant: [[1], [2]]", lambda x, w: x + np.array([[1], [2]]), (3,)),
    case("mul, inputs: [input, other], constant: 3", lambda x, w: 3 * x * np.tanh(x)),
    case("concat, inputs: [other, input]", lambda x, w: np.hstack([np.tanh(x), x])),
    case("concat, inputs: [input, other], axis: 1", lambda x, w: np.vstack([x, np.tanh(x)])),
    case(
        "dense, units: 4",
        lambda x, w: x @ w["weight"].T + w["bias"],
        weights={"weight": (4, 5), "bias": (4,)},
    ),
    case(
        "Linear, in_features: 5, out_features: 5, bias: no, activation: {type: elu, alpha: 0}",
        lambda x, w: np.maximum(w["weight"] @ x, 0),
        (5,),
        {"weight": (5, 5)},
    ),
    case(
        "dense, units: 2, weight: [[1, 2], [3, 4]], bias: [5, 6]",
        lambda x, w: np.array([x[0] + 2 * x[1] + 5, 3 * x[0] + 4 * x[1] + 6]),
        (2,),
    ),
    case(
        "layer_norm",
        lambda x, w: oracle.standardised(x, 1e-5) * w["weight"] + w["bias"],
        weights=AFFINE,
    ),
    case(
        "layer_norm, variant: one_pass, eps: 0.1, bias: false",
        lambda x, w: oracle.standardised(x, 0.1) * w["weight"],
        weights={"weight": (5,)},
    ),
    case(
        "layer_norm, normalized_shape: [3, 5], affine: false",
        lambda x, w: oracle.standardised(x, 1e-5, None),
    ),
    case(
        "rms_norm",
        lambda x, w: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w["weight"],
        weights={"weight": (5,)},
    ),
    case(
        "batch_norm",
        lambda x, w: (
            (
                (x.T - w["running_mean"]) / np.sqrt(w["running_var"] + 1e-5) * w["weight"]
                + w["bias"]
            ).T
        ),
        weights={**RUNNING, "weight": (3,), "bias": (3,)},
    ),
    case(
        "batch_norm, affine: false, eps: 0.5",
        lambda x, w: (x - w["running_mean"]) / np.sqrt(w["running_var"] + 0.5),
        (3,),
        RUNNING,
    ),
    case("standardize, mean: 2, std: 4", lambda x, w: (x - 2) / 4),
    case(
        "standardize, mean: [1, 2, 3], std: [0.5, 4, 7]",
        lambda x, w: ((x.T - [1, 2, 3]) / [0.5, 4, 7]).T,
        (3, 3, 3),
    ),
    case("standardize, std: 3", lambda x, w: ((x.T - w["mean"]) / 3).T, weights={"mean": (3,)}),
    case("l2_normalize", lambda x, w: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    case("l2_normalize, eps: 100", lambda x, w: x / 100),
    case(
        "conv1d, channels: 4, kernel: 2, padding: same",
        lambda x, w: oracle.conv(x, w["weight"], w["bias"], [1], [(0, 1)]),
        weights={"weight": (4, 3, 2), "bias": (4,)},
    ),
    case(
        "conv2d, out_channels: 6, kernel_size: [3, 2], stride: [2, 1], padding: [1, 2], "
        "dilation: [1, 2], groups: 2, bias: false",
        lambda x, w: oracle.conv(x, w["weight"], np.zeros(6), [2, 1], [(1, 1), (2, 2)], [1, 2], 2),
        (4, 6, 5),
        {"weight": (6, 2, 3, 2)},
    ),
    case(
        "max_pool, kernel: 2",
        lambda x, w: oracle.pool(np.max, x, [2, 2], [2, 2], [(0, 0)] * 2),
        (2, 5, 4),
    ),
    case(
        "MaxPool1d, kernel: 3, stride: 1, padding: 1",
        lambda x, w: oracle.pool(np.max, x, [3], [1], [(1, 1)], -np.inf),
    ),
    case(
        "avg_pool, kernel: 3, stride: 2, padding: 1",
        lambda x, w: oracle.pool(np.mean, x, [3, 3], [2, 2], [(1, 1)] * 2),
        (2, 5, 4),
    ),
    case("global_avg_pool", lambda x, w: x.mean((1, 2)), (2, 3, 4)),
    case("global_max_pool", lambda x, w: x.max(1)),
    case("attention, heads: 2", lambda x, w: oracle.attention([x] * 3, w, 2), (4, 6), ATTENTION),
    case(
        "attention, num_heads: 3, causal: true, bias: false",
        lambda x, w: oracle.attention([x] * 3, w, 3, causal=True),
        (4, 6),
        PROJECTIONS,
    ),
    case(
        "attention, inputs: [input, other]",
        lambda x, w: oracle.attention([x, np.tanh(x), np.tanh(x)], w, 1),
        (4, 6),
        ATTENTION,
    ),
    case(
        "embedding, vocabulary: 7, width: 2",
        lambda x, w: w["weight"][x],
        weights={"weight": (7, 2)},
    ),
    case(
        "repeat, times: 3, layers: [{type: tanh, name: t}, {type: add, inputs: [input, t]}]",
        lambda x, w: (y := x + np.tanh(x)) + np.tanh(y) + np.tanh(y + np.tanh(y)),
    ),
]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("keys", "expected", "shape", "shapes"), CASES)
def test_layer_matches_its_definition(tmp_path, keys, expected, shape, shapes, rows):
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=size) for name, size in shapes.items()}
    weights |= {name: abs(value) for name, value in weights.items() if name == "running_var"}
    np.savez(tmp_path / "w.npz", **{f"it.{name}": value for name, value in weights.items()})
    size = (6, *shape)
    data = random.integers(7, size=size) if "embedding" in keys else random.normal(0, 2, size)
    other = "{type: tanh, name: other}, " * ("other" in keys)
    job = load(tmp_path, f"weights: w.npz\nlayers: [{other}{{name: it, type: {keys}}}]", data=data)
    model = replace(job.model, graph=build_network(job.config, shape, rows).graph)
    wanted = np.array([expected(x, weights) for x in data])
    np.testing.assert_allclose(output(model), wanted, rtol=1e-11, atol=1e-13, strict=True)


def test_every_type_has_a_case():
    assert {case.values[0].partition(",")[0] for case in CASES} >= set(TYPES)


@pytest.mark.parametrize("kind", ["softmax", "log_softmax", "logsumexp", "softplus"])
def test_only_the_naive_variant_overflows(tmp_path, kind):
    def run(variant):
        text = f"layers: [{{type: {kind}, variant: {variant}}}]"
        return output(load(tmp_path, text, data=np.full((1, 4), 1000.0)).model)

    assert np.isfinite(run("stable")).all()
    assert not np.isfinite(run("naive")).any()


def test_samples_of_different_ranks_broadcast_within_each_sample(tmp_path):
    text = "layers: [{type: mean, name: m, axis: 1}, {type: mul, inputs: [input, m]}]"
    data = np.random.default_rng(0).normal(size=(3, 3, 3))
    job = load(tmp_path, text, data=data)
    model = replace(job.model, graph=build_network(job.config, (3, 3), rows=3).graph)
    np.testing.assert_allclose(output(model), data * data.mean(1, keepdims=True))
