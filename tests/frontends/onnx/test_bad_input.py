import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from nnprec.errors import UserError
from tests.frontends.onnx.building import load, normal, parse, reference, save

fuzzing = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def embedding():
    text = """(int64[N,3] ids, float[N,3,2] x) => (float[N,3,2] y) {
        rows = Gather(table, ids)
        y = Add(rows, x)
    }"""
    return parse(text, table=normal(7, 2))


def varied():
    text = """(float[N,2,6,6] x) => (float[N,3] y) {
        c = Conv<pads=[1,1,1,1], strides=[1,1], dilations=[1,1], group=2>(x, w)
        t = ConvTranspose<strides=[2,2], output_padding=[1,1], group=2>(c, w)
        p = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(t)
        r = Resize<mode="linear", antialias=0>(p, , scales)
        e = Pad<mode="reflect">(r, pads)
        a, b = Split<axis=1, num_outputs=2>(e)
        j = Concat<axis=1>(b, a)
        s = Slice(j, start, end, axes)
        k = Transpose<perm=[0,1,3,2]>(s)
        m = ReduceMean<keepdims=1>(k, axes)
        f = Flatten<axis=1>(m)
        n = LayerNormalization<axis=-1, epsilon=0.01>(f, gain)
        g = Gemm<transB=1, alpha=0.5>(n, v)
        i = Gather<axis=1>(g, order)
        y = Softmax<axis=1>(i)
    }"""
    return parse(
        text,
        w=normal(2, 1, 3, 3),
        v=normal(3, 2),
        gain=normal(2),
        scales=np.float32([1, 1, 2, 2]),
        pads=[0, 0, 1, 1] * 2,
        start=[1, 1],
        end=[4, 4],
        axes=[2, 3],
        order=[2, 0, 1],
    )


def refused(match, path, data=None):
    with pytest.raises(UserError, match=match):
        reference(load(path, data))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"layers: [relu]\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
    ],
)
def test_files_that_are_not_models(tmp_path, content, cause):
    (tmp_path / "net.onnx").write_bytes(content)
    refused(cause, tmp_path / "net.onnx")


def test_a_missing_file_and_a_folder(tmp_path):
    refused("no such file", tmp_path / "net.onnx")
    refused("is a directory", tmp_path)


def test_a_file_cut_short_anywhere(tmp_path):
    proto = embedding()
    del proto.opset_import[1:]
    content = proto.SerializeToString()
    for length in range(1, len(content)):
        (tmp_path / "net.onnx").write_bytes(content[:length])
        refused("cut short", tmp_path / "net.onnx")


def test_external_data_that_is_short_linked_missing_or_elsewhere(tmp_path):
    path = save(tmp_path, embedding(), save_as_external_data=True, size_threshold=0, location="w")
    (tmp_path / "w").write_bytes(b"1234")
    refused("cannot read the tensor 'table'", path)
    (tmp_path / "w").rename(tmp_path / "blob")
    refused("'w' is missing", path)
    (tmp_path / "w").symlink_to("blob")
    refused("is a link.*cp -L", path)
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../blob"
    (tmp_path / "inner").mkdir()
    refused("outside the model's folder", save(tmp_path / "inner", proto))


def test_unsupported_operators_are_named_together(tmp_path):
    text = """(float[N,4] x, bool[N] c, int64[N] shape)
        => (float[] a, float[] b, float[] d, float[] y, float[] e) {
        where = NonZero(x)
        a = Cast<to=1>(where)
        b = Reshape(x, shape)
        d = local.Mine(x)
        noise = RandomNormal<shape=[4]>()
        e = local.Mine(noise)
        y = If(c) <then_branch = yes () => (float[] p) { p = Neg(x) },
                   else_branch = no () => (float[] q) { q = Abs(x) }>
    }"""
    with pytest.raises(UserError) as caught:
        load(save(tmp_path, parse(text)))
    assert caught.value.cause == (
        "unsupported operators: If with data-dependent condition at 'y'; NonZero (data-dependent "
        "shape) at 'where'; RandomNormal at 'noise'; Reshape with data-dependent 'shape' at 'b'; "
        "local.Mine at 'd' and 1 more"
    )
    for advice in ("one branch", "a floating-point value", "noise an input", "custom operator"):
        assert caught.value.hint.count(advice) == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = MatMul(x, w)", r"node 'y' \(MatMul\): cannot multiply"),
        ("y = Add(x, nothing)", "reads 'nothing'"),
        ("y = Relu(y)", "reads 'y'"),
        ("z = Relu(x)", "no node provides the output 'y'"),
        ("y = Relu(x) y = Neg(x)", "a second time"),
        ("y = Add(x)", "its input 'b' is missing"),
        ("y = Sum(x, , x)", "its input 'terms' is missing"),
        ("y = Relu(x, x)", "takes 1 at most"),
        ('y = Elu<alpha="1">(x)', "wrong type"),
        ("y = Relu<alpha=1.0>(x)", "'alpha' is unknown"),
        ("y = ArgMax(x)", "no floating-point output"),
        ("y = Gather<axis=1>(x, huge)", "index 100000 is out of range"),
        ("y = ConstantOfShape(huge)", "past the limit"),
        ("y = Tile(x, huge)", "past the limit"),
        ("r = Range(zero, many, one) y = Cast<to=1>(r)", "the limit is"),
    ],
)
def test_faulty_graphs(tmp_path, body, cause):
    constants = {"w": normal(3, 3), "huge": [10**5] * 2, "zero": 0, "one": 1, "many": 10**12}
    proto = parse(f"(float[N,4] x) => (float[] y) {{ {body} }}", **constants)
    refused(cause, save(tmp_path, proto))


