import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.frontends.shared import batching
from tests.frontends.onnx.building import agreeing, load, normal, parse, reference, save

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "four": [4],
    "flip": [4, -1],
    "rows": [-1, 4],
    "pairs": [-1, 2],
}
BATCH = "s = Shape<end=1>(x)"


def on_rows(body):
    text = f"(float[N,4] x) => (float[] y) {{ {body} }}"
    return parse(text, w=normal(4, 4), table=normal(9, 4), **CONSTANTS)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "m = ReduceMean(x, zero) y = Sub(x, m)",
        "m = ReduceMax(x) y = Div(x, m)",
        "y = ReduceSum(x, zero)",
        "y = Gemm<transB=1>(x, x)",
        "y = Gemm<transA=1>(x, x)",
        "y = CumSum(x, zero)",
        "r = Reshape(x, flip) y = MatMul(w, r)",
        "first = Slice(x, zero, one) y = Add(x, first)",
        "y = Slice(x, zero, one)",
        "m = ReduceMax(x) c = Greater(m, w) d = Slice(c, zero, one) n = Neg(x) y = Where(d, x, n)",
        f"{BATCH} n = Cast<to=1>(s) y = Div(x, n)",
        f"{BATCH} places = Slice(table, zero, s) y = Add(x, places)",
    ],
)
def test_a_model_that_mixes_samples_takes_them_all_at_once(tmp_path, body):
    model = agreeing(tmp_path, on_rows(body), x=normal(5, 4))
    assert model.graph.rows == 5
    assert "mixes its samples" in model.assumptions[-1]


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "t = Transpose(x) p = Softmax<axis=0>(t) y = Transpose(p)",
        "r = Reshape(x, pairs) p = Softmax(r) y = Reshape(p, rows)",
        "s = Shape(x) ones = ConstantOfShape<value=float[1]{1}>(s) y = Add(x, ones)",
        "i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)",
    ],
)
def test_independent_samples_go_one_by_one(tmp_path, body):
    assert agreeing(tmp_path, on_rows(body), x=normal(5, 4)).graph.rows == 1


@pytest.mark.parametrize("shape", [(1, 3, 3), (3, 3)])
@pytest.mark.parametrize("last", ["Softmax<axis=1>(s)", "Gather<axis=1>(s, zero)"])
def test_a_squeeze_of_every_axis_keeps_the_batch(tmp_path, shape, last):
    sizes = ",".join(map(str, shape))
    proto = parse(f"(float[N,{sizes}] x) => (float[] y) {{ s = Squeeze(x) y = {last} }}", zero=[0])
    assert agreeing(tmp_path, proto, x=normal(5, *shape)).graph.rows == 1


def test_mixing_is_seen_even_if_the_first_samples_hide_it(tmp_path):
    x = np.ones((40, 4), np.float32)
    x[-1] = 7
    agreeing(tmp_path, on_rows("m = ReduceMax(x) y = Div(x, m)"), x=x)


def test_too_many_mixed_samples_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "MAX_MIXED_VALUES", 100)
    with pytest.raises(UserError, match="mixes its samples, and 256 are too many"):
        load(save(tmp_path, on_rows("y = Softmax<axis=0>(x)")))


def test_a_batch_of_one_left_inside_a_dynamic_model(tmp_path):
    proto = parse("(float[N,4] x) => (float[] y) { y = Reshape(x, shape) }", shape=[1, 2, 2])
    model = load(save(tmp_path, proto), normal(5, 4))
    np.testing.assert_array_equal(reference(model)["y"].reshape(5, 4), normal(5, 4))


def test_a_fixed_batch_is_filled_up(tmp_path):
    proto = parse("(float[3,4] x) => (float[3,4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    model = load(save(tmp_path, proto), normal(7, 4))
    assert (model.graph.rows, model.evaluations) == (3, 3)
    assert "fills 2 place" in model.assumptions[-1]
    expected = normal(7, 4).astype(float) @ normal(4, 4)
    np.testing.assert_allclose(reference(model)["y"].reshape(9, 4)[:7], expected)


def test_inputs_without_a_batch_axis_are_one_sample(tmp_path):
    proto = parse(
        "(float[2,3] a, float[3,4] b, float t) => (float[2,4] y) { p = MatMul(a, b) y = Div(p, t) }"
    )
    model = agreeing(tmp_path, proto, a=normal(2, 3), b=normal(3, 4), t=np.array(2, np.float32))
    assert model.samples.count == 1
    assert "no batch axis" in model.assumptions[-1]


def test_open_axes_come_from_the_data_or_the_shape_key(tmp_path):
    path = save(tmp_path, parse("(float[N,L,2] x) => (float[N,L,2] y) { y = Tanh(x) }"))
    assert reference(load(path, normal(3, 5, 2)))["y"].shape == (3, 1, 5, 2)
    assert reference(load(path, shape=[7, 2], samples=4))["y"].shape == (4, 1, 7, 2)
    with pytest.raises(UserError, match="shape of 'x' is not known"):
        load(path)
