import re
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from nnprec.report.comparison import Comparison
from nnprec.report.document import Paragraph
from nnprec.report.phrases import percent
from nnprec.report.terminal import Screen, shortened
from nnprec.results import FanInRule
from tests.report.samples import VERIFIED, analysis, finding, large, layer, run, small


def prose(report, **options):
    return " ".join(report.to_text(**options).split())


def test_opens_with_the_answer():
    assert prose(analysis(small())).startswith(
        "float16 keeps 3.1 digits, 0.6 lost; 71% of the error comes from fc1's accumulator."
    )


def test_says_when_no_layer_is_to_blame():
    layers = [layer(name, share=0.25) for name in "abcd"]
    text = prose(analysis(run(layers, source="weights")))
    assert "no single layer is to blame: 100% comes from rounding the weights" in text


def test_a_root_cause_leads_in_the_users_module_name():
    assert prose(analysis(large(broken=True))).startswith(
        "float16 breaks: overflow in encoder.layer.0.attention.output.part2."
    )


def test_one_broken_sample_shows_in_the_answer():
    broken = run([layer("fc", 3.0, 1, worst_sample_digits=0.0)], findings=[finding("fc")])
    assert "keeps 3.0 digits, and 0.0 in the worst sample" in prose(analysis(broken))


def test_an_exact_layer_is_not_given_the_references_digits():
    text = analysis(run([layer("input", VERIFIED), layer("fc", 3.0, 1)])).to_text()
    [row] = [line for line in text.splitlines() if line.startswith("input")]
    assert "exact" in row
    assert "14." not in row


def test_a_prediction_alone_has_no_measured_columns():
    unmeasured = dict.fromkeys(["digits", "digits_interval", "lost_digits", "worst_sample_digits"])
    text = prose(analysis(run([replace(layer("fc", 3.0, 1), **unmeasured)], agreement=None)))
    assert text.startswith("float16 is predicted to keep 3.0 digits;")
    assert "measured" not in text.lower()


@pytest.mark.parametrize(
    ("rule", "line"),
    [
        (FanInRule(variance_gain=1000, lost_digits=3), "x1,000."),
        (FanInRule(variance_gain=None, lost_digits=400), "x10^400.0."),
    ],
)
def test_the_fan_in_rule_stands_beside_the_true_gain(rule, line):
    out = replace(layer("out", 3.1, 1), noise_gain=0.25, measured_noise_gain=1234.5)
    text = prose(analysis(run([out]), fan_in_rule=rule))
    assert f"{line} True gain: x0.250 predicted, x1,230 measured." in text


def test_no_fan_in_rule_without_dense_layers():
    assert "Fan-in" not in analysis(small(), fan_in_rule=None).to_text()


def test_a_trial_pastes_into_a_shell():
    tried = [f"layers./block {i}/it's*=float32" for i in range(9)]
    text = analysis(small(findings=[finding("fc1", settings=tried)])).to_text()
    paste = text.partition("keeps 2.9 digits with\n")[2].partition("\n\n")[0]
    assert all(line.endswith("\\") for line in paste.splitlines()[:-1])
    words = shlex.split(paste.replace("\\\n", ""))
    assert words == ["--dtype", "float16", *(word for s in tried for word in ("--set", s))]


def test_harmless_findings_are_only_named():
    report = analysis(
        small(findings=[finding("fc1", "warning"), finding("out", "info", "underflow")])
    )
    assert "warning: overflow in fc1" in prose(report)
    assert "Harmless here: underflow." in prose(report)
    assert "info: underflow in out" in prose(report, everything=True)


def test_600_layers_fit_one_screen_and_a_table_of_kinds():
    report = analysis(large(broken=True))
    lines = report.to_text().splitlines()
    kinds = report.to_text().partition("Shares by kind")[2].partition("\n\n")[0].splitlines()
    assert len(kinds) == 2 + 11  # ten modules and the input
    assert len(lines) - len(kinds) <= 40
    assert sum(line.startswith("error:") for line in lines) == 1
    assert any("7.attention.output.part3" in line for line in lines)  # the largest share
    assert "--all" in lines[-1]

    everything = report.to_text(everything=True)
    assert len(re.findall(r"^node_\d+ ", everything, re.MULTILINE)) == 600
    assert everything.count("error: overflow") == 12
    assert "--all" not in everything


def test_shown_and_hidden_shares_sum_to_one():
    table = analysis(large()).document()[2]
    assert sum(row[-1].bar for row in table.rows) == pytest.approx(1)


@pytest.mark.parametrize("width", [40, 60, 80, 200])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252", "cp437"])
def test_numbers_are_never_cropped(width, encoding):
    layers = [layer("input", 12.34), layer("层" + "very.long.name." * 20, 11.11, 1)]
    text = Screen(width, encoding).render(analysis(run(layers)).document()).plain
    text.encode(encoding)
    assert max(map(cell_len, text.splitlines())) <= width
    for number in ("12.35", "12.34", "12.32-12.37", "11.12", "11.09-11.14", "100%"):
        assert number in text.split()


@settings(derandomize=True, deadline=None)
@given(st.text("a 层", max_size=120), st.integers(26, 60))
def test_prose_wraps_whole_and_hangs(text, width):
    lines = Screen(width).render([Paragraph(text)]).plain.split("\n")
    assert max(map(cell_len, lines)) <= width
    assert all(line.startswith("  ") for line in lines[1:] if line)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


def test_many_dtypes_continue_in_another_table():
    runs = [run([layer("fc", 1 + bits / 10, 1)], f"e5m{bits}") for bits in range(1, 31)]
    text = Comparison(**vars(analysis(*runs))).to_text()
    assert max(map(len, text.splitlines())) <= 80
    rows = [line.split()[1:] for line in text.splitlines() if line.startswith("fc ")]
    assert [cell for row in rows for cell in row] == [
        f"{1 + bits / 10:.1f}" for bits in range(1, 31)
    ]


def test_a_shortened_name_keeps_its_block_number_and_its_end():
    name = "encoder.layer.3.attention.output.dense"
    assert shortened([name], 28)[name] == "…3.attention.output.dense"


@settings(derandomize=True, deadline=None)
@given(st.text("ab.1/层", max_size=60), st.integers(8, 40))
def test_a_shortened_name_fits(name, width):
    short = shortened([name], width)[name]
    assert cell_len(short) <= width
    assert short == name or (cell_len(name) > width and short[-1] == name[-1])


def test_almost_all_is_not_shown_as_all():
    assert [percent(x, 1) for x in (0, 1e-6, 0.99998, 1)] == ["0.0%", "<0.1%", ">99.9%", "100.0%"]
