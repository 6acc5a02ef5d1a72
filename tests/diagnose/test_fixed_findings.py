"""Findings and remedies in fixed point."""

import numpy as np
import pytest

import nnprec
from tests.networks import dense, mlp

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(1, 4, (64, 2))
NORMAL = RANDOM.normal(size=(64, 8))


def run_of(layers, data, dtype, *settings):
    return nnprec.analyze({"layers": layers}, data=data, dtype=dtype, set=settings).runs[0]


def grave(run):
    return [(x.code, x.severity, x.layer) for x in run.findings if x.severity != "info"]


def fc(*rows, **keys):
    return dense(len(rows), name="fc", weight=rows, bias=[0] * len(rows), **keys)


BELOW_THE_RANGE = [fc([-7.1, -7.3], [0.3, 0.7], activation="relu")]


@pytest.mark.parametrize(
    ("precision", "cure"),
    [(["q6.10", "overflow=wrap"], "q7.9"), (["ap_fixed<16,6>"], "ap_fixed<16,7>")],
)
def test_sums_that_wrap_before_a_relu_destroy_the_output(precision, cure):
    run = run_of(BELOW_THE_RANGE, X, *precision)
    assert run.output.digits == 0
    assert grave(run) == [("wraparound", "error", "fc")]
    first = run.findings[0]
    assert first.remedy == f"fc needs 7 integer bits: use {cure}."
    again = run_of(BELOW_THE_RANGE, X, *precision, *first.trial.settings)
    assert again.output.digits == pytest.approx(first.trial.digits) and again.output.digits > 2.5


def test_saturation_that_hides_them_is_a_warning():
    run = run_of(BELOW_THE_RANGE, X, "q6.10")
    assert run.output.digits > 3
    assert grave(run) == [("wraparound", "warning", "fc")]
    assert "0.0 digits" in run.findings[0].message and "use q7.9" in run.findings[0].remedy


@pytest.mark.parametrize(
    ("dtype", "cure"),
    [("q6.10", "q7.9"), ("ap_fixed<16,6,AP_RND,AP_SAT>", "ap_fixed<16,7,AP_RND,AP_SAT>")],
)
def test_over_half_of_the_range_is_low_headroom(dtype, cure):
    run = run_of([fc([3.1, 2.9])], X, dtype)
    assert grave(run) == [("low_headroom", "warning", "fc")]
    assert run.findings[0].remedy.endswith(f"needs 7 integer bits: use {cure}.")
    assert not grave(run_of([fc([3.1, 2.9])], X, cure))


@pytest.mark.parametrize("bounded", ["tanh", "sigmoid", "softmax"])
def test_bounded_values_and_constants_need_no_headroom(bounded):
    layers = [fc([0.9, 0.1], [-0.8, 0.1]), {"type": bounded, "name": "y"}]
    assert not grave(run_of(layers, X, "q5.11", "layers.y=q15", "weights=q15"))


@pytest.mark.parametrize(("overflow", "code"), [("wrap", "wraparound"), ("saturate", "saturation")])
def test_negative_values_in_an_unsigned_format(overflow, code):
    run = run_of([fc([1.1, -0.9])], X, "uq4.12", "weights=q4.12", f"overflow={overflow}")
    assert grave(run)[0] == (code, "error", "fc")
    first = run.findings[0]
    assert "no sign" in first.message and "a sign bit" in first.remedy and first.trial.digits > 2.5


def test_an_accumulator_that_wraps_on_the_way_is_harmless():
    x = RANDOM.uniform(6, 7, (64, 4))
    run = run_of([fc([3.1, 3.1, -2.3, -2.3])], x, "ap_fixed<16,6>")
    roomy = run_of([fc([3.1, 3.1, -2.3, -2.3])], x, "ap_fixed<16,6>", "accumulate=q10.10")
    assert run.output.digits == roomy.output.digits and not grave(run)
    clamped = run_of([fc([3.1, 3.1, -2.3, -2.3])], x, "ap_fixed<16,6,AP_TRN,AP_SAT>")
    assert grave(clamped)[0] == ("saturation", "error", "fc")
    assert clamped.findings[0].trial.digits > 2.5


