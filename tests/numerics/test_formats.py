import itertools

import gfloat
import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.numerics.formats import FORMATS, parse_format
from nnprec.numerics.rounding import round_array
from nnprec.numerics.rules import Rounding, parse_order
from nnprec.precision.mappings import operand_format
from tests.numerics.oracles import info


@pytest.mark.parametrize("name", [*FORMATS, "e4m3", "e11m7"])
def test_limits_are_gfloats(name):
    ours, theirs = parse_format(name), info(name)
    assert (ours.bits, ours.precision, ours.largest) == (theirs.k, theirs.precision, theirs.max)
    assert (ours.smallest, ours.smallest_normal) == (
        theirs.smallest_subnormal,
        theirs.smallest_normal,
    )


def test_holds_means_that_every_value_is_shared():
    values = {}
    for name in [*(name for name in FORMATS if info(name).k <= 16), "e4m3", "e2m5", "e3m1"]:
        decoded = gfloat.decode_ndarray(info(name), np.arange(2 ** info(name).k))
        values[name] = set(decoded[np.isfinite(decoded)].tolist())
    for integer, fraction in [(1, 7), (4, 1), (4, 3), (8, 0), (9, 0), (2, 1)]:
        half = 2 ** (integer + fraction - 1)
        values[f"q{integer}.{fraction}"] = set((np.arange(-half, half) / 2**fraction).tolist())
    for wide, narrow in itertools.product(values, repeat=2):
        holds = parse_format(wide).holds(parse_format(narrow))
        assert holds == (values[narrow] <= values[wide]), (wide, narrow)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_digits_are_what_one_rounding_leaves(name):
    format, values = parse_format(name), 2 ** np.random.default_rng(0).uniform(0, 1, 50_000)
    relative = round_array(values, Rounding(format)) / values - 1
    assert format.digits == pytest.approx(-np.log10(relative.std()), abs=0.01)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" FP16", "float16"),
        ("Half", "float16"),
        ("torch.bfloat16", "bfloat16"),
        ("E5M2", "e5m2"),
        ("Q8.8", "q8.8"),
        ("MXFP4", "mxfp4"),
    ],
)
def test_spellings(text, name):
    assert operand_format(text).name == name


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flaot16", "did you mean 'float16'"),
        ("e1m3", "2 to 11"),
        ("e8m53", "1 to 52"),
        ("q0.8", "sign"),
        ("q40.40", "53 bits"),
        ("mxfp4", "has scales"),
        ("", "unknown"),
    ],
)
def test_bad_formats_are_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_format(text)


@pytest.mark.parametrize("text", ["blocked", "blocked:0", "blocked:-1", "blocked:1.5", "tree"])
def test_bad_orders_are_refused(text):
    with pytest.raises(UserError, match="blocked:N"):
        parse_order(text)
