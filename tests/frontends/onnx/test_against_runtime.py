"""Operator meaning, on attribute combinations that ONNX's own cases leave out."""

import mpmath
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.frontends.onnx.building import agreeing, load, normal, parse, reference, runtime, save

quickly = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def image_model(body, opset=19, **weights):
    return parse(f"(float[N,4,9,8] x) => (float[N,A,B,C] y) {{ {body} }}", opset, **weights)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 21, 24])
def test_attributes_that_became_inputs(folder, opset):
    def axes(operator, since):
        return f"{operator}(h, one)" if opset >= since else f"{operator}<axes=[1]>(h)"

    text = f"""(float[N,4,6] x) => (float[] h, float[] s, float[] m, float[] u) {{
        h = Softmax<axis=1>(x)
        s = {axes("ReduceSum", 13)}
        m = {axes("ReduceMean", 18)}
        u = {axes("Unsqueeze", 13)}
    }}"""
    agreeing(folder, parse(text, opset, one=[1]), x=normal(3, 4, 6))


@quickly
@given(pairs(1, 3), pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(0, 2), st.sampled_from([1, 2, 4]))
def test_conv(folder, kernel, strides, dilations, before, after, group):
    keys = f"strides={strides}, dilations={dilations}, pads={before + after}, group={group}"
    model = image_model(f"y = Conv<{keys}>(x, w, b)", w=normal(8, 4 // group, *kernel), b=normal(8))
    agreeing(folder, model, x=normal(2, 4, 9, 8))


@quickly
@given(pairs(1, 3), pairs(1, 3), pairs(1, 2), pairs(0, 3), pairs(0, 3), st.sampled_from([1, 2, 4]))
def test_conv_transpose(folder, kernel, strides, dilations, before, after, group):
    keys = f"strides={strides}, dilations={dilations}, pads={before + after}, group={group}"
    keys += f", output_padding={[strides[0] - 1, 0]}"
    weights = {"w": normal(4, 2, *kernel), "b": normal(2 * group)}
    model = image_model(f"y = ConvTranspose<{keys}>(x, w, b)", **weights)
    agreeing(folder, model, x=normal(2, 4, 9, 8))


@quickly
@given(
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"]),
    *(pairs(2, 4), pairs(1, 3), pairs(0, 1), st.integers(0, 1)),
)
def test_pooling(folder, pool, kernel, strides, pads, ceil):
    keys = f"kernel_shape={kernel}, strides={strides}, pads={pads * 2}, ceil_mode={ceil}"
    agreeing(folder, image_model(f"y = {pool} {keys}>(x)"), x=normal(2, 4, 9, 8))


@quickly
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["floor", "round_prefer_floor"]),
    st.lists(st.sampled_from([0.5, 0.75, 1.5, 2, 3]), min_size=2, max_size=2),
)
def test_resize(folder, mode, coordinates, nearest, scales):
    assume(mode != "nearest" or coordinates != "align_corners")  # ties fall either way
    keys = (
        f'mode="{mode}", coordinate_transformation_mode="{coordinates}", nearest_mode="{nearest}"'
    )
    model = image_model(f"y = Resize<{keys}>(x, , s)", s=np.float32([1, 1, *scales]))
    agreeing(folder, model, x=normal(2, 4, 9, 8))


@pytest.mark.parametrize(
    "equation",
    [
        "bij,bjk->bik",
        "bij,bkj->bik",
        "b...j,bjk->b...k",
        "bij,bij->b",
        "bii,bjk->bkj",
        "bij,bkl->blijk",
    ],
)
def test_einsum(folder, equation):
    body = f'y = Einsum<equation="{equation}">(a, b)'
    text = f"(float[N,3,3] a, float[N,3,3] b) => (float[] y) {{ {body} }}"
    agreeing(folder, parse(text), a=normal(2, 3, 3), b=normal(2, 3, 3, seed=1))


