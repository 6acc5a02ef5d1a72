"""What becomes a layer, what it is called, and what is rounded."""

import numpy as np
import pytest
from onnx import helper

from nnprec.config.input import InputConfig
from nnprec.frontends.onnx import load_onnx
from nnprec.frontends.onnx.reading import layer_names as unique_names
from nnprec.frontends.onnx.reading import module_path
from nnprec.graph.noise import Noise
from nnprec.report.assumptions import in_words
from tests.frontends.onnx.building import (
    agreeing,
    layer_names,
    load,
    normal,
    parse,
    reference,
    save,
)


def test_shape_arithmetic_aliases_and_dead_nodes_leave_no_layer(tmp_path):
    text = """(float[N,10] x) => (float[N,7] y) {
        width = Shape<start=1>(x)
        real = Cast<to=1>(width)
        part = Constant<value_float=0.7>()
        scaled = Mul(real, part)
        whole = Floor(scaled)
        end = Cast<to=7>(whole)
        cut = Slice(x, zero, end, one)
        alias = Identity(w)
        y = Add(cut, alias)
        unused = NonZero(x)
    }"""
    model = agreeing(tmp_path, parse(text, zero=[0], one=[1], w=normal(7)), x=normal(3, 10))
    assert layer_names(model) == ["input", "cut", "y"]


def test_a_constant_table_is_simulated(tmp_path):
    text = """(float[N,5] x) => (float[N,5] y) {
        steps = Range(start, limit, delta)
        angles = Cast<to=1>(steps)
        table = Sin(angles)
        y = Mul(x, table)
    }"""
    model = agreeing(tmp_path, parse(text, start=1000, limit=1005, delta=1), x=normal(2, 5))
    assert layer_names(model) == ["input", "angles", "table", "y"]
    assert all(len(layer.results) == 1 for layer in model.graph.layers)


def test_a_constant_with_an_operator_that_we_lack_is_folded_and_named(tmp_path):
    text = "(float[N,3] x) => (float[N,3] y) { d = Det(w) y = Mul(x, d) }"
    model = agreeing(tmp_path, parse(text, w=normal(2, 2)), x=normal(2, 3))
    assert layer_names(model) == ["input", "y"]
    assert "Det" in model.assumptions[-1]


def test_every_floating_point_output_is_a_layer_result(tmp_path):
    text = "(float[N,3] x) => (float[N,3] x, float[3] w, float[N,3] y) { y = Identity(x) }"
    graph = load(save(tmp_path, parse(text, w=normal(3)))).graph
    assert set(graph.outputs.values()) == {i for layer in graph.layers for i in layer.results}


def test_names_are_unique():
    nodes = [helper.make_node("Relu", [], ["out"], name) for name in ("a", "a", "a_2", "", "input")]
    assert unique_names(nodes) == ["a", "a_3", "a_2", "out", "input_2"]


@pytest.mark.parametrize(
    ("name", "scopes", "module"),
    [
        ("/layer2/layer2.0/downsample/downsample.0/Conv", None, "layer2.0.downsample.0"),
        ("/encoder/layer.0/attention/self/MatMul_1", None, "encoder.layer.0.attention.self"),
        ("Relu_3", None, ""),
        ("node_linear", "['', 'block', 'block.fc', 'linear']", "block.fc"),
        ("node_add", "['', 'add']", ""),
    ],
)
def test_modules(name, scopes, module):
    node = helper.make_node("Relu", [], [], name)
    if scopes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert module_path(node) == module


def test_layers_declare_the_types_of_the_file(tmp_path):
    text = """(float[N,3] x) => (double[N,3] y) {
        half = Cast<to=10>(x)
        product = Mul(half, w)
        positive = Greater(product, w)
        chosen = Where(positive, product, w)
        byte = Cast<to=17>(chosen)
        y = Cast<to=11>(byte)
    }"""
    graph = load(save(tmp_path, parse(text, 19, w=np.float16([1, 2, 3])))).graph
    declared = [layer.declared.name for layer in graph.layers[1:]]
    assert declared == [*["float16"] * 4, "float8_e4m3fn", "float64"]
    assert graph.nodes[graph.layers[0].results[0]].attrs["declared"].name == "float32"


@pytest.mark.parametrize(("exponent", "steps"), [(2, {"mul"}), (0.5, {"sqrt"}), (1.5, {"pow"})])
def test_simple_powers_do_not_call_pow(tmp_path, exponent, steps):
    proto = parse("(float[N,3] x) => (float[N,3] y) { y = Pow(x, p) }", p=np.float32(exponent))
    graph = agreeing(tmp_path, proto, x=abs(normal(2, 3))).graph
    assert {node.op for node in graph.nodes} - {"input", "cast", "constant", "reshape"} == steps


def test_a_classifier_with_text_labels_and_a_zip_map(tmp_path):
    text = """(float[N,2] x) => (string[N] label, seq(map(string, float)) scores) {
        p = Softmax(x)
        best = ArgMax<axis=1>(p)
        label = ai.onnx.ml.ArrayFeatureExtractor(classes, best)
        scores = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(p)
    }"""
    model = load(
        save(tmp_path, parse(text, classes=np.array(["no", "yes"], object))), np.zeros((1, 2))
    )
    assert {name: y.ravel().tolist() for name, y in reference(model).items()} == {
        "scores": [0.5] * 2
    }
    assert "'label' is text" in model.assumptions[-1]


def test_local_functions_are_inlined(tmp_path):
    text = """(float[N,3] x) => (float[N,3] y) { y = local.Square(x) }
        <domain: "local", opset_import: ["" : 18]> Square (a) => (b) { b = Mul(a, a) }"""
    agreeing(tmp_path, parse(text), x=normal(2, 3))


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(
    ("opset", "squeeze"),
    [(11, "p = Squeeze<axes=[1]>(x)"), (17, "a = Constant<value=int64[1]{1}>() p = Squeeze(x, a)")],
)
def test_the_exporters_conditional_squeeze(tmp_path, length, opset, squeeze):
    text = f"""(float[N,L,2] x) => (float[] y) {{
        shape = Shape(x)
        n = Gather(shape, one)
        single = Equal(n, one)
        z = If(single) <then_branch = yes () => (float[] p) {{ {squeeze} }},
                        else_branch = no () => (float[] q) {{ q = Identity(x) }}>
        y = Softmax<axis=1>(z)
    }}"""
    model = agreeing(tmp_path, parse(text, opset, one=[1]), x=normal(2, length, 2))
    assert [layer.type for layer in model.graph.layers] == ["input", "Squeeze", "Softmax"]


def test_external_data_is_read_and_listed(tmp_path):
    proto = parse("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    path = save(tmp_path, proto, save_as_external_data=True, size_threshold=0, location="net.data")
    model, files = load_onnx(path, InputConfig(data=np.eye(4)), 0)
    assert files == [path, tmp_path / "net.data"]
    np.testing.assert_array_equal(reference(model)["y"].reshape(4, 4), normal(4, 4))


def test_drawn_indices_are_in_range_and_announced(tmp_path):
    text = """(int64[N,5] ids, float[N,5,2] x) => (float[N,5,2] y) {
        narrow = Cast<to=6>(ids)
        rows = Gather(table, narrow)
        y = Add(rows, x)
    }"""
    model = load(save(tmp_path, parse(text, table=normal(7, 2))), noise={"std": 0.5})
    assert set(model.samples.read(0, 256)["ids"].flat) == set(range(7))
    assert "random indices below 7" in in_words(model.assumptions[0])
    assert [n.attrs["noise"] for n in model.graph.nodes if n.op == "noise"] == [Noise(0.5)]
