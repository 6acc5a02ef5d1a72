"""`plan --max-bits`, against trying every mix."""

from itertools import product

import numpy as np
import pytest

import nnprec
from nnprec.config.budget import BudgetConfig
from nnprec.engine.model import Model, StoredSamples
from nnprec.graph.builder import Builder
from nnprec.ops.linear import dense
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.plan.plan import find_plan
from nnprec.verdict.budget import Budget
from tests.precision.test_recipes_as_served import LANGUAGE_MODEL

UNITS = {"a": 96, "b": 32, "c": 16}
NET = {
    "input": {"shape": 64, "samples": 64},
    "layers": [{"type": "dense", "name": x, "units": n} for x, n in UNITS.items()],
}
COUNT = 65 * 96 + 97 * 32 + 33 * 16


@pytest.fixture(scope="module")
def mixes():
    picks = product(["q4_0", "q8_0", "float16"], repeat=3)
    rules = ({f"layers.{x}": y for x, y in zip(UNITS, each, strict=True)} for each in picks)
    return [nnprec.analyze(NET, dtype="float16", set=x).runs[0] for x in rules]


@pytest.mark.parametrize("bits", [5, 6.5, 9.2, 14])
def test_no_mix_that_fits_is_more_accurate(mixes, bits):
    report = nnprec.plan(NET, max_bits=bits, dtype="q4_0,q8_0,float16")
    (run,) = report.runs
    assert report.plan.bits_per_weight == 8 * run.weight_bytes / COUNT <= bits
    best = max(x.output.digits for x in mixes if 8 * x.weight_bytes / COUNT <= bits)
    assert run.output.digits > best - 0.02


def test_plenty_of_bits_buy_the_widest_dtype():
    assert nnprec.plan(NET, max_bits=32).runs[0].output.digits > 6


def test_too_few_bits_get_the_least_that_will_do(tmp_path):
    report = nnprec.plan(NET, max_bits=3, out=tmp_path / "plan.yaml")
    assert report.plan is None and not (tmp_path / "plan.yaml").exists()
    (miss,) = report.violations
    least = np.ceil(miss.value * 100) / 100
    assert miss.rule == "max_bits" and f"takes {least:g} bits a weight" in str(report)
    assert nnprec.plan(NET, max_bits=least).plan


def test_a_large_model_is_refused_from_its_counts(tmp_path, monkeypatch):
    simulated = nnprec.plan(LANGUAGE_MODEL, max_bits=3).violations[0]
    monkeypatch.setattr("nnprec.questions.plan.max_bits.is_large", lambda _: True)
    monkeypatch.setattr(Setup, "reference", lambda *_: pytest.fail("the model was run"))
    reports = [tmp_path / f"report.{x}" for x in ("json", "md", "csv", "xml", "html")]
    report = nnprec.plan(LANGUAGE_MODEL, max_bits=3, report=reports)
    (miss,) = report.violations
    assert (report.plan, report.runs) == (None, [])
    assert (miss.rule, miss.value) == ("max_bits", simulated.value)
    assert all("The smallest mix takes" in path.read_text() for path in reports)


def test_the_default_candidates_are_those_that_one_runtime_loads():
    for bits in (7, 9, 20):
        plan = nnprec.plan(NET, max_bits=bits).plan
        assert {*plan.layers.values()} <= {"float32", "float16", "q8_0", "q4_0"}


def test_another_budget_must_hold_too():
    assert nnprec.plan(NET, max_bits=9, min_digits=1.5).plan
    assert nnprec.plan(NET, max_bits=5, min_digits=1.5).plan is None


@pytest.mark.parametrize("bits", [0, -1, float("nan"), float("inf"), "4", True])
def test_bits_are_a_positive_number(bits):
    with pytest.raises(nnprec.UserError, match="--max-bits"):
        nnprec.plan(NET, max_bits=bits)


@pytest.mark.parametrize(
    "options",
    [
        {"max_bits": 10},
        {"max_bits": 12, "dtype": "w4a16,q8_0", "set": "weights.group=8"},
        {"min_digits": 2.1, "dtype": "fp8,q8_0,float32"},
    ],
)
def test_a_language_models_plan_file_gives_the_planned_run(tmp_path, options):
    path = tmp_path / "plan.yaml"
    planned = nnprec.plan(LANGUAGE_MODEL, out=path, **options)
    (again,), (run,) = nnprec.analyze(LANGUAGE_MODEL, precision=path).runs, planned.runs
    assert (again.output.digits, again.weight_bytes) == (run.output.digits, run.weight_bytes)
    assert planned.plan.bits_per_weight <= options.get("max_bits", 32)
    assert ("max_bits" in options) == (planned.plan.layers["head"] in ("q8_0", "q4_0", "w4a16"))


def test_a_head_that_is_the_embedding_is_stored_once():
    random, builder = np.random.default_rng(0), Builder()
    tokens = builder.input("tokens", (1, 4), integer=True)
    with builder.layer("embed", "embedding"):
        table = builder.parameter("table", random.normal(size=(40, 32)))
        x = builder.result(table.take(tokens, 0))
    with builder.layer("fc", "dense"):
        x = builder.result(dense(x, builder.parameter("w", random.normal(size=(32, 32)))))
    with builder.layer("head", "dense"):
        y = builder.result(dense(x, table))
    samples = StoredSamples({"tokens": random.integers(0, 40, (8, 4))})
    model = Model("", builder.finish({"y": y}), samples)
    candidates = [Precision({"dtype": x}) for x in ("float32", "q8_0", "q4_0")]
    found = find_plan(
        model, candidates, Budget(model, BudgetConfig.model_validate({})), Setup(), 13
    )
    assert found.plan.layers["fc"] == "q8_0"
    assert found.report.runs[0].weight_bytes == 40 * 32 * 2 + 32 * 34


def test_a_large_module_is_refused_after_one_trace(monkeypatch):
    torch = pytest.importorskip("torch")
    from nnprec.frontends.torch import tracing

    seen, trace = set(), tracing.trace

    def noting(model, inputs, mode, record):
        seen.add(mode)
        return trace(model, inputs, mode, record)

    monkeypatch.setattr(tracing, "trace", noting)
    monkeypatch.setattr("nnprec.questions.plan.max_bits.is_large", lambda _: True)
    torch.manual_seed(0)
    module = torch.nn.Linear(64, 32).eval()
    options = {"model": module, "data": torch.randn(8, 64), "dtype": "q4_0,float16"}
    (miss,) = nnprec.plan(max_bits=4, **options).violations
    assert miss.value == pytest.approx((64 * 4.5 + 16) / 65)
    assert seen == {"float32"}
    assert nnprec.plan(max_bits=miss.value, **options).plan and "float16" in seen
    # A rule of an earlier plan gives way, so it cannot rule a size out.
    earlier = {"layers": {"*": "float32"}}
    seen.clear()
    assert nnprec.plan(max_bits=5, precision=earlier, **options).plan and "float16" in seen
