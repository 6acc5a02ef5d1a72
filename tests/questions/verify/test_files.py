"""The outputs file, as runtimes and people save it, and the command around it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from jsonschema import validate
from safetensors.numpy import save_file

import nnprec
from nnprec.report.schemas import schemas
from tests.conftest import cli, net  # noqa: F401
from tests.frontends.onnx.building import normal, parse, runtime, save
from tests.networks import dense, write

VERIFY = "verify net.yaml --dtype bfloat16 --outputs "


@pytest.fixture(name="run")
def _run(cli):  # noqa: F811
    cli("analyze net.yaml --dtype bfloat16 --dump dump.npz")
    return cli


@pytest.fixture
def y(run):
    return np.load("dump.npz")["simulated/out"]


def test_every_kind_of_file_gives_the_same_verdict(run, y):
    np.save("y.npy", y.astype(np.float32))
    np.savez("usual.npz", y)
    np.savez("named.npz", out=y[:, None])
    save_file({"out": y.astype(ml_dtypes.bfloat16)}, "y.safetensors")
    np.savetxt("y.csv", y, delimiter=",", header="a,b,c")
    files = ("y.npy", "usual.npz", "named.npz", "y.safetensors", "y.csv", "dump.npz")
    results = [run(f"{VERIFY}{file} --json") for file in files]
    assert {(result.status, result.json["passed"]) for result in results} == {(0, True)}
    assert len({result.json["arrays"][-1]["digits"] for result in results}) == 1
    validate(results[0].json, json.loads(schemas()["report.schema.json"]))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_nan_is_a_rejection_and_not_bad_input(run, y, value):
    y[0, 2] = value
    np.save("y.npy", y)
    np.savetxt("y.csv", y, delimiter=",")
    for file in ("y.npy", "y.csv"):
        result = run(f"{VERIFY}{file} --report r.xml --report r.csv --report r.md")
        assert result.status == 1
        assert "a NaN or an infinity in sample 0" in " ".join(result.out.split())
        assert 'failures="1"' in Path("r.xml").read_text()


def test_outputs_for_other_inputs_than_the_drawn_ones_say_so(run, y):
    np.save("y.npy", y[::-1])
    result = run(VERIFY + "y.npy")
    assert result.status == 1
    assert "The inputs were drawn here" in result.out


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (lambda y: {"out": y[:5]}, "32 inputs were drawn"),
        (lambda y: {"out": np.tile(y, (2, 1))}, "the shape is [64, 3]"),
        (lambda y: {"out": y.T}, "the shape is [3, 32], but the model gives [32, 3]"),
        (lambda y: {"out": y, "fc1": y}, "but the model gives [32, 8]"),
        (lambda y: {"out": y, "fc11": y}, "did you mean 'fc1'?"),
        (lambda y: {"fc1": np.zeros((32, 8))}, "the output 'out' is missing"),
        (lambda y: {"reference/out": y}, "names no output or layer"),
        (lambda y: {"out": y.astype(str)}, "must be real numbers"),
        (lambda y: {}, "it has no arrays"),
    ],
)
def test_a_file_that_does_not_fit_is_bad_input(run, y, arrays, cause):
    np.savez("y.npz", **arrays(y))
    result = run(VERIFY + "y.npz")
    assert (result.status, result.out) == (2, "")
    assert cause in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("verify net.yaml --outputs dump.npz", "no dtype is chosen"),
        (VERIFY + "dump.npz --dtype float16", "one dtype"),
        (VERIFY + "absent.npy", "cannot read the file"),
        (VERIFY + "y.csv --report y.csv", "would be overwritten"),
        (VERIFY + "y.csv", "not a finite number"),
    ],
)
def test_misuse_is_bad_input(run, line, cause):
    Path("y.csv").write_text("1,2,3\n1,oops,3\n1,2,3\n")
    result = run(line)
    assert result.status == 2
    assert cause in result.err


def test_every_output_is_needed_and_judged(tmp_path):
    layers = [dense(3, name="a"), dense(3, name="b", inputs=["input"])]
    path = write(tmp_path, layers, data=normal(40, 8), outputs=["a", "b"])
    nnprec.analyze(path, dtype="float16", dump=tmp_path / "dump.npz")
    a, b = (np.load(tmp_path / "dump.npz")[f"simulated/{name}"] for name in "ab")
    assert nnprec.verify(path, dtype="float16", outputs={"a": a, "b": b}, samples=20).passed
    report = nnprec.verify(path, dtype="float16", outputs={"a": a, "b": b * 1.01})
    assert [array.outcome for array in report.arrays] == ["ok", "too_large"]
    for outputs, cause in [({"a": a}, "'b' is missing"), (a, "give them by name")]:
        with pytest.raises(nnprec.UserError, match=cause):
            nnprec.verify(path, dtype="float16", outputs=outputs)


GRAPH = """(float[{0}, 4, 6] x) => (float[{0}, 4, 6] y, int64[{0}, 4] best) {{
    [first] hidden = MatMul(x, w)
    turned = Transpose<perm = [1, 0, 2]>(hidden)
    [squash] squashed = {1}(turned)
    y = Transpose<perm = [1, 0, 2]>(squashed)
    best = ArgMax<axis = 2, keepdims = 0>(y)
}}"""


@pytest.mark.parametrize(("operator", "departure"), [("Tanh", None), ("Softsign", "squash")])
def test_onnx_tensors_go_by_their_own_names_and_layouts(tmp_path, operator, departure):
    data, w = {"x": normal(9, 4, 6)}, normal(6, 6)
    tapped = parse(GRAPH.format("N", operator), w=w)
    tapped.graph.output.extend(onnx.ValueInfoProto(name=n) for n in ("hidden", "squashed"))
    arrays = runtime(save(tmp_path, tapped), data)
    path = save(tmp_path, parse(GRAPH.format("N", "Tanh"), w=w))
    report = nnprec.verify(path, dtype="float32", data=data, outputs=arrays | data)
    assert [array.name for array in report.arrays] == ["x", "hidden", "squashed", "y", "best"]
    assert (report.first_departure, report.not_judged) == (departure, [])


def test_a_fixed_batch_that_the_data_does_not_fill(tmp_path):
    x, w = normal(10, 4, 6), normal(6, 6)
    path, y = save(tmp_path, parse(GRAPH.format(4, "Tanh"), w=w)), np.tanh(x @ w)
    assert nnprec.verify(path, dtype="float32", data=x, outputs={"y": y, "first": x @ w}).passed
    y[9, 0, 0] += 1e-4
    assert nnprec.verify(path, dtype="float32", data=x, outputs=y).arrays[0].sample == 9