def test_a_tensor_that_claims_an_absurd_size(tmp_path):
    proto = embedding()
    proto.graph.initializer[0].dims[0] = 10**15
    refused("cannot read the tensor 'table'", save(tmp_path, proto))


def test_a_future_opset(tmp_path):
    refused("opset 900 is newer", save(tmp_path, parse("(float[1] x) => (float[1] x) {}", 900)))


@pytest.mark.parametrize(("last", "cause"), [("Relu", "more than"), ("local.F0", "themselves")])
def test_functions_that_expand_without_end(tmp_path, last, cause):
    calls = [f"local.F{i}" for i in range(1, 40)] + [last]
    functions = "".join(
        '<domain: "local", opset_import: ["" : 18]> '
        f"F{i} (a) => (c) {{ b = {call}(a) c = {call}(b) }}"
        for i, call in enumerate(calls)
    )
    proto = parse(f"(float[N,3] x) => (float[N,3] y) {{ y = local.F0(x) }} {functions}")
    refused(cause, save(tmp_path, proto))


def test_data_that_does_not_match(tmp_path):
    path, ids, x = save(tmp_path, embedding()), np.zeros((2, 3), int), normal(2, 3, 2)
    refused("no array is named 'ids'", path, {"id": ids, "x": x})
    refused(r"shape is \[2, 3, 5\]", path, {"ids": ids, "x": normal(2, 3, 5)})
    refused("has 7 at.*indices from 0 to 6", path, {"ids": ids + 7, "x": x})
    refused("has -1 at", path, {"ids": ids - 1, "x": x})


@pytest.mark.parametrize(
    "lookup", ["Gather<axis=1>(w, i)", "GatherElements<axis=1>(w, i)", "GatherND(w, i)"]
)
def test_a_computed_index_never_wraps(tmp_path, lookup):
    text = f"(int64[1,2] ids) => (float[] y) {{ i = Add(ids, one) y = {lookup} }}"
    path = save(tmp_path, parse(text, w=normal(3, 3), one=1))
    refused("layer 'y': the index 3 is out of range", path, np.array([[0, 2]]))


def test_the_fuzzed_model_is_sound(folder):
    assert reference(load(save(folder, varied()), samples=2))["y"].sum() == pytest.approx(2)


def runs_or_is_refused(path):
    with contextlib.suppress(UserError):
        model = load(path, samples=2)
        if max(node.size for node in model.graph.nodes) < 10**5:
            for name, y in reference(model).items():
                shape = model.graph.nodes[model.graph.outputs[name]].shape
                assert y.shape[y.ndim - len(shape) :] == shape


@fuzzing
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_fuzzed_bytes(folder, changes):
    content = bytearray(varied().SerializeToString())
    for position, byte in changes:
        content[position % len(content)] = byte
    (folder / "net.onnx").write_bytes(content)
    runs_or_is_refused(folder / "net.onnx")


@fuzzing
@given(
    st.integers(0, 1000),
    st.lists(
        st.integers(-4, 4) | st.sampled_from([2**40, -(2**63), 2**63 - 1]), min_size=1, max_size=8
    ),
)
def test_fuzzed_attributes_and_constants(folder, choice, numbers):
    proto = varied()
    targets = [a for node in proto.graph.node for a in node.attribute if a.type in (a.INT, a.INTS)]
    targets += proto.graph.initializer
    target = targets[choice % len(targets)]
    if isinstance(target, onnx.TensorProto):
        target.CopyFrom(helper.make_tensor(target.name, target.data_type, [len(numbers)], numbers))
    else:
        target.CopyFrom(helper.make_attribute(target.name, numbers if target.ints else numbers[0]))
    runs_or_is_refused(save(folder, proto))
