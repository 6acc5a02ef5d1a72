"""Any scaled format or device name gives a report or a UserError."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

import nnprec
from nnprec.errors import UserError
from nnprec.precision.devices import DEVICES, parse_device
from tests.config.test_fuzz import fuzz

NETWORK = {"input": {"shape": [2, 6], "samples": 2}, "layers": [{"type": "dense", "units": 3}]}
ELEMENTS = "int2 int8 uint4 int16 nf4 e4m3 e5m2 e2m1 e3m0 float16 q4.4 uq4.4 q1.0 int1 bf16 e8m0"
ODD = st.sampled_from([None, "", "?", -1, 0, 2**70, 0.5, [], [1, 2, 3], {}, "a, b: c", "{"])
FIELDS = {
    "element": st.sampled_from(ELEMENTS.split()),
    "group": st.sampled_from(["tensor", "channel", "token", 1, 4, "2x2", [3, 1], 10**9 - 1]),
    "like": st.sampled_from(["int8", "int4", "nvfp4", "mxfp8", "q4_0", "nf4", "fp8-block"]),
    "scale": st.sampled_from(["e8m0", "float16", "e4m3", "e2m1", "bfloat16", "float64"]),
    "scale_rounding": st.sampled_from(["up", "floor"]),
    **dict.fromkeys(["tensor_scale", "static", "zero_point", "full_range"], st.booleans()),
}
NAMES = st.lists(
    st.sampled_from([*DEVICES, "NVIDIA", "RTX", "4090", "cuda", "cpu", "80GB", ":0", " ", "-"])
    | st.text(max_size=2),
    max_size=4,
).map("".join)


@st.composite
def mappings(draw):
    keys = draw(st.sampled_from([["element", "group"], ["like"], []]))
    keys = [*keys, *draw(st.lists(st.sampled_from([*FIELDS]), max_size=2))]
    return {key: draw(FIELDS[key] if draw(st.integers(0, 9)) else ODD) for key in keys}


@settings(fuzz, max_examples=fuzz.max_examples // 2)
@given(
    dtype=st.sampled_from(["float32", "float16", "int8", "mxfp8", "q4_0", "q8.8", "exact"]),
    formats=st.dictionaries(
        st.sampled_from(["weights", "operands", "layers.dense1.weights"]), mappings(), min_size=1
    ),
    device=st.sampled_from([None, *DEVICES]),
)
def test_scaled_formats(dtype, formats, device):
    with suppress(UserError):
        report = nnprec.analyze(NETWORK, dtype=dtype, set=formats, device=device)
        assert report.to_dict()["runs"][0]["output"]["digits"] >= 0
        assert str(report)


@fuzz
@given(NAMES)
def test_device_names(name):
    with suppress(UserError):
        assert parse_device(name) in {*DEVICES, "cuda", "cpu"}
        assert nnprec.analyze(NETWORK, dtype="float16", device=name, measure=False).runs
