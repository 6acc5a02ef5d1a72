"""`exported` holds each file against ONNX's checker, and against the simulation bit for bit."""

from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from nnprec.errors import UserError
from nnprec.frontends.onnx.export import draft, export_mixed
from nnprec.precision.keys import Precision
from tests.frontends.onnx.building import layer_names, load, normal, parse, runtime, save
from tests.frontends.onnx.exporting import exported, random_dtypes, simulated

MLP = """(float[N,8] x) => (float[N,40] y) {
    h = Gemm(x, w, b)  a = Tanh(h)  g = MatMul(a, v)  s = Add(g, a)  y = Softmax(s) }"""
MLP_WEIGHTS = {"w": normal(8, 40) / 3, "b": normal(40), "v": normal(40, 40) / 6}

# Each has its text, its opset, its weights and the shape of x.
MODELS = {
    "mlp": (MLP, 18, MLP_WEIGHTS, (4, 8)),
    "old opset": (MLP, 11, MLP_WEIGHTS, (4, 8)),
    "images": (
        """(float[N,2,6,6] x) => (float[N,3,4,4] y) {
        scales = Constant<value_floats = [1.0, 1.0, 1.334, 1.334]>()
        c = Conv(x, w)  p = MaxPool<kernel_shape = [2, 2]>(c)
        y = Resize<mode = "linear">(p, , scales) }""",
        17,
        {"w": normal(3, 2, 3, 3)},
        (2, 2, 6, 6),
    ),
    "a constant that also sets a shape": (
        """(float[N,10] x) => (float[N,6] y) {
        width = Shape<start = 1>(x)  real = Cast<to = 1>(width)  part = Mul(real, share)
        stop = Cast<to = 7>(part)  zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()  cut = Slice(x, zero, stop, one)
        y = Div(cut, part) }""",
        18,
        {"share": np.float32(0.69999)},
        (3, 10),
    ),
    "types in attributes": (
        """(float[N,4] x) => (float[N,4] y, int64[N,1] best) {
        shape = Shape(x)  fill = ConstantOfShape<value = float[1] {0.1}>(shape)
        zero = Constant<value_float = 0.0>()  four = Constant<value_float = 1.2>()
        step = Constant<value_float = 0.3>()  ramp = Range(zero, four, step)
        big = Greater(x, fill)  gate = CastLike(big, x)  wide = Cast<to = 11>(x)
        back = Cast<to = 1>(wide)  y = Sum(back, gate, fill, ramp)  best = ArgMax<axis = 1>(y) }""",
        18,
        {},
        (3, 4),
    ),
    "shared weights and outputs": (
        """(float[N,4] x) => (float[N,4] h, float[N,4] y, float[4,4] w, float[N,1] mean) {
        same = Identity(w)  h = MatMul(x, same)  g = MatMul(h, w)  unused = Exp(g)
        y, mean = LayerNormalization(g, scale) }""",
        18,
        {"w": normal(4, 4), "scale": normal(4)},
        (3, 4),
    ),
    "quantised": (
        """(float[N,4] x) => (float[N,4] y) {
        q = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(codes, scale)  y = MatMul(a, w) }""",
        21,
        {"scale": np.float32(1e-4), "zero": np.int16(3), "codes": np.eye(4, dtype=np.int8) * 77},
        (3, 4),
    ),
    "scikit-learn": (
        """(float[N,2] x) => (float[N,1] y) {
        s = ai.onnx.ml.Scaler<offset = [0.1, 0.2], scale = [0.3, 0.7]>(x)  r = Relu(s)
        y = ai.onnx.ml.LinearRegressor<coefficients = [0.123, 0.456], intercepts = [0.7]>(r) }""",
        18,
        {},
        (5, 2),
    ),
    "guarded squeeze": (
        """(float[N,1,3] x) => (float[N,3] y) {
        e = Exp(x)  n = Shape<start = 1, end = 2>(e)  single = Equal(n, one)
        s = If(single) <then_branch = a () => (float[N,3] t) {
                axes = Constant<value = int64[1] {1}>()  t = Squeeze(e, axes) },
            else_branch = b () => (float[N,1,3] f) { f = Identity(e) }>
        y = Sin(s) }""",
        18,
        {"one": np.array([1])},
        (2, 1, 3),
    ),
    "batch axis moved": (
        """(float[N,3,4] x) => (float[N,3,4] y) {
        t = Transpose<perm = [1, 0, 2]>(x)  m = MatMul(t, w)
        y = Transpose<perm = [1, 0, 2]>(m) }""",
        18,
        {"w": normal(4, 4)},
        (2, 3, 4),
    ),
}


def example(folder, name):
    text, opset, weights, shape = MODELS[name]
    return save(folder, parse(text, opset, **weights)), {"x": normal(*shape)}


def uniform(source, data, dtype):
    return dict.fromkeys(layer_names(load(source, data)), dtype)


def operators(graph):
    return Counter(node.op_type for node in graph.node)


@pytest.mark.parametrize("name", MODELS)
def test_random_mixes_compute_what_is_simulated(tmp_path, name):
    source, data = example(tmp_path, name)
    model, target = load(source, data), tmp_path / "mixed.onnx"
    for seed, choices in enumerate([["float16"], *[["float32", "float16"]] * 3]):
        graph = exported(source, target, data, random_dtypes(model, choices, seed))
        read = {name for node in graph.node for name in node.input} | {y.name for y in graph.output}
        assert {tensor.name for tensor in graph.initializer} <= read | {"one"}
        assert runtime(target, data).keys() == runtime(source, data).keys()
    for seed in range(4):
        dtypes = random_dtypes(model, ["float32", "float16", "bfloat16"], seed)
        exported(source, target, data, dtypes, clamp=seed % 2 == 1)