def test_token_ids_masks_and_positions(folder):
    text = """(int64[N,L] ids, bool[N,L] mask) => (float[N,L,4] y, int64[N,L] label) {
        counts = Cast<to=7>(mask)
        at = CumSum(counts, one)
        words = Gather(table, ids)
        places = Gather(table, at)
        weights = Cast<to=1>(at)
        column = Unsqueeze(weights, last)
        both = Add(words, places)
        y = Mul(both, column)
        label = ArgMax<axis=-1, keepdims=0>(y)
    }"""
    ids = np.arange(15).reshape(3, 5) % 7
    proto = parse(text, table=normal(7, 4), one=1, last=[-1])
    graph = agreeing(folder, proto, ids=ids, mask=ids != 3).graph
    assert graph.rows == 1
    assert graph.nodes[graph.outputs["label"]].integer


def test_integer_division_truncates_and_small_types_wrap(folder):
    text = """(int64[N,4] a, int64[N,4] b) => (float[N,4] y, int64[N,4] m, int8[N,4] small) {
        q = Div(a, b)
        m = Mod(a, b)
        y = Cast<to=1>(q)
        small = Cast<to=3>(a)
    }"""
    agreeing(folder, parse(text), a=np.array([[-7, 7, -300, 200]]), b=np.array([[2, -2, -7, 3]]))


@pytest.mark.parametrize(
    "body",
    [
        "y = Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 4.0]>(x)",
        'y = Normalizer<norm="L1">(x)',
        'y = Normalizer<norm="L2">(x)',
        'y = Normalizer<norm="MAX">(x)',
        "y = OneHotEncoder<cats_int64s=[0, -2, 1]>(x)",
        "y = Imputer<imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=2.0>(x)",
        "y = LinearRegressor<coefficients=[1.0, 2, 3, 4, 5, 6], intercepts=[1.0, 2], targets=2>(x)",
        *(
            "label, y = LinearClassifier<coefficients=[1.0, 2, 3, -4, 5, -6], intercepts=[1.0, 2], "
            f'classlabels_ints=[4, 9], post_transform="{transform}">(x)'
            for transform in ("NONE", "LOGISTIC", "SOFTMAX")
        ),
    ],
)
def test_scikit_learn_operators(folder, body):
    body = body.replace("y = ", "y = ai.onnx.ml.")
    outputs = "float[] y" + ", int64[N] label" * body.startswith("label")
    proto = parse(f"(float[N,3] x) => ({outputs}) {{ {body} }}")
    agreeing(folder, proto, x=np.float32([[1, 2, -3], [0, 0, 0], [-2, -0.5, -1], [2, 0.5, 0]]))


@pytest.mark.parametrize(
    ("operator", "points"),
    [
        ("Sinh", [1e-12, -3, 300]),
        ("Asinh", [1e-12, -0.5, -1e200, 0]),
        ("Acosh", [1 + 1e-12, 1e200]),
        ("Atanh", [1e-12, 1e-12 - 1]),
        ("Asin", [1e-12, 1 - 1e-12, -1]),
        ("Acos", [1 - 1e-12, -1, 0]),
    ],
)
def test_composed_functions_neither_cancel_nor_overflow(folder, operator, points):
    path = save(folder, parse(f"(double[N] x) => (double[N] y) {{ y = {operator}(x) }}"))
    exact = [float(getattr(mpmath, operator.lower())(point)) for point in points]
    np.testing.assert_allclose(reference(load(path, np.array(points)))["y"].ravel(), exact, 1e-15)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("k", "length"), [(1, 8), (2, 16), (3, 8), (8, 8)])
def test_top_k_takes_the_first_of_equal_values_and_nan_as_the_largest(folder, k, length, largest):
    text = f"""(float[N,{length}] x) => (float[N,{k}] y, int64[N,{k}] places) {{
        roots = Sqrt(x)
        y, places = TopK<largest={largest}>(roots, k)
    }}"""
    data = {"x": np.rint(abs(normal(2, length)) * 2)}
    data["x"][0, 3] = -1
    path = save(folder, parse(text, k=[k]))
    with np.errstate(invalid="ignore"):
        ours = reference(load(path, data))
    for name, expected in runtime(path, data).items():
        np.testing.assert_allclose(ours[name].reshape(expected.shape), expected, rtol=1e-6)
