"""If, Loop and Scan, unrolled, against ONNX Runtime."""

import time

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from nnprec.frontends.onnx.reading import tensor_nodes
from nnprec.report.assumptions import in_words
from tests.frontends.onnx.building import agreeing, layer_names, load, normal, parse, save

X = normal(4, 3)
STORED = {"w": normal(3, 3), "one": 1, "two": 2, "zero": 0, "yes": True, "half": np.float32(0.5)}


def loop(steps, count="two", outputs="y", results="again, next"):
    return f"""{outputs} = Loop({count}, yes, x) <body = step (int64 i, bool go, float[N,3] h)
        => ({results}) {{ {steps} }}>"""


def model(nodes, outputs="float[N,3] y", **stored):
    return parse(f"(float[N,3] x) => ({outputs}) {{ {nodes} }}", **STORED, **stored)


GO_ON = "again = Identity(go)"
DENSE = f"{GO_ON}  m = MatMul(h, w)  next = Tanh(m)"


def test_a_loop_has_layers_for_each_iteration(tmp_path):
    nodes = loop(DENSE, outputs="y, all", results="again, next, m")
    loaded = agreeing(tmp_path, model(nodes, "float[N,3] y, float[2,N,3] all"), x=X[:1])
    assert layer_names(loaded)[1:] == [
        "y/0/m",
        "y/0/next",
        "y/1/m",
        "y/1/next",
        "y/output_0",
        "y/output_1",
    ]
    found = tensor_nodes(tmp_path / "net.onnx", loaded.graph)
    assert {name: found[name] for name in ("y", "all")} == loaded.graph.outputs
    assert not any("onnx.reference" in in_words(note) for note in loaded.assumptions)


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [
        (loop(DENSE), 1),
        (loop(DENSE, "zero"), 1),
        (loop("again = Less(i, two)  next = Mul(h, half)", "huge"), 1),
        (loop("again = Less(i, two)  next = Mul(h, half)", '""'), 1),
        ("s = Shape(x)  n = Gather(s, one)" + loop(DENSE, "n"), 1),
        (
            "s = Shape(x)  n = Gather(s, zero)" + loop(DENSE, "n"),
            4,
        ),  # as often as there are samples
        (loop(f"{GO_ON}  c = Constant<value_float = 0.3>()  next = Add(h, c)"), 1),
        (
            loop(
                f"""{GO_ON}  first = Equal(i, zero)
                next = If(first) <then_branch = a () => (float[N,3] t) {{ t = Add(h, x) }},
                    else_branch = b () => (float[N,3] t) {{
                        t = Loop(two, yes, h) <body = inner (int64 j, bool g, float[N,3] u)
                            => (bool g, float[N,3] v) {{ v = MatMul(u, w) }}> }}>"""
            ),
            1,
        ),
        (
            """shape = If(yes) <then_branch = a () => (int64[2] t) { t = Shape(x) },
                else_branch = b () => (int64[2] t) { n = NonZero(x)  t = Shape(n) }>
            y = Reshape(x, shape)""",
            1,
        ),
        (
            loop(f"""{GO_ON}  last = Constant<value_ints = [2]>()  u = Unsqueeze(h, last)
                s = Squeeze(u)  t = Transpose<perm = [1, 0]>(s)  next = Transpose(t)"""),
            1,
        ),
    ],
)
def test_counts_conditions_and_nesting(tmp_path, nodes, rows):
    loaded = agreeing(tmp_path, model(nodes, huge=2**63 - 1), x=X)
    assert loaded.graph.rows == rows
    assert len(set(layer_names(loaded))) == len(loaded.graph.layers)


def scan(attributes):
    return f"""(float[N,5,3] x, float[N,3] first) => (float[N,3] last, float[N,?,?] all) {{
        last, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], {attributes},
            body = step (float[N,3] h, float[N,3] item) => (float[N,3] next, float[N,3] out) {{
                m = MatMul(h, w)  next = Add(m, item)  out = Sin(next) }}> }}"""


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_output_axes = [1]",
        "scan_output_axes = [-1], scan_input_directions = [1]",
        "scan_output_axes = [1], scan_output_directions = [1]",
    ],
)
def test_a_scan_has_axes_and_directions(tmp_path, attributes):
    loaded = agreeing(tmp_path, parse(scan(attributes), w=STORED["w"]), x=normal(4, 5, 3), first=X)
    assert loaded.graph.rows == 1


@pytest.mark.parametrize(
    ("nodes", "cause", "advice"),
    [
        (
            loop("m = ReduceMax<keepdims = 0>(h)  again = Less(half, m)  next = Mul(h, half)"),
            "Loop with data-dependent condition at 'y'",
            "fix the number of steps",
        ),
        (
            loop(DENSE, outputs="z") + "n = NonZero(z)  y = Cast<to = 1>(n)",
            r"NonZero \(data-dependent shape\) at 'n'",
            "extract_model",
        ),
        (loop(f"{GO_ON}  next = RandomNormalLike(h)"), "RandomNormalLike at 'y/0/next'", "noise"),
        (
            loop(f"{GO_ON}  q = QuantizeLinear(h, half)  next = DequantizeLinear(q, half)"),
            "Loop with quantised nodes",
            "export its body",
        ),
        ("s = SplitToSequence(x)  y = SequenceAt(s, one)", "SequenceAt at 'y'", "tracing"),
        ("y = com.microsoft.BiasSoftmax(x, x)", "BiasSoftmax at 'y'", "before optimising"),
        ("y = Det(x)", "Det at 'y'", "PyTorch module itself"),
    ],
)
def test_what_is_refused_says_what_to_try(tmp_path, nodes, cause, advice):
    with pytest.raises(UserError, match=cause) as caught:
        load(save(tmp_path, model(nodes)), {"x": X})
    assert advice in caught.value.hint


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (loop(DENSE, "huge"), "more than 10,000 nodes"),
        (loop(DENSE, '""'), "more than 10,000 nodes"),
        (loop(f"{GO_ON}  next = Add(h, nothing)"), "reads 'nothing'"),
        (loop(f"{GO_ON}  next = MatMul(w, h)"), "node 'y/0/next' .MatMul.: cannot multiply"),
        (loop(DENSE, "zero", "z, y", "again, next, m"), "no iteration or branch gives its output"),
        (loop(DENSE, "two, yes"), "do not fit the 3 of its body"),
        ("y = If(yes)", "_branch' is missing"),
    ],
)
def test_loops_that_cannot_be_unrolled_are_refused_quickly(tmp_path, nodes, cause):
    path, start = save(tmp_path, model(nodes, huge=2**63 - 1)), time.process_time()
    with pytest.raises(UserError, match=cause):
        load(path, {"x": X})
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [(loop(DENSE), "'y' .Loop.: it is unrolled"), ("y = com.microsoft.Gelu(x)", "no standard")],
)
def test_a_plan_that_cannot_be_exported_is_refused(tmp_path, nodes, cause):
    with pytest.raises(UserError, match=cause):  # before planning, which would find no plan
        nnprec.plan(save(tmp_path, model(nodes)), min_digits=12, export=tmp_path / "mixed.onnx")
