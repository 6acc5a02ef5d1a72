import pytest

from nnprec.errors import UserError
from nnprec.numerics.formats import BFLOAT16, FLOAT16, FLOAT32
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Precision, resolve

FORMAT_KEYS = ("storage", "weights", "operands", "compute", "accumulate")


def formats(keys):
    resolved = resolve(keys).keys()
    return " ".join(resolved[key] for key in FORMAT_KEYS)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"dtype": "FP16"}, "float16 float16 float16 float32 float32"),
        ({"dtype": "float64"}, "float64 float64 float64 float64 float64"),
        ({"dtype": "e9m7"}, "e9m7 e9m7 e9m7 float64 float64"),
        ({"dtype": "q9.16"}, "q9.16 q9.16 exact exact exact"),
        ({"dtype": "q10.16", "compute": "storage"}, "q10.16 q10.16 exact q10.16 exact"),
        ({"dtype": "half", "compute": "storage"}, "float16 float16 float16 float16 float16"),
        ({"dtype": "half", "accumulate": "storage"}, "float16 float16 float16 float32 float16"),
        ({"dtype": "half", "storage": "bf16"}, "bfloat16 bfloat16 bfloat16 float32 float32"),
        ({"storage": "float16", "weights": "int8"}, "float16 int8 float16 float32 float32"),
        ({"dtype": "tf32"}, "float32 tf32 tf32 float32 float32"),
        ({"dtype": "fp8"}, "bfloat16 fp8 fp8 float32 float32"),
        ({"dtype": "mxfp8"}, "bfloat16 mxfp8 mxfp8 float32 float32"),
        ({"dtype": "mxfp6"}, "bfloat16 mxfp6 mxfp6 float32 float32"),
        ({"dtype": "mxfp4", "operands": "storage"}, "bfloat16 mxfp4 bfloat16 float32 float32"),
        ({"dtype": "nvfp4", "storage": "float32"}, "float32 nvfp4 nvfp4 float32 float32"),
        ({"dtype": "int8"}, "float32 int8 int8 float32 int32"),
        ({"dtype": "int8", "accumulate": "float16"}, "float32 int8 int8 float32 float16"),
        ({"dtype": "w4a16"}, "float16 int4 float16 float32 float32"),
    ],
)
def test_formats(keys, expected):
    assert formats(keys) == expected


def test_defaults():
    resolved = resolve({"dtype": "float16"})
    assert (resolved.dot_order.name, resolved.sum_order.name) == ("blocked:256", "pairwise")
    assert resolved.storing(FLOAT16) == Rounding(FLOAT16, "nearest_even", False, False)
    assert resolved.fma and not resolved.clamp_constants


def test_an_order_applies_to_dot_products_and_reductions_alike():
    resolved = resolve({"order": "blocked:8"})
    assert resolved.dot_order.run == resolved.sum_order.run == 8


def test_modes_leave_a_wider_format_alone():
    resolved = resolve(
        {"dtype": "float16", "rounding": "up", "overflow": "saturate", "subnormals": "flush"}
    )
    assert resolved.computing(FLOAT32) == Rounding(FLOAT32)
    for format in (FLOAT16, BFLOAT16):
        assert resolved.computing(format) == Rounding(format, "up", True, True)


def test_a_format_without_infinity_or_nan_reports_that_it_saturates():
    assert resolve({"dtype": "float4_e2m1fn"}).keys()["overflow"] == "saturate"
    assert resolve({"dtype": "float8_e4m3fn"}).keys()["overflow"] == "ieee"


def test_only_the_last_matching_glob_counts():
    precision = Precision(
        {"dtype": "bfloat16"},
        {"fc*": {"dtype": "float16", "fma": False}, "*2": {"order": "pairwise"}},
    )
    assert precision.keys_for("fc1") == {"dtype": "float16", "fma": False}
    assert precision.keys_for("fc2") == {"dtype": "bfloat16", "order": "pairwise"}
    assert precision.keys_for("FC1") == {"dtype": "bfloat16"}


def test_a_layers_own_name_matches_even_with_brackets():
    assert Precision({}, {"x[0]": {"dtype": "float16"}}).keys_for("x[0]") == {"dtype": "float16"}


def test_a_layers_dtype_replaces_the_shared_formats_but_not_the_other_keys():
    shared = {"dtype": "float16", "weights": "int4", "accumulate": "float16", "rounding": "up"}
    keys = Precision(shared, {"fc": {"dtype": "float32"}}).keys_for("fc")
    assert formats(keys) == "float32 float32 float32 float32 float32"
    assert keys["rounding"] == "up"
    keys = Precision(
        {"dtype": "float16", "compute": "storage"}, {"fc": {"dtype": "bf16"}}
    ).keys_for("fc")
    assert formats(keys) == "bfloat16 bfloat16 bfloat16 bfloat16 bfloat16"


def test_declared_needs_a_model_that_declares():
    assert resolve({"dtype": "declared"}, FLOAT16).storage == FLOAT16
    with pytest.raises(UserError, match="ONNX"):
        resolve({"dtype": "declared"})


def test_the_label_shows_what_was_set():
    precision = Precision({"dtype": "half", "fma": False}, {"a": {}})
    assert precision.label == "float16 (fma=false, 1 layer rule)"
