"""A constant at the edge of the file's type becomes the edge of the simulated format."""

import ml_dtypes
import numpy as np
import pytest

from nnprec.precision.keys import Precision
from nnprec.precision.rules import Round
from nnprec.precision.table import build_table
from tests.frontends.onnx.building import load, normal, parse, reference, save
from tests.frontends.onnx.exporting import exported, simulated

LOWEST = np.finfo(np.float32).min
X = np.float32([[-1, -1, -1]])
TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
SPELLINGS = {
    "initializer": (18, "y = Min(x, lowest)"),
    "constant": (18, "c = Constant<value_float=-3.4028235e38>() y = Min(x, c)"),
    "filling": (18, "c = ConstantOfShape<value=float[1]{-3.4028235e38}>(three) y = Min(x, c)"),
    "moved": (18, "c = Expand(lowest, three) y = Min(x, c)"),
    "looked up": (18, "i = Cast<to=7>(x) y = Gather(table, i)"),
    "attribute": (10, "y = Pad<pads=[0,3,0,-3], value=-3.4028235e38>(x)"),
}


def spelt(folder, spelling):
    opset, body = SPELLINGS[spelling]
    weights = {"lowest": LOWEST, "three": [3], "table": np.float32([0, LOWEST])}
    return save(folder, parse(f"(float[N,3] x) => (float[N,3] y) {{ {body} }}", opset, **weights))


def in_dtype(model, dtype):
    return simulated(model, Precision({"dtype": dtype}))["y"].ravel().tolist()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_lowest_constant_is_each_formats_own(tmp_path, spelling):
    model = load(spelt(tmp_path, spelling), X)
    for name, dtype in TYPES.items():
        assert in_dtype(model, name) == [float(ml_dtypes.finfo(dtype).min)] * 3
    assert in_dtype(model, "float64") == reference(model)["y"].ravel().tolist() == [LOWEST] * 3


# bfloat16 needs opset 13, to which ONNX cannot convert an old Pad of any type but float32.
@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [(name, "float16") for name in SPELLINGS]
    + [(name, "bfloat16") for name, (opset, _) in SPELLINGS.items() if opset > 10],
)
def test_an_export_writes_what_was_simulated(tmp_path, spelling, dtype):
    source = spelt(tmp_path, spelling)
    dtypes = {layer.name: dtype for layer in load(source, X).graph.layers}
    exported(source, tmp_path / "mixed.onnx", X, dtypes)
    written = in_dtype(load(tmp_path / "mixed.onnx", X), "declared")
    assert written == [float(ml_dtypes.finfo(TYPES[dtype]).min)] * 3


def test_other_values_of_the_tensor_still_overflow(tmp_path):
    w = np.float32([LOWEST, -LOWEST, -1e9, np.nextafter(LOWEST, 0), -np.inf, 2])
    path = save(tmp_path, parse("(float[N,1] x) => (float[N,6] y) { y = Mul(x, w) }", w=w))
    model = load(path, np.ones((1, 1)))
    assert in_dtype(model, "float16") == [-65504, 65504, -np.inf, -np.inf, -np.inf, 2]
    for dtype, wanted in (("float16", [-LOWEST]), ("float32", [])):
        rules = build_table(model.graph, Precision({"dtype": dtype})).rules.values()
        assert [x.extreme for x in rules if isinstance(x, Round) and x.extreme] == wanted


def test_the_files_type_decides(tmp_path):
    for onnx_type, dtype, wanted in (("float16", np.float16, -448), ("float", np.float32, np.nan)):
        text = f"({onnx_type}[N,3] x) => ({onnx_type}[N,3] y) {{ y = Min(x, w) }}"
        model = load(save(tmp_path, parse(text, w=dtype(-65504))), X)
        np.testing.assert_array_equal(in_dtype(model, "float8_e4m3fn"), [wanted] * 3)
        assert in_dtype(model, "bfloat16") == [-65536] * 3


def test_a_file_that_narrows_the_constant_itself_overflows_as_declared(tmp_path):
    text = "(float16[N,3] x) => (float16[N,3] y) { c = Cast<to=10>(w) y = Add(x, c) }"
    model = load(save(tmp_path, parse(text, w=LOWEST)), normal(1, 3))
    assert in_dtype(model, "declared") == [-np.inf] * 3
