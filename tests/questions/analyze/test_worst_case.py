"""`input.range`, against arithmetic that is done by hand in NumPy."""

import csv
import json
import re

import numpy as np
import pytest

import nnprec
from nnprec.data.draws import DrawnInput
from nnprec.report.output_errors import rounded_up
from tests.frontends.onnx.building import parse, save
from tests.prove.plants import planted

W1, B1 = np.array([[0.7, -1.3], [0.4, 0.9], [-1.1, 0.2]]), np.array([0.1, -0.3, 0.25])
W2 = np.array([[1.2, -0.8, 0.6], [0.03, 0.02, -0.05]])
RANGE = [[-1, 1.5], [0, 2]]


def controller(**input):
    return {
        "input": {"range": RANGE, "samples": 8, **input},
        "layers": [
            {
                "type": "dense",
                "name": "fc",
                "units": 3,
                "weight": W1,
                "bias": B1,
                "activation": "relu",
            },
            {"type": "dense", "name": "out", "units": 2, "weight": W2, "bias": False},
        ],
    }


def by_hand(x, fraction_bits=None):
    def stored(v):
        return v if fraction_bits is None else np.rint(v * 2**fraction_bits) / 2**fraction_bits

    hidden = stored(stored(x) @ stored(W1).T + stored(B1))
    return hidden, stored(np.maximum(hidden, 0) @ stored(W2).T)


def errors_at(x, fraction_bits):
    return np.abs(by_hand(x, fraction_bits)[1] - by_hand(x)[1])


def whole_grid(fraction_bits):
    """Both ends of every cell."""
    ties = [
        np.arange(low, high, 2.0**-fraction_bits) + 2.0 ** -(fraction_bits + 1)
        for low, high in RANGE
    ]
    axes = [np.r_[x - 1e-12, x + 1e-12, ends] for x, ends in zip(ties, RANGE, strict=True)]
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)


def test_the_true_worst_error_lies_between_the_one_found_and_the_one_proved():
    run = nnprec.analyze(controller(), dtype="q4.6").runs[0]
    case, grid = run.worst_case, whole_grid(6)
    true = errors_at(grid, 6).max(0)
    assert 0.97 * true.max() <= case.error <= true.max() + 1e-9 <= case.proved_error + 1e-9
    assert case.proved_error < 1.5 * true.max()
    assert errors_at(np.array(case.input), 6).max() == pytest.approx(case.error)
    assert (np.array(run.output.feature_proved_errors) >= true).all()
    low, high = run.layers[1].proved_range
    hidden = by_hand(grid, 6)[0]
    assert (
        1.1 * hidden.min() < low <= hidden.min() + 2**-7
        and hidden.max() - 2**-7 <= high < 1.1 * hidden.max()
    )
    assert (case.reason, case.overflowing) == (None, [])


def test_max_abs_error_counts_the_worst_input():
    data = np.array([[0.5, 1.0], [0.25, 0.5]])
    limit = 1.2 * errors_at(data, 6).max()
    model = controller(samples=2)
    assert not nnprec.check(model, dtype="q4.6", data=data, budget={"max_abs_error": limit})
    del model["input"]["range"]
    assert nnprec.check(model, dtype="q4.6", data=data, budget={"max_abs_error": limit})


def test_max_proved_error_holds_the_bound_of_each_feature():
    first, second = nnprec.analyze(controller(), dtype="q4.4").runs[0].output.feature_proved_errors

    def misses(limit):
        report = nnprec.check(controller(), dtype="q4.4", budget={"max_proved_error": limit})
        return [(x.rule, x.value) for x in report.violations]

    assert misses(first) == misses([first, second]) == []
    assert misses(0.99 * first) == [("max_proved_error", first)]
    assert misses([first, 0.99 * second]) == [("max_proved_error", second)]


def test_an_overflow_that_no_sample_shows():
    model, data = controller(samples=2), np.array([[0.0, 0.1], [0.1, 0.2]])
    report = nnprec.analyze(model, dtype="q2.14", data=data)
    assert "fc" in report.runs[0].worst_case.overflowing and "may overflow" in report.to_text()
    wrapped = nnprec.check(
        model, dtype="q2.14", data=data, set={"overflow": "wrap"}, budget={"max_proved_error": 99}
    )
    case = json.loads(wrapped.to_json())["runs"][0]["worst_case"]
    assert not wrapped and case["proved_error"] is None and "wrap" in case["reason"]
    assert case["error"] > 1


