"""What analyze, compare and check say of a training step, in every format."""

import csv
import io
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import nnprec
from nnprec.report.comparison import Comparison
from nnprec.report.document import Answer, Gallery, Notice, TableBlock, visible
from nnprec.report.verdict import Verdict
from nnprec.results import OutputResult, TrainingStep
from tests.report.samples import AWKWARD_NAMES, CONTROL_NAMES, analysis, finding, layer, run

NETWORK = {
    "input": {"shape": [6], "samples": 24},
    "layers": [{"type": "dense", "units": 8, "activation": "tanh"}, {"type": "dense", "units": 1}],
}
PARAMETERS = ["dense1.weight", "dense1.bias", "dense2.weight", "dense2.bias"]
TARGETS = np.random.default_rng(0).normal(size=(24, 1))
KINDS = ["self_attn.q_proj.weight", "mlp.up_proj.weight", "input_layernorm.weight"]


def gradient(name, digits=2.0, **fields):
    module = name.rpartition(".")[0]
    own = layer(f"grad/{name}", digits, type="gradient", module=module, backward=True)
    figures = {"gain": 1.0, "underflow": 0.0, "cosine": 0.99, "health": "works"}
    return OutputResult(**vars(own) | figures | fields, tensor=own.name)


def step(gradients, layers=(), **fields):
    """A report with these gradients, and a loss that keeps three digits."""
    own = run([layer("input"), *layers, layer("mse")])
    outputs = [replace(own.output, tensor="loss"), *gradients]
    worst = min((x for x in outputs if not x.exempt), key=lambda x: x.digits)
    own = replace(own, layers=[*own.layers, *gradients], outputs=outputs, output=worst, **fields)
    return analysis(own, step=TrainingStep(loss="mse", batch_size=64))


def llama(blocks):
    """Each block keeps 0.01 digits more than the last, and each kind 0.5 more."""
    return [
        gradient(f"model.layers.{i}.{kind}", 1.5 + i / 100 + k / 2)
        for i in range(blocks)
        for k, kind in enumerate(KINDS)
    ]


def answer(report):
    return next(block.text for block in report.document() if isinstance(block, Answer))


def table(report, title, everything=False):
    """The texts of the table whose first column has this title, by row and by column."""
    tables = (x for x in report.document(everything) if isinstance(x, TableBlock))
    found = next(x for x in tables if x.columns[0].title == title)
    titles = [column.title for column in found.columns]
    return {x[0].text: dict(zip(titles, (c.text for c in x), strict=True)) for x in found.rows}


def prose(report):
    return " ".join(report.to_text().split())


@pytest.fixture(scope="module")
def analysed():
    return nnprec.analyze(NETWORK, gradients=True, dtype="bfloat16", train={"targets": TARGETS})


def test_a_small_model_has_a_row_for_each_parameter(analysed):
    digits = {x.tensor.removeprefix("grad/"): x.digits for x in analysed.runs[0].outputs[1:]}
    rows = table(analysed, "gradient")
    assert {name: row["measured"] for name, row in rows.items()} == {
        name: f"{digits[name]:.2f}" for name in PARAMETERS
    }
    worst = min(digits, key=digits.get)
    assert answer(analysed).startswith(
        f"bfloat16 works: it keeps {np.median([*digits.values()]):.1f} digits of the median "
        f"gradient, and {digits[worst]:.1f} of the worst, {worst}."
    )


def test_the_assumptions_name_the_loss(analysed):
    assert "The loss is the mean squared error against the targets." in analysed.assumptions
    assert "random projection" not in prose(analysed)


@pytest.mark.parametrize("command", [nnprec.analyze, nnprec.compare, nnprec.check])
def test_a_projection_is_owned_up_to(command):
    budget = {"min_digits": 1} if command is nnprec.check else {}
    train = {"batch_size": 8, "loss_scale": 64}
    report = command(NETWORK, gradients=True, dtype="bfloat16", train=train, **budget)
    assert "random projection" in report.document()[1].text
    said = " ".join(report.to_dict()["assumptions"])
    assert "seeded random projection" in said
    assert "--train targets=FILE" in said
    assert "the loss times 64" in said
    assert "24 samples in batches of 8" in prose(report)


