"""The matrix unit's kernel, against results from real GPUs and against exact integers."""

from pathlib import Path

import numpy as np
import pytest

from nnprec.numerics.formats import parse_format
from nnprec.numerics.unit_product import Factor, unit_product
from nnprec.precision.devices import DEVICES
from tests.numerics import unit_oracle as oracle

RECORDED = Path(__file__).parents[3] / "shared/data/tensor-cores"
UNITS = [
    (device.name, operands, sums)
    for device in DEVICES.values()
    for row in device.rows
    for operands in row.operands
    for sums in ("float32", "float16")[: 1 + row.float16_sums]
]


def ours(device, operands, sums, a, b, start=0.0):
    format, device = parse_format(operands), DEVICES[device]
    unit = device.unit(device.row_for(format, format), parse_format(sums))
    return unit_product(*(Factor(x, format.smallest_normal) for x in (a, b)), unit, start)


def assert_same_bits(found, wanted, note=""):
    np.testing.assert_array_equal(found, wanted, note)
    assert not np.signbit(found[found == 0]).any(), note


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the recorded results")
def test_results_recorded_on_gpus():
    count = 0
    for path in sorted(RECORDED.glob("*.npz")):
        device, operands, sums = path.stem.replace("_e", "_fp8-e").split("_")
        with np.load(path) as data:
            a, b, c = data["a"][:, None, :], data["b"][:, :, None], data["c"][:, None, None]
            found = ours(device, operands.replace("-", "_"), sums, a, b, c)
            assert_same_bits(found.ravel(), data["d"], path.name)
            count += found.size
    assert count == 48_000


@pytest.mark.parametrize(("device", "operands", "sums"), UNITS)
def test_hard_inputs_against_exact_integers(device, operands, sums):
    random = np.random.default_rng(0)
    for kind, terms in zip(oracle.HARD, (1, 77, 35, 33, 18, 67, 9, 13), strict=True):
        a, b = (oracle.hard_values(random, kind, x, operands) for x in ((3, terms), (terms, 3)))
        wanted = oracle.product(device, operands, a, b, half=sums == "float16")
        assert_same_bits(ours(device, operands, sums, a, b), wanted, kind)


def test_the_hard_inputs_are_hard():
    random, found = np.random.default_rng(0), {}
    for kind in ("tiny", "huge", "special"):
        a, b = (oracle.hard_values(random, kind, x, "bfloat16") for x in ((8, 18), (18, 8)))
        found[kind] = ours("h100", "bfloat16", "float32", a, b)
    assert ((found["tiny"] != 0) & (abs(found["tiny"]) < 2.0**-126)).any()
    assert np.isinf(found["huge"]).any()
    assert np.isinf(found["special"]).any() and np.isnan(found["special"]).any()


@pytest.mark.parametrize(("operands", "sums"), [("float8_e4m3fn", "float32"), ("float16",) * 2])
def test_long_sums(operands, sums):
    a, b = oracle.hard_values(np.random.default_rng(0), "positive", (2, 2, 4099), operands)
    wanted = oracle.product("h100", operands, a, b.T, half=sums == "float16")
    assert_same_bits(ours("h100", operands, sums, a, b.T), wanted)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((260, 70), (70, 37)),
        ((300, 20), (20, 1)),
        ((2, 3, 4, 20), (3, 20, 5)),
        ((4, 20), (2, 20, 5)),
        ((2, 1, 40, 20), (1, 3, 20, 2)),
    ],
)
def test_any_shape(left, right):
    random = np.random.default_rng(0)
    a, b = (oracle.hard_values(random, "wide", shape, "bfloat16") for shape in (left, right))
    start = random.normal(size=(a @ b).shape).astype(np.float32)
    found = ours("a100", "bfloat16", "float32", a, b, start)
    a, b = (np.broadcast_to(x, (*found.shape[:-2], *x.shape[-2:])) for x in (a, b))
    for place in [found.size - 1, *random.integers(found.size, size=30)]:
        *stack, i, j = index = np.unravel_index(place, found.shape)
        terms = a[*stack, i], b[*stack, :, j]
        unit = oracle.unit_of("a100", "bfloat16")
        assert found[index] == oracle.dot(unit, *terms, (-126, -126), start[index])


def test_empty_products():
    for rows, terms in ((2, 0), (0, 5)):
        found = ours("h100", "float16", "float32", np.ones((rows, terms)), np.ones((terms, 3)))
        np.testing.assert_array_equal(found, np.zeros((rows, 3)))
