"""The API takes what a Python program holds, and refuses all else as bad input."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nnprec
from nnprec.api import Options

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 4)).astype(np.float32)
WEIGHTS = {"fc.weight": RANDOM.normal(size=(2, 4)), "fc.bias": RANDOM.normal(size=2)}
Y = X @ WEIGHTS["fc.weight"].T + WEIGHTS["fc.bias"]
MODEL = {"name": "m", "input": 4, "layers": [{"type": "dense", "name": "fc", "units": 2}]}
GIVEN = {"data": X, "weights": WEIGHTS}


def test_memory_gives_what_files_give(cli):
    Path("m.yaml").write_text(json.dumps(MODEL))
    np.save("x.npy", X)
    np.savez("w.npz", **WEIGHTS)
    printed = cli("analyze m.yaml --data x.npy --weights w.npz --dtype fp16,bf16 --json").json
    dtypes = [np.float16, np.dtype(ml_dtypes.bfloat16)]
    assert nnprec.analyze(MODEL, dtype=dtypes, **GIVEN).to_dict()["runs"] == printed["runs"]
    layer = {**MODEL["layers"][0], "weight": WEIGHTS["fc.weight"], "bias": WEIGHTS["fc.bias"]}
    whole = {"input": {"data": X}, "layers": (layer,), "precision": {"dtype": dtypes}}
    assert nnprec.analyze(whole).to_dict()["runs"] == printed["runs"]


def test_a_mistake_in_a_mapping_is_placed():
    with pytest.raises(nnprec.UserError) as caught:
        nnprec.analyze({"input": 4, "layers": ["relu", {"type": "dense", "units": 0}]})
    assert caught.value.place == "model['layers'][1]['units']"


def test_a_report_is_a_baseline():
    before = nnprec.analyze(MODEL, dtype="float32", **GIVEN)
    for baseline in (before, before.to_dict()):
        assert nnprec.check(MODEL, dtype="float32", baseline=baseline, **GIVEN)
    narrowed = {"layers.fc": np.float16}
    assert not nnprec.check(MODEL, dtype="float32", set=narrowed, baseline=before, **GIVEN)


def test_a_plan_or_a_mapping_is_a_precision(net):
    options = {"dtype": ["bfloat16", "float32"], "set": {"order": "sequential"}}
    plan = nnprec.plan("net.yaml", min_digits=2.6, **options)
    assert len(set(plan.plan.layers.values())) == 2
    (run,) = nnprec.analyze("net.yaml", precision=plan).runs
    assert (run.label, run.output.digits) == (plan.runs[0].label, plan.runs[0].output.digits)
    block = {"dtype": np.float16, "fma": False}
    for precision in (block, {"precision": block}):
        assert nnprec.analyze(MODEL, precision=precision).runs[0].label == "float16 (fma=false)"


def test_targets_need_no_train_block():
    (run,) = nnprec.train(MODEL, targets=Y, epochs=1, dtype="float64", **GIVEN).runs
    assert run.final_loss < 1e-3
    with pytest.raises(nnprec.UserError, match="train"):
        nnprec.train(MODEL)


def test_a_target_column_is_no_input_to_any_command(net):
    Path("t.csv").write_text("a,b,kind\n" + "".join(f"{i},1,{'xy'[i % 2]}\n" for i in range(8)))
    targets = {"data": "t.csv", "columns": "kind"}
    train = {"loss": "cross_entropy", "epochs": 1}
    model = {**MODEL, "input": {"shape": 2, "data": "t.csv"}, "train": train}
    assert nnprec.train(model, targets=targets).runs[0].final_loss > 0
    assert nnprec.analyze({**model, "train": {"targets": targets}}, dtype="float32").samples == 8


def test_verify_takes_a_module_for_its_last_result():
    block = {"type": "repeat", "name": "block", "times": 2, "layers": ["tanh", "sigmoid"]}
    model = {"layers": [block, {"type": "relu", "name": "out"}]}
    first = 1 / (1 + np.exp(-np.tanh(X)))
    last = 1 / (1 + np.exp(-np.tanh(first)))
    arrays = {"block.0": first, "block.1": last, "block": last, "out": last}
    assert nnprec.verify(model, data=X, dtype=X.dtype, outputs=arrays)
    wrong = nnprec.verify(model, data=X, dtype=X.dtype, outputs=arrays | {"block.0": np.tanh(X)})
    assert wrong.first_departure == "block.0.sigmoid1"


def test_tensors():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).bfloat16()
    x = torch.randn(32, 4, dtype=torch.bfloat16, requires_grad=True)
    model = {"layers": [{"type": "dense", "units": 3}, "tanh"]}
    given = {"data": x, "weights": dict(module.named_parameters()), "dtype": x.dtype}
    assert nnprec.verify(model, outputs=module(x), **given)
    assert not nnprec.verify(model, outputs={"tanh1": module(x) * 1.1}, **given)


JUNK = [
    object(),
    1j,
    b"x",
    "\0",
    {1: object()},
    [[1], [1, object()]],
    np.array([[None], [{}]]),
    len,
]
SHARED = Options.__optional_keys__ - {"progress"}
CALLS = {
    "check": ({"min_digits": 1}, ["model", "budget", "baseline", "min_digits", *sorted(SHARED)]),
    "analyze": ({}, ["dump"]),
    "plan": ({"min_digits": 1}, ["out", "export"]),
    "verify": ({}, ["outputs"]),
    "train": (
        {"targets": Y},
        [
            "targets",
            "optimizer",
            "loss_scale",
            "train",
            "epochs",
            "learning_rate",
            "master_weights",
            "save",
        ],
    ),
}


@pytest.mark.parametrize(
    ("command", "key"), [(c, k) for c, (_, keys) in CALLS.items() for k in keys]
)
def test_anything_else_is_bad_input(net, command, key):
    for junk in JUNK:
        arguments = {"model": MODEL, "dtype": "float16", **GIVEN, **CALLS[command][0], key: junk}
        with pytest.raises(nnprec.UserError):
            getattr(nnprec, command)(**arguments)
