import json
import math
from dataclasses import replace

import pytest

from nnprec.config.budget import BudgetConfig
from nnprec.diagnose.violations import violations
from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from nnprec.results import IntegerOutput
from nnprec.verdict.baseline import read_baseline
from nnprec.verdict.budget import Budget
from nnprec.verdict.rules import cheapest
from tests.report.samples import VERIFIED, analysis, finding, layer, run

NETWORK = """
input: {shape: 4}
layers:
  - {type: dense, name: left, units: 4}
  - {type: dense, name: right, units: 4, inputs: [input]}
  - {type: add, name: sum, inputs: [left, right]}
  - {type: dense, name: out, units: UNITS}
"""


@pytest.fixture
def budget(tmp_path):
    def make(units=3, **keys):
        (tmp_path / "net.yaml").write_text(NETWORK.replace("UNITS", str(units)))
        model = load_job(tmp_path / "net.yaml").model
        return Budget(model, BudgetConfig.model_validate(keys))

    return make


def measured(digits=3.0, shares=(0.6, 0.3), findings=(), **output):
    """The output's interval starts 0.02 below its digits, and its worst sample 0.4 below."""
    layers = [
        layer("input", 3.68, added_lost_digits=0),
        layer("left", 2.0, shares[0], added_lost_digits=1.68),
        layer("right", 3.3, shares[1], added_lost_digits=0.38),
        layer("sum", 2.5, added_lost_digits=-0.5),
        layer("out", digits, 0.1, **output),
    ]
    return run(layers, findings=findings, agreement=0.98)


def judged(budget, run):
    return violations(budget, analysis(run), run)


@pytest.mark.parametrize(
    ("key", "met", "missed", "value"),
    [
        ("min_digits", 2.98, 2.99, 2.98),
        ("min_worst_sample_digits", 2.6, 2.61, 2.6),
        ("max_lost_digits", 0.69, 0.67, 0.68),
        ("min_agreement", 0.98, 0.99, 0.98),
    ],
)
def test_each_limit(budget, key, met, missed, value):
    assert judged(budget(**{key: met}), measured()) == []
    [violation] = judged(budget(**{key: missed}), measured())
    assert (violation.rule, violation.limit, violation.layer) == (key, missed, "out")
    assert (violation.value, violation.blame) == (pytest.approx(value), "left")


def test_without_an_interval_the_worst_sample_is_held(budget):
    [violation] = judged(budget(min_digits=2.8), measured(digits_interval=None))
    assert violation.value == 2.6


def test_a_near_miss_is_printed_as_a_miss(budget):
    [violation] = judged(budget(min_digits=3), measured(digits_interval=(2.99996, 3.1)))
    assert "2.99996 digits" in violation.message


def test_a_nan_never_passes(budget):
    assert judged(budget(max_lost_digits=9), measured(lost_digits=math.nan))


def test_no_digits_fails_any_budget(budget):
    assert [v.rule for v in judged(budget(min_digits=0), measured(0.0))] == ["no_digits"]


def test_a_finding_takes_the_blame_and_never_makes_a_verdict(budget):
    findings = [finding("right"), finding("left", "warning"), finding("sum", "info")]
    assert judged(budget(min_digits=1), measured(findings=findings)) == []
    assert {v.blame for v in judged(budget(min_digits=9), measured(findings=findings))} == {"right"}


def test_every_output_is_held(budget):
    one = measured()
    other = replace(one.output, name="sum", tensor="hidden", agreement=0.5)
    [violation] = judged(budget(min_agreement=0.9), replace(one, outputs=[one.output, other]))
    assert violation.layer == "sum"


def test_labels_excuse_no_glob_from_its_agreement(budget):
    one = measured()
    output = replace(one.output, agreement=None)
    labels = IntegerOutput(name="pick", tensor="pick", agreement=1.0)
    both = replace(one, output=output, outputs=[output], integer_outputs=[labels])
    assert judged(budget(min_agreement=0.9), both) == []
    with pytest.raises(UserError, match="has no agreement"):
        judged(budget(layers={"out": {"min_agreement": 0.9}}), both)