def test_onnx_reference_keeps_the_simulated_digits(tmp_path):
    source, data = save(tmp_path, parse(MLP, **MLP_WEIGHTS)), {"x": normal(64, 8)}
    model, target = load(source, data), tmp_path / "mixed.onnx"
    dtypes = uniform(source, data, "float16") | {"y": "float32", "a": "float32"}
    export_mixed(source, dtypes, target)
    exact, (real,) = runtime(source, data)["y"], ReferenceEvaluator(str(target)).run(None, data)
    ours = simulated(model, Precision({}, {k: {"dtype": v} for k, v in dtypes.items()}))["y"][:, 0]
    assert np.linalg.norm(real - exact) == pytest.approx(np.linalg.norm(ours - exact), rel=0.2)


def test_casts_stand_only_where_the_dtype_changes_and_are_shared(tmp_path):
    source, data = example(tmp_path, "mlp")
    target = tmp_path / "mixed.onnx"
    assert "Cast" not in operators(exported(source, target, data, uniform(source, data, "float32")))
    half = uniform(source, data, "float16")
    graph = exported(source, target, data, half)
    assert operators(graph)["Cast"] == 2
    assert [tensor.data_type for tensor in graph.initializer] == [TensorProto.FLOAT16] * 3
    assert operators(exported(source, target, data, half | {"a": "float32"}))["Cast"] == 4


def test_a_weight_is_rounded_once(tmp_path):
    above_a_tie = np.array([1 + 2**-8 + 2**-40])
    text = "(double[N,1] x) => (double[N,1] y) { y = Mul(x, w) }"
    source, data = save(tmp_path, parse(text, w=above_a_tie)), {"x": np.ones((1, 1))}
    graph = exported(source, tmp_path / "mixed.onnx", data, {"input": "float64", "y": "bfloat16"})
    assert numpy_helper.to_array(graph.initializer[0]) == ml_dtypes.bfloat16(1 + 2**-7)


@pytest.mark.parametrize(("clamp", "expected"), [(False, -np.inf), (True, -65504)])
def test_stored_and_computed_constants_can_be_clamped(tmp_path, clamp, expected):
    text = """(float[N,1] x) => (float[N,1] y, float[N,1] z) {
        y = Add(x, stored)  computed = Mul(large, small)  z = Add(x, computed) }"""
    weights = {"stored": np.float32(-1e9), "large": np.float32(1e3), "small": np.float32(-1e3)}
    source, data = save(tmp_path, parse(text, **weights)), {"x": np.zeros((1, 1), np.float32)}
    exported(source, tmp_path / "mixed.onnx", data, uniform(source, data, "float16"), clamp)
    with np.errstate(over="ignore"):
        assert ReferenceEvaluator(str(tmp_path / "mixed.onnx")).run(None, data) == [expected] * 2


@pytest.mark.parametrize("limit", [draft.MAX_INLINE_BYTES, 100])
def test_weights_go_to_a_second_file_only_past_the_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(draft, "MAX_INLINE_BYTES", limit)
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    source, data = save(tmp_path, parse(MLP, **MLP_WEIGHTS), **options), {"x": normal(4, 8)}
    target = tmp_path / "elsewhere" / "mixed.onnx"
    target.parent.mkdir()
    exported(source, target, data, uniform(source, data, "float16"))
    np.testing.assert_allclose(runtime(target, data)["y"], runtime(source, data)["y"], atol=1e-3)
    assert len([*target.parent.iterdir()]) == (2 if limit == 100 else 1)


@pytest.mark.parametrize("name", ["net.onnx", "net.data", "inputs.npz"])
def test_no_input_is_overwritten(tmp_path, name):
    options = {"save_as_external_data": True, "location": "net.data"}
    source = save(tmp_path, parse(MLP, **MLP_WEIGHTS), **options)
    (tmp_path / "inputs.npz").write_bytes(b"inputs")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    dtypes = uniform(source, None, "float16")
    with pytest.raises(UserError, match="is an input"):
        export_mixed(source, dtypes, tmp_path / name, [tmp_path / "inputs.npz"])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("body", "dtype", "cause"),
    [
        ("y = Relu(x)", "int8", "cannot be exported in int8"),
        ("y = ai.onnx.ml.Normalizer(x)", "float64", "no Normalizer in float64"),
        ("q = Cast<to = 17>(x)  y = Cast<to = 1>(q)", "float16", "'q' rounds to float8_e4m3fn"),
    ],
)
def test_what_onnx_cannot_express_is_refused(tmp_path, body, dtype, cause):
    source = save(tmp_path, parse(f"(float[N,2] x) => (float[N,2] y) {{ {body} }}", 19))
    with pytest.raises(UserError, match=cause):
        export_mixed(source, uniform(source, None, dtype), tmp_path / "mixed.onnx")
    assert not (tmp_path / "mixed.onnx").exists()


def test_bfloat16_raises_an_old_opset(tmp_path):
    source, data = example(tmp_path, "old opset")
    graph = exported(source, tmp_path / "mixed.onnx", data, uniform(source, data, "bfloat16"))
    assert onnx.load(tmp_path / "mixed.onnx").opset_import[0].version == 13
    assert operators(graph)["Cast"] == 2
