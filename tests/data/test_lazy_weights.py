"""Weights are read or drawn for each use, and a graph pickles without its files."""

import gc
import hashlib
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from nnprec.data.stored import widened
from nnprec.errors import UserError
from nnprec.examples import example_names, example_text
from nnprec.frontends.job import load_job
from tests.loading import load, parameters

WEIGHT = np.random.default_rng(0).normal(size=(512, 1024)).astype(np.float32)
WRITERS = {
    "w.safetensors": lambda path, tensors: save_file(tensors, path),
    "w.npz": lambda path, tensors: np.savez(path, **tensors),
    "packed.npz": lambda path, tensors: np.savez_compressed(path, **tensors),
}


def dense(weights=None, **keys):
    layer = {"type": "dense", "name": "fc", "units": 512, "bias": False, **keys}
    return load_job({"input": 1024, "layers": [layer]}, weights=weights).model.graph


def saved(folder, name, **tensors):
    WRITERS[name](folder / name, {f"fc.{key}": x for key, x in tensors.items()})
    return folder / name


def weight(graph):
    return parameters(graph)["fc.weight"]


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz]
)
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_code_is_widened_as_numpy_does_it(dtype, wide):
    codes = (np.arange(300 * 301) * 7).astype(f"u{np.dtype(dtype).itemsize}")
    narrow = codes.view(dtype).reshape(300, 301).T
    with np.errstate(invalid="ignore"):
        found, expected = widened(narrow, np.dtype(wide)), narrow.astype(wide)
    assert found.flags.carray and found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", [*WRITERS, None])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_stored_weights_are_not_kept_and_pickle_in_their_own_type(tmp_path, name, dtype):
    tensors = {"weight": (WEIGHT * 20).astype(dtype)}
    expected = tensors["weight"].astype(float)
    if dtype is np.int8:
        tensors["weight_scale"] = np.linspace(1, 2, 512)
        expected = expected * tensors["weight_scale"][:, None]
    state = {f"fc.{key}": x for key, x in tensors.items()}
    source = saved(tmp_path, name, **tensors) if name else state
    dense(source)  # imports, and the table of codes
    tracemalloc.start()
    graph = dense(source)
    assert weight(graph).flags.carray
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < WEIGHT.size / 4
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(x, expected) for x in pool.map(weight, [graph] * 4))

    sent = pickle.dumps(graph)
    assert len(sent) < 1.05 * tensors["weight"].nbytes
    for file in tmp_path.iterdir():
        file.unlink()
    assert np.array_equal(weight(pickle.loads(sent)), expected)


def test_float32_weights_are_not_copied(tmp_path):
    assert np.shares_memory(weight(dense({"fc.weight": WEIGHT})), WEIGHT)
    graph = dense(saved(tmp_path, "w.safetensors", weight=WEIGHT))
    assert not weight(graph).flags.owndata
    weight(graph)[:] = 0
    assert np.array_equal(weight(graph), WEIGHT)


def test_a_bfloat16_tensor_is_not_copied():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(512, 1024, dtype=torch.bfloat16, requires_grad=True)
    graph = dense({"fc.weight": tensor})
    tensor.detach().fill_(3)
    assert (weight(graph) == 3).all()


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_changes_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    graph = dense(saved(tmp_path, name, weight=WEIGHT).name)
    monkeypatch.chdir("/")
    assert np.array_equal(weight(graph), WEIGHT)
    saved(tmp_path, name, weight=WEIGHT[1:])
    with pytest.raises(UserError, match=f"^{name}: the file changed while it was in use"):
        weight(graph)


@pytest.mark.parametrize("name", ["w.npz", "packed.npz"])
def test_a_flipped_bit_in_an_npz_file_is_refused(tmp_path, name):
    path = saved(tmp_path, name, weight=WEIGHT)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="truncated"):
        dense(path)


@pytest.mark.parametrize(
    ("init", "draw"),
    [
        ("lecun", lambda random: random.normal(0, 1 / 32, WEIGHT.shape)),
        ("sign", lambda random: random.choice([-1.0, 1.0], WEIGHT.shape)),
        ({"type": "uniform", "low": -2}, lambda random: random.uniform(-2, 1, WEIGHT.shape)),
        ({"type": "normal", "mean": 3}, lambda random: random.normal(3, 1, WEIGHT.shape)),
    ],
)
def test_drawn_weights_pickle_as_their_recipe(init, draw):
    sent = pickle.dumps(dense(init=init))
    seed = int.from_bytes(hashlib.sha256(b"0/0/fc.weight").digest())
    assert len(sent) < 5000
    assert np.array_equal(weight(pickle.loads(sent)), draw(np.random.default_rng(seed)))


def test_loading_draws_nothing(monkeypatch):
    monkeypatch.delattr("nnprec.data.draws.generator")
    block = {"type": "repeat", "times": 66, "layers": [{"type": "dense", "units": 4096}]}
    graph = load_job({"input": 4096, "layers": [block]}).model.graph
    assert sum(node.size for node in graph.nodes if node.is_parameter) > 1.1e9


@pytest.mark.parametrize("name", example_names())
def test_each_examples_graph_pickles(tmp_path, name):
    graph = load(tmp_path, example_text(name)).model.graph
    assert str(pickle.loads(pickle.dumps(graph))) == str(graph)
