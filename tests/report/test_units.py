"""The tables and pictures that answer in the user's own units."""

from dataclasses import replace

import numpy as np
import pytest

import nnprec
from nnprec.report.document import Gallery, TableBlock
from nnprec.report.limited import LimitedFigure, limited_cell
from tests.questions.analyze.test_converter import Motor, analyze, rms


def table(report, first, everything=False):
    """The columns of the table whose first title this is."""
    blocks = (x for x in report.document(everything) if isinstance(x, TableBlock))
    found = next((x for x in blocks if x.columns[0].title == first), None)
    return found and {x.title: [cell.text for cell in x.cells] for x in found.columns}


def numbers(texts):
    return [float(text.replace(",", "")) for text in texts]


def captions(report):
    (gallery,) = (x for x in report.document() if isinstance(x, Gallery))
    return " ".join(picture.caption for picture in gallery.draw())


def test_each_quantity_of_an_output_has_its_own_row():
    motor = Motor()
    shown, errors = table(analyze(motor.model(8)), "output"), motor.errors(8)
    assert shown["output"] == ["y[0]", "y[1]"]
    assert numbers(shown["typical"]) == pytest.approx(rms(errors), rel=5e-3)
    assert numbers(shown["mean"]) == pytest.approx(errors.mean(0), rel=5e-3)
    assert numbers(shown["largest"]) == pytest.approx(abs(errors).max(0), rel=5e-3)


def test_wide_outputs_and_many_outputs_take_few_rows():
    wide = analyze({"input": 20, "layers": [{"type": "tanh", "name": "y"}]}, "float16")
    assert table(wide, "output")["output"] == ["y"]
    assert len(table(wide, "output", everything=True)["output"]) == 20
    (run,) = wide.runs
    outputs = [run.output, *(replace(run.output, tensor=f"past.{i}") for i in range(40))]
    assert table(replace(wide, runs=[replace(run, outputs=outputs)]), "output")["output"] == ["y"]


def test_logits_and_predictions_have_no_such_table():
    model = {"input": 20, "layers": ["tanh"]}
    assert table(analyze(model, "float16", output_kind="logits"), "output") is None
    assert table(analyze(model, "float16", measure=False), "output") is None


def test_each_input_shows_the_error_that_it_causes_in_the_output():
    weights, stds = np.array([3.0, -0.5, 0]), np.array([0.01, 0.2, 1])
    layer = {"type": "dense", "name": "y", "units": 1, "weight": [weights], "bias": [50]}
    input = {"columns": ["a", "b", "c"], "distribution": "normal", "noise": {"std": stds}}
    report = analyze({"input": input, "layers": [layer]}, samples=4000)
    shown = table(report, "input")
    assert shown["input"] == ["a", "b", "c"]
    assert numbers(shown["error"]) == pytest.approx(stds, rel=0.04)
    assert numbers(shown["in y"]) == pytest.approx(abs(weights) * stds, rel=0.04)
    typical = numbers(table(report, "layer")["typical error"])
    assert typical[-1] == pytest.approx(np.hypot(0.03, 0.1), rel=0.04)


def test_the_inputs_chart_replaces_shares_that_would_be_one_bar():
    model = Motor().model(8)
    alone = captions(analyze(model, "float32", min_digits=2))
    assert "Each input's digits" in alone
    assert "by layer and source" not in alone
    assert "by layer and source" in captions(analyze(model, "bfloat16"))


def test_vary_shows_the_feature_that_is_nearest_its_limit():
    motor, limits, bits = Motor(), [0.002, 50], [6, 9, 12]
    options = {"dtype": "float64", "vary": {"input.quantize.bits": bits}}
    report = nnprec.compare(motor.model(), budget={"max_abs_error": limits}, **options)
    shown = table(report, "input.quantize.bits")
    largest = [abs(motor.errors(each)[:, 0]).max() for each in bits]
    texts, features = zip(*(text.split(" in ") for text in shown["max_abs_error"]), strict=True)
    assert (numbers(texts), {*features}) == (pytest.approx(largest, rel=5e-3), {"[0]"})
    assert shown["budget"] == ["met" if error <= limits[0] else "missed" for error in largest]
    assert "The figure that max_abs_error limits" in captions(report)


def test_vary_shows_the_low_end_of_the_digits_and_a_layers_own_limit():
    motor, budget = Motor(), ["min_digits=2", "layers.input.max_abs_error=1e-3"]
    options = {"dtype": "float64", "vary": "input.quantize.bits=6,9", "budget": budget}
    report = nnprec.compare(motor.model(), **options)
    shown = table(report, "input.quantize.bits")
    lows = [run.output.digits_interval[0] for run in report.runs]
    assert numbers(shown["min_digits"]) == pytest.approx(lows, abs=0.005)
    largest = [abs(motor.converted(bits) - motor.x).max() for bits in (6, 9)]
    assert numbers(shown["max_abs_error in input"]) == pytest.approx(largest, rel=5e-3)


@pytest.mark.parametrize(
    ("figure", "text", "tone"), [(0.04999, "0.0500", "plain"), (0.050004, "0.050004", "bad")]
)
def test_a_figure_is_never_rounded_to_the_other_side_of_its_limit(figure, text, tone):
    cell = limited_cell(LimitedFigure("max_abs_error", figure, 0.05, None))
    assert (cell.text, cell.tone) == (text, tone)


def test_a_cosine_is_not_rounded_to_one():
    assert limited_cell(LimitedFigure("min_cosine", 0.999974, 0.99, None)).text == "0.999974"
