"""Fixed-point plans for networks in awkward units, with masks, cells and converters."""

import itertools

import numpy as np
import pytest

import nnprec
from tests.questions.plan.random_networks import draw, outcome, written

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(128, 4))
LIMIT = {"max_abs_error": 0.02}
PLANT = [
    {"type": "dense", "name": "control", "units": 4, "activation": "relu"},
    {"type": "dense", "name": "plant", "units": 4, "activation": "relu"},
    {"type": "dense", "name": "out", "units": 2},
]


def planned(model, budget=LIMIT, word_lengths=None, **options):
    """The report of a plan that `check` passes."""
    model = {"layers": model} if isinstance(model, list) else model
    report = nnprec.plan(model, dtype="fixed", budget=budget, word_lengths=word_lengths, **options)
    assert report.plan, str(report)
    assert nnprec.check(model, precision=report, budget=budget, **options).passed
    return report


def bits(report, layer, key="storage"):
    """Integer and fraction."""
    return tuple(map(int, report.plan.layers[layer][key].lstrip("uq").split(".")))


def warnings(report):
    return [x.code for x in report.runs[0].findings if x.code in ("low_headroom", "wraparound")]


@pytest.mark.parametrize("seed", range(9))
def test_a_random_network_gets_a_plan_if_any_format_passes(seed):
    assert outcome(draw(seed)) in ("planned", "impossible")


@pytest.mark.parametrize("small", [0.002, 1e-4])
def test_a_scaler_s_least_std_does_not_round_to_zero(small):
    scaler = {"type": "standardize", "name": "scaler", "mean": 0, "std": [100, small]}
    layers = [scaler, written(np.array([[1, 0.001]]), np.zeros(1))]
    report = planned(layers, {"max_abs_error": 0.1}, data=X[:, :2] * [100, small])
    assert small / 4 < 2.0 ** -bits(report, "scaler")[1] <= small


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_cell_has_room_for_its_inner_values(kind):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    cell = getattr(torch.nn, kind)(1, 4, batch_first=True).eval()
    x = RANDOM.uniform(-10, 10, (32, 4, 1)).astype(np.float32)
    assert nnprec.check(cell, data=x, dtype="q6.10", budget=LIMIT).passed
    report = planned(cell, data=x)
    gates = torch.tensor(x) @ cell.weight_ih_l0.T + cell.bias_ih_l0
    assert 2 ** (bits(report, next(reversed(report.plan.layers)))[0] - 1) >= 2 * gates.abs().max()
    assert not warnings(report)


@pytest.mark.parametrize("count", [1, 6, 100])
def test_integer_bits_cover_the_converter_s_range(count):
    weight, x = RANDOM.normal(size=(3, count)), RANDOM.uniform(-3, 3, (64, count))
    layers = [{**written(weight, np.zeros(3)), "name": "fc"}, "relu"]
    model = {"input": {"quantize": {"bits": 16, "range": [-20, 20]}}, "layers": layers}
    report = planned(model, {"max_abs_error": 0.05}, data=x)
    assert bits(report, "input")[0] == 6
    assert 2 ** (bits(report, "fc")[0] - 1) > 20 * abs(weight).sum(1).max()
    corners = 20 * np.sign([*weight, *-weight])
    assert nnprec.check(model, data=corners, precision=report, budget={"max_abs_error": 1}).passed


def test_words_too_short_for_the_converter_s_range_give_no_plan():
    layers = [written(np.eye(4), np.zeros(4))]
    model = {"input": {"quantize": {"bits": 24, "range": [-300, 300]}}, "layers": layers}
    options = {"data": 10 * X, "budget": {"max_abs_error": 2}}
    assert nnprec.check(model, dtype="q8.0", **options).passed
    report = nnprec.plan(model, dtype="fixed", word_lengths=8, **options)
    assert report.plan is None and "input reaches 300 within the inputs' range" in str(report)


@pytest.mark.parametrize("scale", [1, 0.01])
@pytest.mark.parametrize("mask", [-1e6, -1e9, -3.4028e38])
def test_a_mask_saturates_below_the_live_scores(mask, scale):
    layers = [
        {"type": "dense", "units": 4},
        {"type": "add", "name": "masked", "constant": [0, 0, mask, 0]},
        {"type": "mul", "constant": scale},
        "softmax",
    ]
    report = planned(layers, {"max_abs_error": 0.002}, data=X)
    assert bits(report, "masked")[0] <= (8 if scale == 1 else 15)


def test_a_bias_may_be_a_mask():
    layer = {**written(RANDOM.normal(size=(3, 4)), np.array([0, -1e9, 0])), "name": "fc"}
    assert bits(planned([layer, "softmax"], data=X), "fc")[0] <= 9


