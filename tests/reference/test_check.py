"""The reference is checked by mpmath, and replaced where it is not good enough."""

import mpmath
import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from nnprec.numerics import float64
from tests.networks import SUITE, mlp, run_of, write


@pytest.mark.parametrize("name", ["gelu", "wide"])
def test_float64_is_judged_by_28_digits_or_more(tmp_path, name):
    report = nnprec.analyze(write(tmp_path, **SUITE[name]()), dtype="float64", samples=16)
    assert report.reference.verified_digits >= 28


def test_all_references_agree_and_leave_mpmath_s_precision_alone(tmp_path):
    path = write(tmp_path, [*mlp(6, 4, activation="gelu"), "layer_norm", "softmax"], shape=5)
    kinds, before = ["float64", "double-double", "mpmath"], mpmath.mp.dps
    reports = [nnprec.analyze(path, dtype="float32", samples=12, reference=kind) for kind in kinds]
    assert [report.reference.kind for report in reports] == kinds
    assert np.ptp([report.runs[0].output.digits for report in reports]) < 1e-6
    assert mpmath.mp.dps == before


@pytest.mark.parametrize("width", [4, 40_000])
def test_a_reference_that_shares_the_simulation_s_error_is_replaced(tmp_path, width):
    """log(1 + exp(-50)) is 0 in float32 and in float64 alike."""
    path = write(tmp_path, [{"type": "softplus", "variant": "naive"}], data=[[-50.0] * width])
    report = nnprec.analyze(path, dtype="float32")
    assert report.reference.kind != "float64"
    assert report.runs[0].output.digits == 0
    with pytest.raises(UserError, match="reference"):
        nnprec.analyze(path, dtype="float32", reference="float64")


@pytest.mark.parametrize(("error", "least", "most"), [(0, 14, 16), (1e-9, 8.9, 10)])
def test_a_model_too_large_for_mpmath_has_single_steps_checked(
    tmp_path, monkeypatch, error, least, most
):
    monkeypatch.setitem(float64.FUNCTIONS, "tanh", lambda x: np.tanh(x) * (1 + error))
    path = write(tmp_path, mlp(400, 400, 4, activation="tanh"), shape=400)
    check = nnprec.analyze(path, dtype="float16", samples=2).reference
    assert "single steps" in check.method
    assert least <= check.verified_digits <= most


def test_float64_may_not_judge_itself(tmp_path):
    with pytest.raises(UserError, match="cannot judge"):
        run_of(write(tmp_path, mlp(2), shape=2), "float64", reference="float64")


def test_a_job_that_mpmath_would_not_finish_is_refused(tmp_path):
    with pytest.raises(UserError, match="hours"):
        run_of(
            write(tmp_path, mlp(1000, 1000), shape=1000),
            "float32",
            reference="mpmath",
            samples=10**5,
        )


@pytest.mark.parametrize(("width", "kind"), [(1, "float64"), (2, "double-double")])
def test_a_softmax_of_one_value_is_no_cancellation(tmp_path, width, kind):
    """Two values that float64 cannot tell apart may yet differ."""
    rows = np.ones((1, 40_000, width)).tolist()
    report = nnprec.analyze(write(tmp_path, ["tanh", "softmax"], data=rows), dtype="float16")
    assert "single steps" in report.reference.method
    assert report.reference.kind == kind