def test_a_loss_of_precision_gets_fraction_bits():
    first = run_of(mlp(8, 2), NORMAL / 30, "q4.4").findings[0]
    assert "more fraction bits: use q4." in first.remedy and first.trial.digits > 2


@pytest.mark.parametrize(
    ("layer", "x", "formats", "key"),
    [
        (fc([0.71, 0.73], [0.3, 0.7]), X / 300, ["q6.6", "weights=q1.15"], "storage"),
        (fc([0.71, 0.73], [0.3, 0.7]), X / 300, ["q6.6", "weights=q1.31"], "storage"),
        (fc([7.1, 7.3], [0.3, 0.7]), X, ["q6.10", "weights=q4.12"], "storage"),
        (fc([0.0071, 0.0073], [0.003, 0.007]), X * 30, ["q8.16", "weights=q1.5"], "weights"),
        (fc([1.71, 0.73], [0.3, 0.7]), X, ["q6.10", "weights=q1.15"], "weights"),
    ],
)
def test_a_remedy_changes_only_the_key_at_fault(layer, x, formats, key):
    first = run_of([layer], x, *formats).findings[0]
    (setting,) = first.trial.settings
    assert f".{key}=" in setting and first.trial.digits > 2.5
    assert ("`weights`" in first.remedy) == (key == "weights")


@pytest.mark.parametrize("modes", ["", ",RND,SAT"])
@pytest.mark.parametrize("kind", ["fixed", "ufixed"])
def test_hls4ml_s_own_spelling_is_its_arithmetic(kind, modes):
    short, full = (run_of(mlp(8, 2), X, f"{ap}{kind}<16,6{modes}>") for ap in ("", "ap_"))
    assert (short.dtype, short.precision) == (full.dtype, full.precision)
    assert short.precision["rounding"] == ("nearest_up" if modes else "down")
    assert run_of(mlp(8, 2), X, "q8.8", "weights=fixed<8,-1>").precision["weights"] == "fixed<8,-1>"


@pytest.mark.parametrize(
    ("kind", "keys", "fault"),
    [("silu", {"range": 1}, "too narrow"), ("tanh", {"entries": 8}, "too coarse")],
)
def test_a_table_at_fault_is_named(kind, keys, fault):
    first = run_of([{"type": kind, "variant": "table", **keys}], NORMAL, "q4.12").findings[0]
    assert first.severity == "error" and fault in first.message and "table" in first.remedy


@pytest.mark.parametrize("dtype", ["q6.10", "q8.24", "ap_fixed<16,6>", "ap_fixed<24,8,AP_RND>"])
@pytest.mark.parametrize(
    "activation", ["relu", "tanh", {"type": "sigmoid", "variant": "table", "entries": 256}]
)
def test_healthy_networks_raise_no_alarm(dtype, activation):
    assert not grave(run_of(mlp(16, 16, 3, activation=activation), NORMAL, dtype))


def test_assumptions_say_what_is_not_simulated():
    def said(dtype, *settings):
        model = {"layers": [dense(3, "relu"), "sigmoid", {"type": "softmax", "name": "p"}]}
        return " ".join(nnprec.analyze(model, data=X, dtype=dtype, set=settings).assumptions)

    assert "overflow=wrap does nothing in float16" in said("float16", "overflow=wrap")
    assert "wrap" not in said("q6.10", "overflow=wrap")
    assert "not modelled in p:" in said("ap_fixed<16,6>")


@pytest.mark.parametrize("question", [nnprec.check, nnprec.compare])
def test_reports_lead_with_the_absolute_error_that_a_budget_limits(question):
    report = question({"layers": mlp(4, 1)}, data=X, dtype="q6.10", budget={"max_abs_error": 0.05})
    assert f"off by up to {report.runs[0].output.max_abs_error:.3g}" in report.document()[0].text
