"""ONNX models and PyTorch modules as C, against the runtimes that they were made for."""

import re

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from tests.firmware.random_plans import ANY_ERROR, COMPILER, SANITISED, results_of_c
from tests.frontends.onnx.building import normal, parse, runtime, save
from tests.prove.imported import MODELS, onnx_model

pytestmark = pytest.mark.skipif(not COMPILER, reason="there is no C compiler")

KEYS = {"dtype": "q6.10", "constants": "q6.10", "table_step": "1/16"}
REFUSED = {
    "remainder": "a fraction that is not rounded",
    "codes": "is quantised",
    "a level for each class": "an index that it computes",
    "the winner's other score": "an index that it computes",
}


@pytest.mark.parametrize("name", MODELS)
def test_an_onnx_model_passes_its_own_test_or_is_refused(tmp_path, name):
    model = {"onnx": save(tmp_path, onnx_model(name, np.random.default_rng(0)))}
    options = {"precision": KEYS, "samples": 8, "budget": ANY_ERROR, "export": tmp_path / "net.c"}
    if name in REFUSED:
        with pytest.raises(UserError, match=REFUSED[name]):
            nnprec.check(model, **options)
    else:
        assert nnprec.check(model, **options)
        results_of_c(tmp_path, np.zeros((1, 0)), SANITISED)


def test_a_classifier_gives_its_label_and_then_its_probabilities(tmp_path):
    nodes = """
        z = ai.onnx.ml.Scaler<offset=[3000.0, 0.02], scale=[0.0006, 70.0]>(x)
        h = MatMul(z, w) p = Softmax(h) i = ArgMax<axis=1>(p) label = Gather(classes, i)
    """
    weights = {"w": normal(2, 3), "classes": np.array([7, -2, 40])}
    path = save(tmp_path, parse(f"(float[N,2] x) => (label, p) {{ {nodes} }}", **weights))
    x = np.random.default_rng(0).uniform(0, [6000, 0.05], (64, 2)).astype(np.float32)
    options = {"word_lengths": 16, "accumulator_bits": 32, "export": tmp_path / "net.c"}
    assert nnprec.plan(path, data=x, dtype="fixed", budget={"max_abs_error": 1e-3}, **options).plan
    expected = np.hstack([*runtime(path, {"x": x}).values()])
    np.testing.assert_allclose(results_of_c(tmp_path, x, SANITISED), expected, atol=1e-3)


def test_a_convolutional_module(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    first = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU6()
    module = nn.Sequential(*first, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3), nn.GELU())
    module[1].running_var.uniform_(0.3, 2)
    x = normal(32, 2, 4, 4)
    options = {"dtype": "fixed", "budget": {"max_abs_error": 2e-3}, "export": tmp_path / "net.c"}
    assert nnprec.plan(module.eval(), data=x, word_lengths=16, **options).plan
    expected = module(torch.tensor(x)).detach()
    np.testing.assert_allclose(results_of_c(tmp_path, x, SANITISED), expected, atol=2e-3)


def test_a_scalers_constants_may_come_first(tmp_path):
    nodes = "a = Mul(k, x) z = Add(c, a) y = MatMul(z, w)"
    weights = {"w": normal(2, 3), "k": np.float32([0.0003, 40]), "c": np.float32([-1, -0.5])}
    path = save(tmp_path, parse(f"(float[N,2] x) => (y) {{ {nodes} }}", **weights))
    x = np.random.default_rng(0).uniform(0, [6000, 0.05], (64, 2)).astype(np.float32)
    options = {"word_lengths": 16, "accumulator_bits": 32, "export": tmp_path / "net.c"}
    assert nnprec.plan(path, data=x, dtype="fixed", budget={"max_abs_error": 1e-3}, **options).plan
    (expected,) = runtime(path, {"x": x}).values()
    np.testing.assert_allclose(results_of_c(tmp_path, x), expected, atol=1e-3)


def test_one_input_cannot_have_two_offsets(tmp_path):
    nodes = "a = Gather<axis=1>(x, i) z = Add(a, c) y = MatMul(z, w)"
    weights = {"w": normal(3, 2), "i": np.array([0, 0, 2]), "c": np.float32([1, 2, 3])}
    path = save(tmp_path, parse(f"(float[N,3] x) => (y) {{ {nodes} }}", **weights))
    x = normal(64, 3)
    options = {"dtype": "fixed", "budget": {"max_abs_error": 0.01}, "export": tmp_path / "net.c"}
    with pytest.raises(UserError, match="copies of one input"):
        nnprec.plan(path, data=x, **options)
    assert nnprec.plan(path, data=x, set="layers.input.storage=q4.12", **options).plan
    (expected,) = runtime(path, {"x": x}).values()
    np.testing.assert_allclose(results_of_c(tmp_path, x), expected, atol=0.01)


def test_flash_counts_tables_of_places(tmp_path):
    nodes = "a = Gather<axis=1>(x, i) y = MatMul(a, w)"
    weights = {"w": normal(5, 2), "i": np.array([6, 0, 1, 5, 3])}
    path = save(tmp_path, parse(f"(float[N,7] x) => (y) {{ {nodes} }}", **weights))
    x, export = normal(8, 7), tmp_path / "net.c"
    verdict = nnprec.check(path, data=x, dtype="q6.10", budget=ANY_ERROR, export=export)
    arrays = re.findall(r"static const u?int(\d+)_t (\w+)\[(\d+)\]", export.read_text())
    assert any("places" in name for _, name, _ in arrays)
    assert verdict.firmware.flash_bytes == sum(int(bits) // 8 * int(n) for bits, _, n in arrays)
    (expected,) = runtime(path, {"x": x}).values()
    np.testing.assert_allclose(results_of_c(tmp_path, x), expected, atol=0.02)


def test_the_header_names_each_row_of_a_batch_and_promises_nothing_of_a_label(tmp_path):
    nodes = "y = MatMul(x, w) label = ArgMax<axis=1>(y)"
    path = save(tmp_path, parse(f"(float[2,2] x) => (label, y) {{ {nodes} }}", w=normal(2, 3)))
    model = {"onnx": path, "input": {"columns": ["rpm", "amps"], "range": [[0, 6], [-1, 1]]}}
    assert nnprec.check(model, dtype="q6.10", budget=ANY_ERROR, export=tmp_path / "net.c")
    header = (tmp_path / "net.h").read_text()
    assert re.findall(r"input\[\d\]  (\w+)", header) == ["rpm", "amps", "rpm", "amps"]
    assert "leaves out the integers in label" in header.replace("\n * ", " ")