def test_a_large_model_has_rows_by_block_and_by_kind():
    report = step([gradient("model.embed.weight", 3.0), *llama(30)])
    blocks, kinds = table(report, "block"), table(report, "kind")
    assert [*blocks] == ["model.embed", *(f"model.layers.{i}-{i + 2}" for i in range(0, 30, 3))]
    first, last = blocks["model.layers.0-2"], kinds[KINDS[2]]
    assert [first[x] for x in ("count", "measured", "worst")] == ["9", "2.01", "1.50"]
    assert [*kinds] == KINDS
    assert (last["count"], last["worst"]) == ("30", "2.50")
    assert len(report.to_text().splitlines()) < 32
    assert len(table(report, "gradient", everything=True)) == 91


def test_of_many_kinds_the_worst_keep_their_rows():
    names = [(f"h.{i}.part{k}x.weight", 4 - k / 10) for i in range(3) for k in range(30)]
    kinds = table(step([gradient(*each) for each in names]), "kind")
    assert [*kinds] == [*(f"part{k}x.weight" for k in range(19, 30)), "19 other kinds"]
    assert kinds["19 other kinds"]["worst"] == "2.20"


def test_gradients_that_do_not_work_are_named():
    gradients = llama(30)
    gradients[0] = gradient(f"model.layers.0.{KINDS[0]}", 0.0, nonfinite_samples=1, gain=None)
    lost = {"health": "ruined", "underflow": 1.0, "gain": 0.0}
    gradients[-3:] = [gradient(f"model.layers.29.{kind}", 0.0, **lost) for kind in KINDS]
    report = step(gradients)
    assert (
        f"breaks. Not finite: model.layers.0.{KINDS[0]}. "
        f"Vanished: model.layers.29.{KINDS[0]} and 2 more. "
        f"The worst of the rest, model.layers.1.{KINDS[0]}, keeps 1.5 digits. "
        "The loss itself is sound."
    ) in answer(report)
    states = [row["state"] for row in table(report, "block").values()]
    assert states == ["1 not finite", *[""] * 8, "3 vanished"]


def test_a_gradient_that_is_exactly_zero_is_never_the_worst():
    zero = gradient("conv.bias", 0.0, exempt="zero", gain=None, underflow=None, cosine=None)
    report = step([zero, gradient("conv.weight", 2.0), gradient("bn.weight", 3.0)])
    assert "2.5 digits of the median gradient, and 2.0 of the worst, conv.weight" in answer(report)
    row = table(report, "gradient")["conv.bias"]
    assert (row["measured"], row["state"]) == ("-", "exactly 0")
    assert "exactly 0 need only be finite: conv.bias." in prose(report)
    assert "only gradients that are exactly zero" in answer(step([zero]))


@pytest.mark.parametrize(
    ("rounding", "words"),
    [("toward_zero", r"mostly bias: gradients are [\d.]+% too small"), ("nearest_even", "noise")],
)
def test_a_bias_is_told_from_noise(rounding, words):
    network = NETWORK | {"layers": [{"type": "dense", "units": 32}] * 3}
    options = {"set": {"rounding": rounding}, "train": {"batch_size": 8}}
    assert re.search(
        words, answer(nnprec.analyze(network, gradients=True, dtype="float16", **options))
    )


def test_an_error_of_any_size_is_not_called_a_bias():
    ruined = gradient("fc.weight", 0.0, health="ruined", gain=0.1, cosine=0.01)
    assert "bias" not in answer(step([ruined]))
    assert "mostly noise" in answer(step([gradient("fc.weight"), gradient("fc.scale", 400.0)]))


