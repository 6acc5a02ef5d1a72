"""Reports go by typed notes and limits, and know no finding or budget key by name."""

import pytest

from nnprec.report.assumptions import budget_terms, in_words
from nnprec.report.comparison import Comparison
from nnprec.results import InputOrigin, Limit, QuantizeNote, WeightsOrigin
from tests.report.samples import analysis, finding, small


@pytest.mark.parametrize(
    ("note", "words"),
    [
        (
            InputOrigin("read from", "x.npy", part=(10, 2000)),
            "Inputs were read from the first 10 of the 2,000 samples in x.npy.",
        ),
        (InputOrigin("all set to", "1", "mask"), "The values of 'mask' were all set to 1."),
        (
            WeightsOrigin("w.npz", ("a", "b")),
            "Weights were read from w.npz, where no layer uses a, b.",
        ),
        (
            QuantizeNote(("'rpm'",), None, clipped=0.0123),
            "1.2% of the values of 'rpm' in the input are clipped by the range of "
            "`input.quantize`.",
        ),
    ],
)
def test_a_note_in_words(note, words):
    assert in_words(note) == words


def test_a_file_s_name_is_never_reworded_for_training():
    note = WeightsOrigin("Weights were, not trained.npz")
    assert in_words(note, training=True) == f"The first weights were read from {note.source}."


def compared(*limits):
    return Comparison(**vars(analysis(small())), budget=budget_terms(limits), limits=limits)


def test_a_new_budget_key_is_stated_like_any_other():
    report = compared(Limit("max_bias", 0.5), Limit("max_bias", (1.0, 2.5), "fc*"))
    assert report.to_dict()["budget"] == [
        "max_bias 0.5 for every output",
        "max_bias [1, 2.5] for fc*",
    ]
    assert "limits" not in report.to_dict()
    assert "max_bias 0.5" in report.to_text(width=200)


def test_a_glob_cannot_pass_for_the_outputs():
    assert "max error" in compared(Limit("max_abs_error", (0.1,))).to_text()
    assert "max error" not in compared(Limit("max_abs_error", (0.1,), "every output")).to_text()


def test_a_new_finding_reaches_every_format():
    report = analysis(small(findings=[finding("fc1", code="dead_unit")]))
    for text in (report.to_text(), report.to_markdown(), report.to_junit(), report._repr_html_()):
        assert "dead unit" in text
    assert "error:dead_unit" in report.to_csv()
