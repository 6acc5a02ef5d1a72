"""What a report leaves out, and what it must not: settings, names and the original."""

from dataclasses import replace

import pytest

from nnprec.precision.keys import resolve
from nnprec.report.comparison import Comparison
from nnprec.report.document import Bullets
from nnprec.report.phrases import relative_error
from nnprec.report.terminal import shortened
from nnprec.report.verdict import Verdict
from tests.report.samples import analysis, finding, large, layer, run, small
from tests.report.test_terminal import prose

BUDGET = ["min_digits 2 for every output"]


def assumed(*runs, everything=False, **fields):
    document = analysis(*runs, **{"assumptions": []} | fields).document(everything)
    [bullets] = [block for block in document if isinstance(block, Bullets)]
    return list(bullets.items)


def with_keys(dtype, **keys):
    keys = resolve({"dtype": dtype, **keys}).keys()
    return replace(run([layer("fc", share=1, storage=keys["storage"])], dtype), precision=keys)


def test_defaults_take_one_line():
    line = "256 samples; default settings{}; reference good to 14 digits."
    assert assumed(small()) == [line.format(" (float32 sums)")]
    assert assumed(*(with_keys(x) for x in ("float64", "int8", "q5.11"))) == [line.format("")]


def test_all_spells_out_every_key():
    own, text = small(), " ".join(assumed(small(), everything=True))
    assert all(key in text for key in own.precision)
    assert "float64 reference, good to 14.5 digits" in text


def test_a_key_that_was_set_stays():
    runs = [with_keys(x, accumulate="float16", fma=False) for x in ("float16", "bfloat16")]
    assert assumed(*runs) == [
        "float16 and bfloat16: accumulate=float16.",
        "Every dtype: fma=false.",
        "256 samples; otherwise default settings; reference good to 14 digits.",
    ]


def test_layer_rules_are_named_or_else_counted():
    rules = {f"fc{i}": resolve({"dtype": f"e5m{i}"}).keys() for i in range(1, 4)}
    one, three = (replace(small(), layer_precision=x) for x in ({"fc1": rules["fc1"]}, rules))
    assert assumed(one)[0] == "float16, in fc1: storage/weights/operands=e5m1."
    assert assumed(three)[0] == "float16: 3 layer rules set storage, weights and operands."


def test_what_a_verdict_rests_on_stays():
    own = run([layer("fc", share=1, left_out={"padding": 12})])
    assert assumed(own, shortcuts=["less was done"], assumptions=["Weights were drawn"])[1:] == [
        "Left out of the figures: 12 values at output positions that only pad a sequence.",
        "To save time, less was done.",
        "Weights were drawn.",
    ]


def converted(**fields):
    own = replace(small(dtype="float32", **fields), dtype="declared", label="declared")
    return analysis(own, name="net-int8", original="net")


def test_a_converted_file_is_not_measured_from_float32():
    text = prose(converted(findings=[finding("fc1", "warning")]))
    assert text.startswith(
        "Against the original 'net', 'net-int8' keeps 3.1 digits (a relative error of 0.079%);"
    )
    assert not any(word in text for word in ("declared", "lost", "one rounding", "adds"))


@pytest.mark.parametrize(
    ("kind", "fields", "start"),
    [
        (Verdict, {"passed": True, "violations": []}, "Passed: against {} meets the budget."),
        (Comparison, {"cheapest": "declared"}, "Against {} meets the budget (min_digits 2"),
        (Comparison, {}, "Against {} misses the budget (min_digits 2"),
    ],
)
def test_a_verdict_names_the_original(kind, fields, start):
    text = prose(kind(**vars(converted()), budget=BUDGET, **fields))
    assert text.startswith(start.format("the original 'net', 'net-int8'"))
    assert "declared" not in text


def test_a_dtype_is_named_beside_the_converted_file():
    report = analysis(small(), name="net-int8", original="net")
    assert prose(report).startswith("Against the original 'net', 'net-int8' in float16 keeps")


def test_relative_errors():
    spelt = [relative_error(x) for x in (0, 0.3, 1, 2, 7)]
    assert spelt == [">=100%", "50%", "10%", "1.0%", "1.0e-07"]


def test_blocks_without_an_error_are_left_out():
    own = large()
    own.layers[0] = layer("input", max_abs_error=0.0)
    assert analysis(own).document()[2].rows[0][0].text == "encoder.layer.0"


@pytest.mark.parametrize(
    ("name", "width", "short"),
    [
        ("embeddings.token_type_embeddings", 24, "…token_type_embeddings"),
        ("encoder.layer.0.output.dense", 22, "…layer.0.output.dense"),
        ("/encoder/layer.2/output/dense/MatMul_quant_output_scale_mul", 24, "…2…dense/MatMul…mul"),
        ("/model/block.2/layer.0/SelfAttention/Transpose", 28, "…2…SelfAttention/Transpose"),
    ],
)
def test_a_name_loses_its_start_first(name, width, short):
    assert shortened([name], width) == {name: short}


def test_shortened_names_stay_apart():
    names = [
        f"model.{side}.block.{block}.layer.{part}.layer_norm"
        for side in ("encoder", "decoder")
        for block in range(12)
        for part in range(2)
    ]
    short = shortened(names, 28)
    assert len({*short.values()}) == len(names)
    assert short["model.decoder.block.11.layer.1.layer_norm"].startswith("…decoder")


def test_a_short_name_is_never_cut():
    text = analysis(run([layer("y_QuantizeLinear", share=1)])).to_text(width=40)
    assert "…" not in text
