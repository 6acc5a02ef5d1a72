"""`plan --export NAME.c` and `--accumulator-bits`."""

import re

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from tests.firmware.random_plans import COMPILER, SANITISED, results_of_c, simulated

pytestmark = pytest.mark.skipif(not COMPILER, reason="there is no C compiler")

LOW, HIGH = np.array([[0, 20, -0.05], [6000, 28, 0.05]])
MEAN, STD = (LOW + HIGH) / 2, (HIGH - LOW) / 3.4
RANDOM = np.random.default_rng(0)
READINGS = RANDOM.uniform(LOW, HIGH, (200, 3))
FIRST, SECOND = RANDOM.normal(size=(12, 3)) / 2, RANDOM.normal(size=(1, 12)) / 2
SMALL_PROCESSOR = {"dtype": "fixed", "word_lengths": "8,16", "accumulator_bits": 32}
LIMIT = 0.01


def motor(scaler, activation="tanh"):
    """Without a scaler, its statistics are in the first layer's weights."""
    weight = FIRST if scaler else FIRST / STD
    bias = np.zeros(12) if scaler else -weight @ MEAN
    layers = [
        {"type": "dense", "units": 12, "weight": weight.tolist(), "bias": bias.tolist()},
        activation,
        {"type": "dense", "units": 1, "weight": SECOND.tolist(), "bias": False},
    ]
    if scaler:
        layers.insert(0, {"type": "standardize", "mean": MEAN.tolist(), "std": STD.tolist()})
    return {"input": {"range": np.transpose([LOW, HIGH]).tolist()}, "layers": layers}


def true(readings):
    return np.tanh((readings - MEAN) / STD @ FIRST.T) @ SECOND.T


@pytest.mark.parametrize("scaler", [True, False])
def test_rpm_and_amps_fit_16_bit_words_and_32_bit_sums(tmp_path, scaler):
    model, stored = motor(scaler), tmp_path / "plan.yaml"
    options = {"data": READINGS, "budget": {"max_proved_error": LIMIT}}
    report = nnprec.plan(model, **SMALL_PROCESSOR, **options, out=stored, export=tmp_path / "net.c")
    source, firmware = (tmp_path / "net.c").read_text(), report.plan.firmware
    assert not re.search(r"int64|INT64|long", source)
    assert "typedef int16_t net_input_t" in (tmp_path / "net.h").read_text()
    assert max(x.bits for x in report.plan.accumulators.values()) <= firmware.widest_bits <= 32
    assert re.search(r"\d B of flash, .* \d+ B of RAM", report.document()[0].text)

    fresh = np.vstack([RANDOM.uniform(LOW, HIGH, (3000, 3)), report.runs[0].worst_case.input])
    found = results_of_c(tmp_path, fresh, SANITISED)
    errors = abs(found - true(fresh))
    assert errors.max() <= report.runs[0].worst_case.proved_error <= LIMIT
    assert errors[-1] == pytest.approx(report.runs[0].worst_case.error)
    np.testing.assert_array_equal(found, simulated(tmp_path, model, fresh, precision=stored))

    # The stored plan says all that the C does.
    assert nnprec.check(model, **options, precision=stored, export=tmp_path / "net.c")
    assert (tmp_path / "net.c").read_text() == source


def test_a_narrow_accumulator_holds_every_partial_sum():
    weights = np.ones((1, 40)) * 0.9
    model = {"layers": [{"type": "dense", "units": 1, "weight": weights.tolist(), "bias": False}]}
    data = RANDOM.uniform(-1, 1, (64, 40))
    plan = nnprec.plan(
        model, data=data, dtype="fixed", word_lengths=12, accumulator_bits=24, min_digits=1
    ).plan
    fraction_bits = int(plan.layers["dense1"]["weights"].partition(".")[2])
    largest = 2**11 * np.rint(weights * 2**fraction_bits).sum()
    assert 2**22 < largest <= 2**23


def test_tables_are_no_finer_than_the_budget_needs():
    def step(limit):
        options = {"data": READINGS, "budget": {"max_abs_error": limit}}
        plan = nnprec.plan(motor(True), **{**SMALL_PROCESSOR, "word_lengths": 16}, **options).plan
        return int(plan.layers["tanh1"]["table_step"].partition("/")[2])

    assert step(0.1) <= 4 < 16 <= step(0.002)


def test_a_feature_that_outgrows_its_shift_may_overflow():
    def worst_case(shifts):
        keys = {"dtype": "q4.12", "layers": {"input": {"storage": "q1.15", "shifts": shifts}}}
        return nnprec.analyze(motor(False), data=READINGS, precision=keys).runs[0].worst_case

    assert "input" not in worst_case([13, 5, -4]).overflowing
    assert "input" in worst_case([13, 5, -5]).overflowing


def test_no_plan_writes_nothing(tmp_path):
    options = {"data": READINGS, "min_digits": 7, "export": tmp_path / "net.c"}
    assert nnprec.plan(motor(True, "relu"), **SMALL_PROCESSOR, **options).plan is None
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("activation", "options", "cause"),
    [
        ("layer_norm", SMALL_PROCESSOR, "cannot write C: 'layer_norm1'"),
        ("relu", {**SMALL_PROCESSOR, "set": "rounding=stochastic"}, "stochastically"),
        ("relu", {"accumulator_bits": 32}, "needs --dtype fixed"),
        ("relu", {"dtype": "fixed", "accumulator_bits": 65}, "from 8 to 64"),
        ("relu", {"export": "net.c"}, "needs --dtype fixed"),
    ],
)
def test_refusals(activation, options, cause):
    with pytest.raises(UserError, match=cause):
        nnprec.plan(motor(True, activation), data=READINGS, min_digits=2, **options)
