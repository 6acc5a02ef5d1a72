import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from nnprec.frontends.yaml import build_network
from nnprec.report.assumptions import in_words
from tests.loading import load, output, parameters, refusal

FROM_FILE = "input: 3\nweights: {}\nlayers:\n- {{type: dense, name: fc, units: 2}}"


def drawn(folder, layers, **options):
    return parameters(load(folder, f"input: 400\nlayers: {layers}", **options).model.graph)


def test_names_and_modules(tmp_path):
    text = """
    input: 2
    layers:
      - relu
      - {type: relu, name: relu1}
      - type: repeat
        name: b
        times: 2
        layers:
          - {type: dense, units: 2, activation: tanh}
          - {type: repeat, name: c, times: 1, layers: [{type: add, inputs: [input, relu1]}]}
      - {type: concat, inputs: [b, b.0, b.1.dense1]}
    """
    graph = load(tmp_path, text).model.graph
    assert [(layer.name, layer.module) for layer in graph.layers] == [
        ("input", ""), ("relu2", ""), ("relu1", ""),
        ("b.0.dense1", "b.0"), ("b.0.dense1.tanh", "b.0"), ("b.0.c.0.add1", "b.0.c.0"),
        ("b.1.dense1", "b.1"), ("b.1.dense1.tanh", "b.1"), ("b.1.c.0.add1", "b.1.c.0"),
        ("concat1", ""),
    ]  # fmt: skip


def test_several_outputs(tmp_path):
    text = "input: 2\nlayers: [relu, {type: tanh, inputs: input}]\noutputs: [relu1, tanh1]"
    assert list(load(tmp_path, text).model.graph.outputs) == ["relu1", "tanh1"]


@pytest.mark.parametrize(
    ("keys", "rms"),
    [
        ("", 400**-0.5),
        ("activation: relu", 200**-0.5),
        ("init: he", 200**-0.5),
        ("init: xavier", 250**-0.5),
        ("init: sign", 1),
        ("init: {type: normal, std: 3}", 3),
        ("init: {type: uniform, low: -3, high: 3}", 3**0.5),
    ],
)
def test_drawn_weights_have_their_size(tmp_path, keys, rms):
    weights = drawn(tmp_path, f"[{{type: dense, name: fc, units: 100, {keys}}}]")
    assert np.sqrt(np.mean(weights["fc.weight"] ** 2)) == pytest.approx(rms, rel=0.02)
    assert weights["fc.bias"].std() == pytest.approx(rms / 10, rel=0.3)


def test_drawn_weights_depend_only_on_the_seed_and_the_name(tmp_path):
    fc = "{type: dense, name: fc, units: 400}"
    alone = drawn(tmp_path, f"[{fc}]")["fc.weight"]
    deeper = drawn(tmp_path, f"[{{type: dense, units: 400}}, {fc}]")
    assert np.array_equal(alone, deeper["fc.weight"])
    assert not np.array_equal(alone, deeper["dense1.weight"])
    assert not np.array_equal(alone, drawn(tmp_path, f"[{fc}]", seed=1)["fc.weight"])
    job = load(tmp_path, f"input: 400\nlayers: [{fc}]")
    assert np.array_equal(
        alone, parameters(build_network(job.config, (400,), 8).graph)["fc.weight"]
    )
    assert "Weights were drawn" in in_words(job.model.assumptions[0])


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_weights_are_exact_as_stored(tmp_path, dtype):
    weight = np.random.default_rng(0).normal(size=(2, 3)).astype(dtype)
    save_file({"fc.weight": weight, "fc.bias": np.zeros(2, dtype)}, tmp_path / "w.safetensors")
    job = load(tmp_path, FROM_FILE.format("w.safetensors"), data=np.eye(3))
    assert np.array_equal(output(job.model).T, weight.astype(np.float64))
    assert parameters(job.model.graph)["fc.weight"].itemsize == max(4, weight.itemsize)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"fc1.weight": np.ones((2, 3))}, "no tensor 'fc.weight' (did you mean 'fc1.weight'?)"),
        ({"fc.weight": np.ones((2, 3))}, "no tensor 'fc.bias' (a layer that has none takes"),
        ({"fc.weight": np.ones((3, 2))}, "has the shape [3, 2], not [2, 3] (the layout is"),
        ({"fc.weight": [[1, 1, 1], [1, np.nan, 1]]}, "'fc.weight' has NaN at [1, 1]"),
    ],
)
def test_wrong_weights_are_refused(tmp_path, tensors, message):
    np.savez(tmp_path / "w.npz", **tensors)
    refused = refusal(tmp_path, FROM_FILE.format("w.npz"))
    assert refused.startswith("net.yaml:4: w.npz")
    assert message in refused


def test_unused_tensors_are_mentioned(tmp_path):
    np.savez(tmp_path / "w.npz", **{"fc.weight": np.ones((2, 3)), "fc.bias": [0, 0], "x": [1]})
    assert "no layer uses x" in in_words(
        load(tmp_path, FROM_FILE.format("w.npz")).model.assumptions[0]
    )


def test_a_pytorch_pickle_is_explained(tmp_path):
    assert "safetensors" in refusal(tmp_path, FROM_FILE.format("model.pt"))