@pytest.mark.parametrize(
    ("layer", "keys"),
    [
        ({"type": "dense", "units": 1, "weight": [[0.5]]}, {"operands": "q2.6"}),
        ({"type": "standardize", "mean": [-6], "std": [4]}, {"compute": "storage"}),
        ({"type": "gelu_tanh"}, {"compute": "storage"}),
    ],
)
def test_an_overflow_on_the_way_to_a_result_that_fits(layer, keys):
    """7 is past q2.6, and both 7 + 6 and 7^3 are past q4.8."""
    model = {"input": {"range": [[0, 7]]}, "layers": [{**layer, "name": "f"}]}
    report = nnprec.analyze(model, dtype="q4.8", set=keys, data=[[0.5], [1.0]])
    assert report.runs[0].worst_case.overflowing == ["f"]
    assert "a step inside f" in report.to_text(width=200)


def test_a_softmax_whose_sum_wraps_has_no_bound():
    """Six powers of nearly 1 add up to more than 4."""
    model = {"input": {"shape": 6, "range": [-0.1, 0.1], "samples": 4}, "layers": ["softmax"]}
    case = nnprec.analyze(model, dtype="ap_fixed<16,3>").runs[0].worst_case
    assert case.error > 0.5 and case.proved_error is None and "wrap" in case.reason


def test_a_bound_that_the_search_exceeds_is_withdrawn():
    with planted("a bias"):
        model = {"input": {"range": [[0, 0]]}, "layers": [{"type": "dense", "units": 1}]}
        model["layers"][0] |= {"weight": [[1.0]], "bias": [0.3]}
        case = nnprec.analyze(model, dtype="q4.2").runs[0].worst_case
    assert case.proved_error is None and "a fault in nnprec" in case.reason


def test_headroom_is_no_warning_where_nothing_can_overflow():
    def codes(**input):
        report = nnprec.analyze(controller(**input), dtype="q3.10", data=[[1.5, 2.0], [-1.0, 2.0]])
        return {finding.code for finding in report.runs[0].findings}

    model = {"samples": 2, "shape": 2}
    assert "low_headroom" not in codes(**model)
    assert "low_headroom" in codes(**model, range=[-9, 9]) & codes(**model, noise=1e-6)


def test_the_csv_has_the_figures_of_the_range():
    report = nnprec.analyze(controller(), dtype="q4.6")
    *_, last = csv.DictReader(report.to_csv().splitlines())
    case, (low, high) = report.runs[0].worst_case, report.runs[0].layers[-1].proved_range
    found = [float(last[x]) for x in ("worst_error", "proved_error", "proved_low", "proved_high")]
    assert found == [case.error, case.proved_error, low, high]


def test_the_bound_does_not_depend_on_the_samples():
    """Or a plan that just meets its limit could fail `check` on other data."""
    inputs = [{"samples": count} for count in (2, 50, 300)]
    runs = [nnprec.analyze(controller(**x), dtype="q4.5").runs[0] for x in inputs]
    assert len({tuple(run.output.feature_proved_errors) for run in runs}) == 1


def test_a_range_that_ends_at_a_power_of_two_has_the_last_place_below_it():
    model = {"input": {"range": [[0, 1]], "samples": 4}, "layers": ["identity"]}
    case = nnprec.analyze(model, dtype="float16").runs[0].worst_case
    assert case.proved_error == pytest.approx(2**-12)


def test_where_nothing_can_be_proved_the_search_still_runs():
    report = nnprec.check(controller(), dtype="int8", budget={"max_proved_error": 99})
    case = report.runs[0].worst_case
    assert not report and case.proved_error is None and "int8" in case.reason
    assert case.error >= report.runs[0].layers[-1].max_abs_error


def test_a_label_that_is_looked_up_leaves_the_scores_proved(tmp_path):
    text = "(float[N,2] x) => (int64 label, y) { i = ArgMax<axis=1>(x) label = Gather(names, i) "
    model = parse(text + "y = Relu(x) }", names=np.int64([7, 9]))
    network = {"onnx": save(tmp_path, model), "input": {"range": [-1, 1]}}
    case = nnprec.analyze(network, dtype="q4.4").runs[0].worst_case
    assert case.error <= case.proved_error == pytest.approx(2**-5)


def test_each_input_has_its_own_range_and_step(tmp_path):
    model = parse("(float[N,1] rpm, float[N,1] volts) => (y) { y = Sub(rpm, volts) }")
    input = {"range": {"Volts": [20, 28], "rpm": [0, 6000]}}
    network = {"onnx": save(tmp_path, model), "input": input}
    input["quantize"] = {"step": {"rpm": 2, "volts": 0.5}}
    run = nnprec.analyze(network, dtype="float64").runs[0]
    assert run.worst_case.proved_error == pytest.approx(1.25)
    assert run.output.proved_range == pytest.approx((-28, 5980), abs=1.3)
    del input["range"]["rpm"]
    with pytest.raises(nnprec.UserError, match="`range` has nothing for 'rpm'"):
        nnprec.analyze(network)