def test_a_mask_that_is_an_input_saturates_too():
    torch = pytest.importorskip("torch")

    class Attend(torch.nn.Module):
        def forward(self, x, mask, keep):
            scores = x @ x.mT / 2
            return (scores + mask).softmax(-1) @ x + (scores + (1 - keep) * -1e9).softmax(-1) @ x

    keep = np.tril(np.ones((32, 3, 3), np.float32))
    data = {"x": RANDOM.normal(size=(32, 3, 4)).astype(np.float32), "mask": (1 - keep) * -1e9}
    report = planned(Attend().eval(), data={**data, "keep": keep})
    assert max(bits(report, layer)[0] for layer in report.plan.layers) <= 9


def test_a_format_that_saturates_harmlessly_is_the_last_resort():
    layers = [written(np.array([[30.0, 30, 30, 30]]), np.zeros(1)), "tanh"]
    x = np.sign(X[:, :1]) * (abs(X) + 1)
    assert nnprec.check({"layers": layers}, data=x, dtype="q6.2", budget=LIMIT).passed
    planned(layers, word_lengths=8, data=x)


@pytest.mark.parametrize(
    ("rule", "keys"),
    [
        ("layers.plant=exact", {"dtype": "exact"}),
        ("layers.plant=float16", {"dtype": "float16"}),
        ("layers.pl?nt=q8.16", {"dtype": "q8.16"}),
        ("layers.plant.weights=q2.14", {"weights": "q2.14"}),
        ("layers.plant.storage=q8.16", {"storage": "q8.16"}),
        ("layers.plant.rounding=down", {"rounding": "down"}),
    ],
)
def test_a_layer_s_own_rule_is_kept(rule, keys):
    report = nnprec.plan({"layers": PLANT}, data=X, dtype="fixed", budget=LIMIT, set=rule)
    own = report.plan.layers["plant"]
    assert own.items() >= keys.items()
    assert own.keys() - keys.keys() == (
        set() if "dtype" in keys else {"storage", "weights"} - keys.keys()
    )
    assert "plant" in str(report)
    assert nnprec.check({"layers": PLANT}, data=X, precision=report, budget=LIMIT).passed


def test_a_file_s_exact_layer_is_kept_and_its_formats_are_not():
    model = {"layers": PLANT, "precision": {"layers": {"plant": "exact", "out": "q16.16"}}}
    layers = planned(model, data=X).plan.layers
    assert layers["plant"] == {"dtype": "exact"} and layers["out"]["storage"] != "q16.16"


@pytest.mark.parametrize("goal", [{"min_digits": 2}, {"min_digits": 5}, {"max_bits": 40}])
def test_a_mix_of_dtypes_keeps_a_layer_s_own_rule(goal):
    rules = ["layers.plant=float64", "layers.out.rounding=toward_zero"]
    report = nnprec.plan({"layers": PLANT}, data=X, set=rules, **goal)
    assert {x.name: x.storage for x in report.runs[0].layers} == report.plan.layers
    assert report.plan.layers["plant"] == "float64"
    assert report.precision.keys_for("out")["rounding"] == "toward_zero"


def test_rules_for_every_layer_leave_nothing_to_plan():
    with pytest.raises(nnprec.UserError, match="nothing is left"):
        nnprec.plan({"layers": PLANT}, data=X, dtype="fixed", budget=LIMIT, set="layers.*=q8.8")


@pytest.mark.parametrize(("seed", "agreement"), list(itertools.product(range(2), [1, 0.98])))
def test_agreement_gets_no_more_bits_than_a_plain_plan(seed, agreement):
    random = np.random.default_rng(seed)
    centres, first = random.normal(size=(3, 13)), random.normal(size=(16, 13)) / 4
    labels = random.integers(3, size=178)
    x = centres[labels] + random.normal(size=(178, 13)) / 2
    last = np.linalg.lstsq(np.maximum(x @ first.T, 0), 8 * np.eye(3)[labels], rcond=None)[0].T
    layers = [written(first, np.zeros(16)), "relu", written(last, np.zeros(3))]
    budget = {"min_agreement": agreement}
    free, plain = (planned(layers, budget, lengths, data=x) for lengths in (None, 10))
    assert free.runs[0].bytes < plain.runs[0].bytes


def test_reports_call_a_mix_the_plan(tmp_path):
    options = {"data": X, "budget": LIMIT}
    report = nnprec.plan({"layers": PLANT}, dtype="fixed", out=tmp_path / "plan.yaml", **options)
    dtype = report.runs[0].dtype
    assert f"{dtype}:" not in str(report) and "The plan: " in str(report)
    for source in (report, tmp_path / "plan.yaml"):
        for question in (nnprec.check, nnprec.compare):
            again = question({"layers": PLANT}, precision=source, **options)
            assert "the plan" in str(again) and dtype not in str(again)
            assert again.runs[0].dtype == dtype
    assert str(nnprec.analyze({"layers": PLANT}, precision=report, data=X)).startswith("The plan k")