def test_every_matching_glob_applies(budget):
    rules = {"l*": {"min_digits": 2.5}, "*": {"min_digits": 1}}
    assert [v.layer for v in judged(budget(layers=rules), measured())] == ["left"]


def test_only_a_layer_that_feeds_another_is_blamed_for_it(budget):
    rules = {"right": {"min_digits": 9}, "sum": {"min_digits": 9}}
    assert [v.blame for v in judged(budget(layers=rules), measured())] == ["right", "left"]


def test_an_empty_budget_is_no_budget(budget):
    assert not budget()
    assert budget(min_digits=0)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layers": {"rigth": {"min_digits": 1}}}, r"no layer .* matches 'rigth'"),
        ({"layers": {"left": {}}}, "sets no limit"),
        ({"layers": {"left": {"min_agreement": 1}}}, "only outputs"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_any_run(budget, keys, cause):
    with pytest.raises(UserError, match=cause):
        budget(**keys)


def test_a_missing_figure_is_refused(budget):
    with pytest.raises(UserError, match="cannot be judged"):
        judged(budget(max_lost_digits=1), measured(lost_digits=None))


def test_the_cheapest_is_by_bytes_and_then_by_digits(budget):
    runs = [
        run([layer("out", digits)], dtype, size=size)
        for dtype, digits, size in [
            ("float32", 7, 400),
            ("bfloat16", 2.5, 200),
            ("float16", 3.5, 200),
            ("fp8", 1, 100),
        ]
    ]
    for least, expected in [(0.5, "fp8"), (2, "float16"), (4, "float32"), (8, None)]:
        misses = [miss for each in runs for miss in judged(budget(min_digits=least), each)]
        assert getattr(cheapest(runs, misses), "dtype", None) == expected


@pytest.fixture
def against(budget, tmp_path):
    def make(content):
        path = tmp_path / "baseline.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return replace(budget(), baseline=read_baseline(path, ["float16"], {"out": "out"}))

    return make


def minimal(**output):
    return {"runs": [{"dtype": "float16", "output": {"name": "out", "digits": 3.0} | output}]}


def test_a_baseline_is_a_budget_on_the_drop(against):
    gate = against(analysis(measured(3.0)).to_dict())
    assert gate
    assert judged(gate, measured(2.91)) == judged(gate, measured(5.0)) == []
    [violation] = judged(gate, measured(2.89, shares=(0.5, 0.4)))
    assert (violation.rule, violation.limit) == ("max_drop", 0.1)
    assert violation.value == pytest.approx(0.11)
    assert violation.blame == "right"  # its share grew, although left's is still larger


def test_a_baseline_needs_few_fields_and_may_have_more(against):
    assert judged(against(minimal(later_field=[])), measured(2.0))


def test_a_baseline_saved_by_powershell(against):
    assert judged(against(json.dumps(minimal()).encode("utf-16")), measured(2.0))


def test_an_output_that_stays_exact_has_not_dropped(against):
    assert judged(against(minimal(digits=30.0)), measured(VERIFIED)) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"runs": [{"dtype": "float32"}, {"dtype": "fp8"}]}, "no run of float16"),
        ({"runs": minimal()["runs"] * 2}, "several runs"),
        (minimal(name="logits"), "other outputs: logits"),
        *((minimal(digits=x), "no measured digits") for x in (None, "3", math.nan, True, -1)),
        (minimal() | {"schema": 2}, "schema 2"),
        (b'{\n"runs": [', r"baseline.json:2: not valid JSON"),
        (b"", "the file is empty"),
        *((x, "not a JSON report") for x in ([], {}, {"runs": 1})),
        (b"\xff\xff\xff", "not UTF-8 or UTF-16 text"),
        (b"[" * 10**5, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_baseline_is_refused(against, content, cause):
    with pytest.raises(UserError, match=cause):
        against(content)