def test_each_pass_has_its_own_share_and_line():
    layers = [
        layer("norm/sqrt", share=0.1, module="norm", line="/src/model.py:7"),
        layer("norm/backward/mul", share=0.2, module="norm", line="/src/model.py:8", backward=True),
        layer("norm/backward/div", share=0.7, module="norm", line="/src/model.py:7", backward=True),
    ]
    report = step([gradient("fc.weight")], layers)
    assert "The backward pass makes 90% of the error" in answer(report)
    shares = [x for x in report.document() if isinstance(x, TableBlock)][-1]
    assert [[cell.text for cell in row] for row in shares.rows] == [
        ["norm", "backward", "90%", "model.py:7"],
        ["norm", "forward", "10%", "model.py:7"],
    ]


def test_safe_loss_scales_are_shown():
    report = step([gradient("fc.weight")], loss_scale_range=(8.0, 2.0**20))
    assert "The loss scale is 1, and the safe ones are 2^3 to 2^20." in answer(report)
    report = step([gradient("fc.weight")], loss_scale_range=(0.25, 2.0**20))
    assert "loss scale" not in answer(report)
    assert "loss scales 2^-2 to 2^20 are safe" in prose(report)
    for other in (
        Comparison(**vars(report)),
        Verdict(**vars(report), passed=True, violations=[], budget=["a limit"]),
    ):
        assert "Safe loss scales: 2^-2 to 2^20 for float16." in prose(other)


def test_a_large_models_dtypes_stand_side_by_side():
    report = step(llama(30))
    (own,) = report.runs
    both = replace(report, runs=[own, replace(own, dtype="bfloat16", label="bfloat16")])
    assert table(both, "kind")[KINDS[1]] == {"kind": KINDS[1], "float16": "2.0", "bfloat16": "2.0"}


def test_a_failing_check_shows_the_worst_of_like_violations():
    verdict = nnprec.check(NETWORK, gradients=True, dtype="bfloat16", min_digits=5)
    assert len(verdict.violations) == 4
    worst = min(verdict.violations, key=lambda each: each.value)

    def missed(everything):
        notices = (x for x in verdict.document(everything) if isinstance(x, Notice))
        return [notice for notice in notices if notice.tag == "missed"]

    (notice,) = missed(False)
    assert notice.title == f"min_digits in {worst.layer}, bfloat16"
    assert "in its worst batch" in notice.lines[0]
    assert notice.lines[-1] == "Likewise in 3 more gradients."
    assert len(missed(True)) == 4
    cases = ElementTree.fromstring(verdict.to_junit()).findall(".//testcase")
    assert {x.get("name"): x.find("failure") is not None for x in cases} == {
        "loss": False,
        **{f"grad/{name}": True for name in PARAMETERS},
    }


def test_compare_has_the_median_the_worst_and_the_loss():
    dtypes, train = ["float32", "bfloat16"], {"targets": TARGETS}
    report = nnprec.compare(NETWORK, gradients=True, dtype=dtypes, train=train)
    for own in report.runs:
        loss, *digits = (output.digits for output in own.outputs)
        row = table(report, "dtype")[own.dtype]
        expected = [f"{x:.2f}" for x in (np.median(digits), min(digits), loss)]
        assert [row[x] for x in ("median", "worst", "loss")] == expected
        shown = [row[own.dtype] for row in table(report, "gradient").values()]
        assert shown == [f"{x:.1f}" for x in digits]


def test_the_csv_has_each_gradient(analysed):
    rows = {x["output"]: x for x in csv.DictReader(io.StringIO(analysed.to_csv())) if x["output"]}
    assert [*rows] == ["loss", *(f"grad/{name}" for name in PARAMETERS)]
    assert rows["loss"]["pass"] == "forward"
    for output in analysed.runs[0].outputs[1:]:
        row = rows[output.tensor]
        assert (float(row["gain"]), float(row["digits"])) == (output.gain, output.digits)
        assert (row["pass"], row["health"]) == ("backward", "works")


