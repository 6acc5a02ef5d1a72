"""Numbers that differ by feature: in a list, or by column name."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import nnprec
from tests.loading import load, output, refusal, samples

MOTOR = "id,RPM,volts,amps\n1,1200.3,11.93,0.417\n2,3400.7,24.11,-2.263\n"


@pytest.mark.parametrize(
    ("text", "keys", "features"),
    [
        (MOTOR, "columns: [amps, rpm]", ("amps", "RPM")),
        (MOTOR, "shape: [4, 1]", ("id", "RPM", "volts", "amps")),
        (MOTOR, "shape: [2, 2]", ()),
        ("1.5,2.5\n0.5,3.5\n", "shape: 2", ()),
    ],
)
def test_a_header_names_the_features(tmp_path, text, keys, features):
    (tmp_path / "x.csv").write_text(text)
    job = load(tmp_path, f"input: {{data: x.csv, {keys}}}\nlayers: [relu]")
    assert job.model.features == features


def motor(folder, keys, layers="relu"):
    (folder / "x.csv").write_text(MOTOR)
    return f"input:\n  data: x.csv\n  columns: [amps, rpm]\n  {keys}\nlayers: [{layers}]"


def test_names_mean_what_a_list_in_the_columns_order_does(tmp_path):
    reports = []
    for keys in (
        "quantize: {bits: {rpm: 8, Amps: 6}, range: {rpm: [0, 6000], amps: [-5, 5]}}\n"
        "  noise: {std: {rpm: 5, amps: 0.01}}",
        "quantize: {bits: [6, 8], range: [[-5, 5], [0, 6000]]}\n  noise: [0.01, 5]",
    ):
        (tmp_path / "net.yaml").write_text(motor(tmp_path, keys))
        reports.append(nnprec.analyze(tmp_path / "net.yaml", dtype="float32"))
    assert reports[0].runs == reports[1].runs


def test_each_feature_is_drawn_from_its_own_distribution(tmp_path):
    keys = "columns: [a, b], distribution: {type: normal, mean: {b: 50, a: -3}, std: [2, 0]}"
    job = load(tmp_path, f"input: {{shape: [2, 40], {keys}}}\nlayers: [relu]")
    drawn = samples(job)
    assert job.model.features == ("a", "b")
    assert (drawn[:, 0].real.mean(), drawn[:, 0].real.std()) == pytest.approx((-3, 2), abs=0.06)
    assert (drawn[:, 1] == 50).all()


def test_the_fingerprint_of_drawn_samples_follows_each_feature(tmp_path):
    text = "input: {columns: [a, b], distribution: {type: uniform, high: %s}}\nlayers: [relu]"
    highs = "[2, 3]", "{b: 3, a: 2}", "[3, 2]"
    listed, named, other = (load(tmp_path, text % high).model.fingerprint for high in highs)
    assert listed == named != other


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("quantize: {bits: 8}", "`bits` needs a `range`"),
        ("quantize: {step: 1, range: [0, 1]}", "`range` goes only with `bits`"),
        ("quantize: {step: 1, significant_digits: 2}", "give `step` or `significant_digits`"),
        ("quantize: {step: 1, includes_high: false}", "`includes_high` goes only with `bits`"),
        ("quantize: {}", "`quantize` needs `bits` and `range`, or"),
        ("quantize: {bits: 0, range: [0, 1]}", "`bits` must be at least 1, not '0'"),
        ("quantize: {bits: [8, 2.5], range: [0, 1]}", "`bits` must be a whole number, not '2.5'"),
        ("quantize: {bits: 8, range: [1, 1]}", "`range` must rise from low to high, not [1, 1]"),
        ("quantize: {bits: 8, range: [[0, 1], [5, 2]]}", "`range` for 'RPM' must rise"),
        ("quantize: {bits: 8, range: [0, 1, 2]}", "`range` must be two numbers"),
        ("quantize: {bits: 8, range: 5}", "`range` must be two numbers"),
        ("quantize: {bits: 8, range: [[0, 1]]}", "`range` is a list of 1, but a sample has"),
        ("quantize: {step: 0}", "`step` must be above 0, not '0'"),
        ("quantize: {step: []}", "`step` is empty"),
        ("quantize: {step: 1e-14}", "the step for 'RPM' is too fine for float64"),
        ("noise: {std: [1, 2, 3]}", "`std` is a list of 3, but a sample has the shape [2]"),
        ("noise: {std: [1, -2]}", "`std` must be at least 0, not '-2'"),
        ("noise: {std: {amps: 1}}", "`std` has nothing for 'RPM'"),
        ("noise: {std: {amp: 1, rpm: 1}}", "`std` names an unknown column 'amp' (did you mean"),
        ("noise: {std: {amps: 1, rpm: 1, RPM: 2}}", "`std` names 'RPM' twice"),
    ],
)
def test_mistakes_give_their_line(tmp_path, keys, message):
    assert refusal(tmp_path, motor(tmp_path, keys)).startswith(f"net.yaml:4: {message}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("shape: 2, noise: {std: {a: 1, b: 2}}", "the features of a sample have no names"),
        ("shape: 2, distribution: {type: uniform, low: [0, 2]}", "above `high` (1) for feature 1"),
        ("shape: 3, columns: [a, b], distribution: normal", "`columns` names 2 feature(s), but"),
    ],
)
def test_mistakes_about_drawn_features(tmp_path, keys, message):
    assert message in refusal(tmp_path, f"input: {{{keys}}}\nlayers: [relu]")


def test_standardize_goes_by_name_after_the_input(tmp_path):
    layer = "{type: standardize, mean: {rpm: 2000, amps: -1}, std: {rpm: 800, amps: 2}}"
    found = output(load(tmp_path, motor(tmp_path, "", layer)).model)
    expected = (np.array([[0.417, 1200.3], [-2.263, 3400.7]]) - [-1, 2000]) / [2, 800]
    np.testing.assert_array_equal(found, expected)
    assert "have no names" in refusal(tmp_path, motor(tmp_path, "", f"relu, {layer}"))


def test_standardize_makes_up_no_statistics(tmp_path):
    text = "input: {shape: 2}\nlayers: [{type: standardize, name: s, mean: 1}]"
    assert "net.yaml:2: layer 's' needs `mean` and `std`" in refusal(tmp_path, text)
    assert "no tensor 's.std'" in refusal(tmp_path, text, weights={"s.mean": np.ones(2)})
    assert "must be above 0" in refusal(tmp_path, text, weights={"s.std": np.array([1.0, 0.0])})


def test_standardize_is_matched_in_order_like_any_layer(tmp_path):
    weights = {"0.mean": np.array([1.0, 2.0]), "0.std": np.array([4.0, 8.0])}
    job = load(tmp_path, "input: {data: [[5, 4]]}\nlayers: [StandardScaler]", weights=weights)
    np.testing.assert_array_equal(output(job.model), [[1, 0.25]])


def test_training_leaves_the_statistics_alone_and_saves_them(tmp_path):
    layers = "{type: standardize, name: s, mean: {rpm: 2000, amps: -1}, std: 800}"
    text = motor(tmp_path, "", layers + ", {type: dense, units: 1}") + "\ntrain: {epochs: 5}"
    (tmp_path / "net.yaml").write_text(text)
    saved = tmp_path / "trained.safetensors"
    report = nnprec.train(tmp_path / "net.yaml", targets=np.array([[1.0], [3.0]]), save=saved)
    tensors = load_file(saved)
    assert (tensors["s.mean"].tolist(), tensors["s.std"].tolist()) == ([-1, 2000], [800, 800])
    assert not any("batch_norm" in note for note in report.assumptions)
