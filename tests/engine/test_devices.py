"""Networks on a device's matrix unit: their bits, their prediction, and what the report says."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import nnprec
from nnprec.cli import app
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.ops.linear import matmul
from nnprec.precision.devices import parse_device
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table
from tests.numerics import unit_oracle as oracle

E4M3 = "float8_e4m3fn"


def operands(format, terms, rows=3, positive=False):
    values = np.random.default_rng(0).standard_normal((2, rows, terms))
    return oracle.stored(abs(values) if positive else values, format)


def dense(x, weight, bias=None):
    """The arguments of `analyze` and `verify`."""
    layer = {"type": "dense", "name": "fc", "units": len(weight), "bias": bias is not None}
    weights = {"fc.weight": weight} | ({} if bias is None else {"fc.bias": bias})
    return {"model": {"layers": [layer]}, "data": x, "weights": weights}


def only_sums(format, **keys):
    """The keys under which the result is stored as the accumulator left it."""
    return {"dtype": "float32", "set": {"weights": format, "operands": format, **keys}}


@pytest.fixture
def simulated(tmp_path):
    def run(**options):
        nnprec.analyze(**options, dump=tmp_path / "dump.npz")
        with np.load(tmp_path / "dump.npz") as arrays:
            return arrays["simulated/fc"]

    return run


def promoted(device, format, x, weight, run, scales=lambda k: 1.0):
    total = np.zeros((len(x), len(weight)), np.float32)
    for k in range(0, x.shape[1], run):
        part = oracle.product(device, format, x[:, k : k + run], weight[:, k : k + run].T)
        total = (total + part * scales(k)).astype(np.float32)
    return total


@pytest.mark.parametrize(
    ("device", "format", "order", "run"),
    [
        ("v100", "float16", None, 300),
        ("a100", "tf32", None, 300),
        ("h100", "bfloat16", None, 300),
        ("h100", "bfloat16", "blocked:40", 40),
        ("h100", E4M3, None, 128),
        ("ada", "float8_e5m2", "sequential", 300),
    ],
)
def test_promotion_and_bias(simulated, device, format, order, run):
    (x, weight), bias = operands(format, 300), np.float32([0.1, -7, 300])
    keys = only_sums(format, **({"order": order} if order else {}))
    found = simulated(**dense(x, weight, bias), **keys, device=device)
    np.testing.assert_array_equal(found, promoted(device, format, x, weight, run) + bias)


def test_a_first_bias_is_the_unit_s_addend(simulated):
    (x, weight), bias = operands("float16", 40), np.float32([0.1, -7, 300])
    keys = only_sums("float16", bias_first=True)
    found, unit = simulated(**dense(x, weight, bias), **keys, device="t4"), oracle.Unit(8, 24, 24)
    pairs = [*zip(weight, bias, strict=True)]
    assert found.tolist() == [[oracle.dot(unit, a, b, (-14, -14), c) for b, c in pairs] for a in x]


def test_float16_sums(simulated):
    x, weight = operands("float16", 300)
    keys = {"dtype": "float16", "set": {"accumulate": "float16"}, "device": "h100"}
    wanted = oracle.product("h100", "float16", x, weight.T, half=True)
    np.testing.assert_array_equal(simulated(**dense(x, weight), **keys), wanted)


def test_an_overflow_in_float16_sums_is_found():
    x, weight = 30 * operands("float16", 300, positive=True)
    keys = only_sums("float16", accumulate="float16")
    (run,) = nnprec.analyze(**dense(x, weight), **keys, device="h100").runs
    assert "overflow" in [finding.code for finding in run.findings]


def test_training_s_products_run_on_the_unit():
    graph = training_graph()
    for dtype, format in (("bfloat16", "bfloat16"), ("fp8", E4M3)):
        precision = Precision({"dtype": dtype, "device": "h100", "attention": True})
        table = build_table(graph, precision, dynamic=True)
        sums = [table.rules[node.index] for node in graph.nodes if node.op == "dot"]
        assert [x.format.name for rule in sums for x in rule.operands] == [format] * 6


def training_graph():
    builder = Builder()
    x, weight = builder.input("x", (4, 8)), builder.input("weight", (8, 5))
    with builder.layer("fc", "dense"):
        y = builder.result(matmul(x, weight))
    wanted = [x.node.index, weight.node.index]
    gradients = backward(builder, {y.node.index: builder.input("seed", y.shape)}, wanted)
    return builder.finish({str(index): each for index, each in gradients.items()})


def test_a_convolution_is_a_product_over_its_kernel_and_channels(simulated):
    x, weight = operands("bfloat16", 8 * 5, rows=2).reshape(2, 2, 8, 5)
    layer = {"type": "conv1d", "name": "fc", "out_channels": 2, "kernel_size": 5, "bias": False}
    model = {"model": {"layers": [layer]}, "data": x, "weights": {"fc.weight": weight}}
    found = simulated(**model, **only_sums("bfloat16"), device="a100")
    a, b = (values.transpose(0, 2, 1).reshape(2, -1) for values in (x, weight))
    np.testing.assert_array_equal(found[..., 0], oracle.product("a100", "bfloat16", a, b.T))


def test_the_unit_sees_fp8_elements_and_the_scales_come_after(simulated):
    x, weight = np.random.default_rng(0).standard_normal((2, 3, 300)).astype(np.float32)
    x[:, 0] = 5  # whichever samples calibrate
    scales = [np.float32(float(abs(values).max()) / 448) for values in (x, weight)]
    a, b = (
        oracle.stored(v / np.float64(s), E4M3) for v, s in zip((x, weight), scales, strict=True)
    )
    found = simulated(**dense(x, weight), **only_sums("fp8"), device="h100")
    np.testing.assert_array_equal(
        found, promoted("h100", E4M3, a, b, 128) * (scales[0] * scales[1])
    )


@pytest.mark.parametrize(("format", "block"), [("fp8-dynamic", 384), ("fp8-block", 128)])
def test_scales_by_token_come_after_and_those_by_block_at_each_promotion(simulated, format, block):
    shape, random = (2, 3, 384 // block, block), np.random.default_rng(0)
    values = (random.normal(size=shape) * random.uniform(1, 99, (*shape[:3], 1))).astype("f4")
    scales = abs(values).max(-1, keepdims=True) / np.float32(448)
    if format == "fp8-block":  # the weight's rows share theirs
        scales[1] = scales[1].max(0)
    a, b = oracle.stored(values / scales, E4M3).reshape(2, 3, -1)
    left, right = scales[..., 0]

    def both(k):
        return np.outer(left[:, k // block], right[:, k // block])

    if format == "fp8-block":
        wanted = promoted("h100", E4M3, a, b, 128, both)
    else:
        wanted = promoted("h100", E4M3, a, b, 128) * both(0)
    found = simulated(**dense(*values.reshape(2, 3, -1)), **only_sums(format), device="h100")
    np.testing.assert_array_equal(found, wanted)


def test_mx_scales_join_the_exponents(simulated):
    random = np.random.default_rng(0)
    elements = oracle.hard_values(random, "wide", (2, 3, 4, 32), E4M3)
    elements[..., 0], exponents = 448, random.integers(-12, 12, (2, 3, 4))
    x, weight = (elements * 2.0 ** exponents[..., None]).reshape(2, 3, 128)
    found = simulated(**dense(x, weight), **only_sums("mxfp8"), device="b200")
    for i, j in np.ndindex(3, 3):
        terms, shifts = (elements[0, i].ravel(), elements[1, j].ravel()), exponents[[0, 1], [i, j]]
        wanted = oracle.dot(oracle.Unit(32, 25, 25), *terms, (-6, -6), shifts=shifts.sum(0))
        assert found[i, j] == wanted


@pytest.mark.parametrize(("device", "step"), [("cuda", 1), ("a100", 1), ("h100", 0)])
def test_tf32_ties(simulated, device, step):
    model = dense(np.full((2, 1), 1 + 2.0**-11), np.ones((1, 1)))
    assert simulated(**model, dtype="tf32", device=device)[0, 0] == 1 + step * 2.0**-10
    said = " ".join(str(nnprec.analyze(**model, dtype="tf32", device=device)).split())
    assert ("ties away from zero" in said) == step


@pytest.mark.parametrize(
    ("device", "format", "keys"),
    [
        ("v100", "bfloat16", {}),
        ("h100", "float32", {}),
        ("h100", "mxfp8", {}),
        ("b200", "nvfp4", {}),
        ("h100", "int8", {}),
        ("h100", "bfloat16", {"accumulate": "float16"}),
        ("h100", "float16", {"order": "pairwise"}),
    ],
)
def test_what_the_unit_does_not_take_is_added_as_without_it(simulated, device, format, keys):
    options = dense(*operands("float16", 300)) | only_sums(format, **keys)
    np.testing.assert_array_equal(simulated(**options, device=device), simulated(**options))
    said = " ".join(nnprec.analyze(**options, device=device).assumptions)
    assert f"Products in {format} are added in the ordinary way" in said and device in said


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(
    ("device", "format", "keys"),
    [
        ("h100", "float16", {}),
        ("v100", "float16", {"accumulate": "float16"}),
        ("ada", E4M3, {}),
        ("h100", E4M3, {"order": "sequential"}),
    ],
)
def test_the_prediction_knows_the_unit(device, format, keys, positive):
    model = dense(*operands(format, 2048, rows=24, positive=positive))
    report = nnprec.analyze(**model, **only_sums(format, **keys), device=device)
    (run,) = report.runs
    assert run.output.predicted_digits == pytest.approx(run.output.digits, abs=0.15)
    assert not {"underflow", "model_mismatch"} & {finding.code for finding in run.findings}
    assert f"as the {device}'s matrix unit adds them" in " ".join(report.assumptions)


@pytest.mark.parametrize("run", [128, 2048])
def test_verify_and_the_tolerance_know_the_unit(run):
    x, weight = operands(E4M3, 2048, rows=6)
    options, y = dense(x, weight) | only_sums(E4M3), promoted("h100", E4M3, x, weight, run)
    assert nnprec.verify(**options, outputs=y, device="h100").passed == (run == 128)
    options = dense(x, weight) | only_sums(E4M3, **{} if run == 128 else {"order": "sequential"})
    named = nnprec.verify(**options, outputs=y, device="H200")
    assert named.passed and not named.explained_by
    tolerance = named.runs[0].output.tolerance
    assert np.allclose(y, x.astype(float) @ weight.T, tolerance.rtol, tolerance.atol)

    unnamed = nnprec.verify(**options, outputs=y)
    assert not unnamed.passed and unnamed.explained_by == ["ada", "h100"]
    assert "ada or h100" in unnamed.hints[0]
    assert not nnprec.verify(**options, outputs=y, device="b200").passed
    fixed_order = dense(x, weight) | only_sums(E4M3, order="blocked:128")
    assert nnprec.verify(**fixed_order, outputs=y, device="h100").passed == (run == 128)

    for wrong in (y * 1.02, y - x[:, -8:] @ weight[:, -8:].T):
        assert not nnprec.verify(**options, outputs=wrong, device="h100").passed
        assert not nnprec.verify(**options, outputs=wrong).explained_by


@pytest.mark.parametrize(
    ("device", "names"),
    {
        "v100": ["V100", "Tesla V100-SXM2-16GB"],
        "t4": ["Tesla T4", "GeForce RTX 2080 Ti", "Quadro RTX 4000"],
        "a100": ["NVIDIA A100-SXM4-80GB", "A10", "NVIDIA A10G", "rtx3090", "NVIDIA RTX A6000"],
        "ada": ["L4", "L40S", "RTX 4090", "NVIDIA RTX 4000 Ada Generation"],
        "h100": ["H200", "NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB"],
        "b200": ["NVIDIA B200", "GB200"],
        "cuda": ["CUDA"],
    }.items(),
)
def test_product_names(device, names):
    assert {parse_device(name) for name in names} == {device}


@pytest.mark.parametrize("name", ["", "MI300X", "h1000", "a100,h100", "GTX 1080"])
def test_unknown_devices(name):
    with pytest.raises(nnprec.UserError, match="unknown device"):
        parse_device(name)


def test_formats_lists_the_devices():
    listed = json.loads(CliRunner().invoke(app, ["formats", "--json"]).stdout)["devices"]
    unconfirmed = [(x["name"], len(x["units"])) for x in listed if not x["units"][-1]["confirmed"]]
    assert len(listed) == 6 and unconfirmed == [("t4", 1), ("b200", 4)]
    text = CliRunner().invoke(app, ["formats", "L40S"]).stdout
    assert "ada" in text and "h100" not in text and "Recipes" not in text