def test_the_converter_is_inside_the_bound_and_noise_is_not():
    quantize = {"bits": 4, "range": RANGE}
    quiet = nnprec.analyze(controller(quantize=quantize), dtype="exact").runs[0].worst_case
    low, high = np.transpose(RANGE)
    x = np.random.default_rng(0).uniform(low, high, (100_000, 2))
    levels = low + np.rint((x - low) / (high - low) * 15) / 15 * (high - low)
    true = np.abs(by_hand(levels)[1] - by_hand(x)[1]).max()
    assert true <= quiet.error <= quiet.proved_error < 1.3 * true
    noisy = nnprec.analyze(controller(quantize=quantize, noise=1.0), dtype="exact")
    assert noisy.runs[0].worst_case.proved_error < 1.3 * true
    assert "leave out `input.noise`" in noisy.to_text(width=200)


@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
def test_a_plan_is_proved_and_covers_the_range(overflow):
    model, data = controller(samples=2), np.array([[0.0, 0.1], [0.1, 0.2]])
    options = {"data": data, "budget": {"max_proved_error": 1e-3}}
    report = nnprec.plan(model, dtype="fixed", set={"overflow": overflow}, **options)
    run = report.runs[0]
    assert 1e-3 / 4 < run.worst_case.proved_error <= 1e-3 and not run.worst_case.overflowing
    assert nnprec.check(model, precision=report, **options)
    assert re.search(r"largest +proved.*\n *input .* 0\.200 +2\.0\d", report.to_text(width=200))
    del model["input"]["range"], model["input"]["samples"]
    assert nnprec.check(model, precision=report, data=whole_grid(5), budget={"max_abs_error": 1e-3})


@pytest.mark.parametrize(
    ("input", "options", "message"),
    [
        ({"samples": 1}, {"data": [[0, 2.5]]}, r"sample 0 has 2.5 for feature 1, .* \[0, 2\]"),
        ({"distribution": "normal"}, {}, "outside its `range`"),
        ({"range": [[0, 1], [2, 1]]}, {}, "`range` for feature 1 must rise"),
        ({"range": [[0, 1]] * 3, "shape": 2}, {}, "a list of 3"),
        ({"range": None, "shape": 2}, {"budget": {"max_proved_error": 1}}, "needs `input.range`"),
        ({}, {"budget": {"max_proved_error": [1, 2, 3]}}, "3 limits"),
        ({}, {"budget": {"layers.fc.max_proved_error": 1}}, "'fc' is not one"),
    ],
)
def test_mistakes(input, options, message):
    with pytest.raises(nnprec.UserError, match=message):
        nnprec.check(controller(**input), dtype="float16", **{"min_digits": 1, **options})


def test_an_end_as_float32_stores_it_is_inside():
    model = controller(range={"a": [0.1, 0.7], "b": [0.1, 0.7]}, columns=["a", "b"], samples=1)
    report = nnprec.analyze(model, dtype="float16", data=np.float32([[0.1, 0.7]]))
    assert report.runs[0].layers[0].proved_range[1] >= 0.7 and "a = " in report.to_text(width=200)


@pytest.mark.parametrize(("bound", "text"), [(0.12301, "0.124"), (0.125, "0.125"), (9.991, "10.0")])
def test_a_printed_bound_is_rounded_up(bound, text):
    assert rounded_up(bound) == text


BOXED = {
    "input": {"shape": 3, "range": [-1, 1]},
    "layers": [{"type": "dense", "units": 6, "activation": "tanh"}, {"type": "dense", "units": 2}],
}


def test_a_proof_says_how_far_it_is():
    seen = []
    nnprec.analyze(BOXED, dtype="q6.10", progress=lambda *state: seen.append(state))
    parts = [done / total for stage, done, total in seen if stage == "Proving a bound"]
    assert parts == sorted(parts) and parts[0] == 0 < parts[-1] < 1


def test_the_worst_samples_are_not_drawn_one_by_one(monkeypatch):
    reads, read = [], DrawnInput.read
    monkeypatch.setattr(DrawnInput, "read", lambda *x: reads.append(x) or read(*x))
    assert nnprec.analyze(BOXED, dtype="q6.10", samples=5000).runs[0].worst_case
    assert len(reads) < 50
