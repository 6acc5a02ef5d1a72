import itertools
import json

import numpy as np
import pytest

import nnprec
from nnprec.cli import main
from nnprec.questions.plan.word_lengths import growth

LIMIT = {"max_abs_error": 0.02}
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "a.weight": RANDOM.normal(size=(12, 4)),
    "a.bias": RANDOM.normal(size=12),
    "b.weight": RANDOM.normal(size=(2, 12)) / 4,
    "b.bias": np.array([0.3, -0.7]),
}
GIVEN, FRESH = RANDOM.uniform(-1, 1, (400, 4)), RANDOM.uniform(-1, 1, (4000, 4))


def network(activation="relu"):
    first = {"type": "dense", "name": "a", "units": 12, "activation": activation}
    return {"layers": [first, {"type": "dense", "name": "b", "units": 2}]}


def plan(activation="relu", **options):
    options = {"data": GIVEN, "weights": WEIGHTS, "budget": LIMIT, **options}
    return nnprec.plan(network(activation), dtype="fixed", **options)


def parts(name):
    return tuple(map(int, name.lstrip("uq").split(".")))


def rounded(x, name):
    return np.rint(x * 2 ** parts(name)[1]) / 2 ** parts(name)[1] if name else x


def by_hand(x, layers=None):
    """Without saturation, for which a plan leaves no need."""

    def stored(x, layer, key="storage"):
        return rounded(x, layers and layers[layer][key])

    def dense(x, name):
        weight = stored(WEIGHTS[f"{name}.weight"], name, "weights")
        return stored(x @ weight.T + stored(WEIGHTS[f"{name}.bias"], name), name)

    return dense(stored(np.maximum(dense(stored(x, "input"), "a"), 0), "a.relu"), "b")


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    return plan(out=[folder / "plan.yaml", folder / "plan.json"]), folder


def test_the_limit_holds_by_hand_on_the_fresh_samples_that_the_plan_names(planned):
    report, _ = planned
    margin, layers = report.plan.margin, report.plan.layers
    assert abs(by_hand(GIVEN, layers) - by_hand(GIVEN)).max() == pytest.approx(margin.measured)
    assert margin.samples == len(FRESH)
    assert abs(by_hand(FRESH, layers) - by_hand(FRESH)).max() <= margin.bound <= 0.02
    assert "4,000 fresh samples" in " ".join(str(report).split())


def test_a_plan_leaves_room_and_beats_the_best_single_format(planned):
    report, _ = planned
    (run,), layers = report.runs, report.plan.layers
    assert run.weight_bytes < report.plan.uniform.weight_bytes
    assert not [finding for finding in run.findings if finding.severity != "info"]
    top = 2 ** (parts(layers["b"]["storage"])[0] - 1)
    assert top / 4 <= abs(by_hand(GIVEN)).max() <= top / 2
    relu = layers["a.relu"]["storage"]
    assert relu.startswith("uq")
    assert parts(relu)[1] == parts(layers["a"]["storage"])[1]


def test_check_gives_the_plan_s_figures(planned):
    report, folder = planned
    options = {"data": GIVEN, "weights": WEIGHTS, "budget": LIMIT}
    verdict = nnprec.check(network(), precision=folder / "plan.yaml", **options)
    assert verdict.passed
    figures = [
        (x.bytes, x.output.digits, x.output.max_abs_error) for x in verdict.runs + report.runs
    ]
    assert figures[0] == figures[1]


def test_an_accumulator_just_holds_the_worst_sum(planned):
    report, folder = planned
    layers, width = report.plan.layers, report.plan.accumulators["a"]
    integer, fraction = parts(layers["input"]["storage"])
    corners = np.array([*itertools.product([-1, 1], repeat=4)]) * 2 ** (integer - 1)
    weight = rounded(WEIGHTS["a.weight"], layers["a"]["weights"])
    worst = abs(corners @ weight.T + WEIGHTS["a.bias"]).max()
    assert width.fraction_bits == fraction + parts(layers["a"]["weights"])[1]
    top = 2 ** (width.bits - width.fraction_bits - 1)
    assert top / 4 < worst < top

    def spelt(name):
        kind = "ap_ufixed" if name[0] == "u" else "ap_fixed"
        return f"{kind}<{sum(parts(name))},{parts(name)[0]},AP_RND_CONV,AP_SAT>"

    config = json.loads((folder / "plan.json").read_text())
    assert config["LayerType"]["Input"]["Precision"] == spelt(layers["input"]["storage"])
    assert config["LayerName"]["a_relu"]["Precision"]["result"] == spelt(
        layers["a.relu"]["storage"]
    )
    assert config["LayerName"]["a"]["Precision"] == {
        "result": spelt(layers["a"]["storage"]),
        "bias": spelt(layers["a"]["storage"]),
        "weight": spelt(layers["a"]["weights"]),
        "accum": f"ap_fixed<{width.bits},{width.bits - width.fraction_bits}>",
    }