def test_varying_the_loss_scale():
    options = {"gradients": True, "dtype": "float16", "vary": {"train.loss_scale": [1e-9, 256]}}
    report = nnprec.compare(NETWORK, min_digits=1, **options)
    assert [row["budget"] for row in table(report, "train.loss_scale").values()] == [
        "missed",
        "met",
    ]
    assert [x["step"]["loss_scale"] for x in json.loads(report.to_json())["variants"]] == [
        1e-9,
        256,
    ]
    assert "underflow" in report.to_csv().splitlines()[0]
    assert "dense1.weight" in table(report, "gradient", everything=True)
    with pytest.raises(nnprec.UserError, match="--train also sets"):
        nnprec.compare(NETWORK, train={"loss_scale": 2}, **options)


def test_a_baseline_must_be_of_the_same_step(analysed):
    options = {"dtype": "bfloat16", "baseline": analysed}
    assert nnprec.check(NETWORK, gradients=True, train={"targets": TARGETS}, **options)
    for own, cause in [
        ({}, "made with --gradients"),
        ({"gradients": True}, "loss is mse, and this run's is projection"),
        ({"gradients": True, "train": {"targets": TARGETS, "batch_size": 8}}, "batch_size is 24"),
    ]:
        with pytest.raises(nnprec.UserError, match=cause):
            nnprec.check(NETWORK, **own, **options)


def test_a_dump_has_each_batch_in_the_parameters_shape(tmp_path):
    path, train = tmp_path / "dump.npz", {"targets": TARGETS, "batch_size": 8}
    nnprec.analyze(NETWORK, gradients=True, dtype="float32", train=train, dump=path)
    with np.load(path) as dump:
        hidden, y = dump["reference/dense1.tanh"], dump["reference/dense2"]
        expected = 2 * (y - TARGETS.reshape(3, 8, 1)).swapaxes(1, 2) @ hidden / 8
        assert dump["simulated/grad/dense2.weight"].shape == (3, 1, 8)
        np.testing.assert_allclose(dump["reference/grad/dense2.weight"], expected, atol=1e-6)


def test_the_picture_has_each_blocks_median(monkeypatch):
    from matplotlib.figure import Figure

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    next(x for x in step(llama(30)).document() if isinstance(x, Gallery)).draw()
    measured, predicted, *_ = drawn[0].axes[0].lines
    np.testing.assert_allclose(measured.get_ydata(), 2 + np.arange(30) / 100)
    np.testing.assert_allclose(predicted.get_ydata(), 2.01 + np.arange(30) / 100)


def test_names_stay_text():
    names = [*AWKWARD_NAMES, *CONTROL_NAMES]
    report = step([gradient(name, 2 + i / 10) for i, name in enumerate(names)])
    text = report.to_text(width=200)
    assert text.replace("\n", "").isprintable()
    assert all(visible(name) in text for name in names)
    assert "<script>" not in report.to_html() + report.to_markdown()
    cases = ElementTree.fromstring(report.to_junit()).findall(".//testcase")
    assert [x.get("name") for x in cases[1:]] == [f"grad/{visible(name)}" for name in names]


def test_varied_loss_scales_give_one_safe_range_and_speak_of_the_worst_gradient():
    options = {"gradients": True, "dtype": "float16", "vary": "train.loss_scale=1,8"}
    report = nnprec.compare(NETWORK, **options)
    assert "digits of the worst gradient at" in prose(report)
    assert re.search(r"Safe loss scales: \S+ to \S+ for float16\.", prose(report))


def test_a_steps_table_blames_the_layer_that_its_finding_does():
    layers = [layer("fc1", share=0.9), layer("fc2", share=0.1)]
    cause = replace(finding("fc2"), blamed=["fc1", "fc2"])
    report = step([gradient("fc1.weight")], layers, findings=[cause])
    (rows, *_) = (x.rows for x in Comparison(**vars(report)).document() if hasattr(x, "rows"))
    assert rows[0][-1].text == "fc2"