def test_word_lengths_and_modes_are_the_user_s(tmp_path):
    report = plan(
        word_lengths=[8, 16], set=["rounding=down", "overflow=wrap"], out=tmp_path / "p.json"
    )
    formats = [name for keys in report.plan.layers.values() for name in keys.values()]
    assert {sum(parts(name)) for name in formats} <= {8, 16}
    types = json.loads((tmp_path / "p.json").read_text())["LayerName"]["b"]["Precision"]
    assert types["result"].endswith("AP_TRN,AP_WRAP>")
    assert types["weight"].endswith("AP_RND_CONV,AP_WRAP>")


def test_an_exported_plan_is_made_for_hls4ml_s_table(tmp_path):
    options = {"budget": {"max_abs_error": 0.002}, "word_lengths": "16,24"}
    assert plan("tanh", **options).plan
    assert plan("tanh", out=tmp_path / "p.json", **options).plan is None  # entries are 1/128 apart
    assert not (tmp_path / "p.json").exists()


def test_a_limit_that_holds_without_a_margin_gives_a_plan_that_says_so():
    worst = plan(word_lengths=12, budget={"max_abs_error": 1}).runs[0].output.max_abs_error
    report = plan(word_lengths=12, budget={"max_abs_error": worst * 1.01})
    margin = report.plan.margin
    assert margin.measured <= margin.limit < margin.bound
    assert "No plan leaves a margin" in " ".join(str(report).split())


def test_a_layer_that_scales_by_almost_one_is_priced():
    layers = [{"type": "dense", "units": 2}, {"type": "batch_norm", "name": "norm"}]
    model = {"input": {"shape": 4}, "layers": layers}
    report = nnprec.plan(model, dtype="fixed", min_digits=2, word_lengths=[6, 12, 32])
    assert sum(parts(report.plan.layers["norm"]["storage"])) == 12


@pytest.mark.parametrize("values", [1, 4])
def test_the_margin_covers_errors_whose_size_varies(values):
    random, held = np.random.default_rng(1), 0
    for _ in range(100):
        errors = random.normal(size=(5500, values)) * random.uniform(0.5, 1.5, (5500, 1))
        given, fresh = errors[:500], errors[500:]
        factor = growth(np.linalg.norm(given, axis=1), given.size)
        held += abs(fresh).max() <= abs(given).max() * factor
        assert factor < 2.5
    assert held >= 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dtype fixed,float16", "cannot be mixed"),
        ("--word-lengths 8", "need --dtype fixed"),
        ("--dtype fixed --word-lengths 8,x", "whole numbers of bits"),
        ("--dtype fixed --word-lengths 64", "whole numbers of bits"),
        ("--dtype fixed --set weights=q1.7", "chooses the formats"),
        ("--dtype fixed --export m.onnx", "no fixed-point types"),
        ("--dtype fixed --out p.json", "in another way"),
        ("--dtype fixed --out p.json --set rounding=stochastic", "HLS has no"),
        ("--dtype fixed --out p.json --set accumulate=q8.8", "exact sums"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "n.yaml").write_text(
        "{input: {shape: 4}, layers: [{type: dense, units: 3}, softmax]}"
    )
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "n.yaml", "--min-digits", "2", *options.split()])
    assert message in " ".join(capsys.readouterr().err.split())


def test_cheap_headroom_is_bought_and_the_first_line_counts_weights():
    def floating(units):
        gain = {"type": "mul", "name": "gain", "constant": 10_000}
        layers = [gain, "layer_norm", {"type": "dense", "units": units}]
        return nnprec.plan({"input": {"shape": 8}, "layers": layers}, min_digits=2)

    large, small = floating(2000), floating(2)
    assert large.plan.layers["gain"] == "float32"
    assert "low_headroom" not in [finding.code for finding in large.runs[0].findings]
    assert ">99% of the weights in float16" in " ".join(str(large).split())
    assert small.plan.layers["gain"] == "float16"
    assert "low_headroom" in [finding.code for finding in small.runs[0].findings]
