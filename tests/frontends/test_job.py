import subprocess
import sys

import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.examples import example_names, example_text
from nnprec.frontends.job import load_job
from nnprec.precision.keys import Precision
from tests.loading import load, output, refusal, samples

NET = "input: 2\nlayers: [{type: dense, name: fc, units: 2, activation: relu}]\n"


def precisions(folder, block="", **options):
    return load(folder, f"{NET}precision: {block}", **options).precisions(["float32", "float64"])


@pytest.mark.parametrize(
    ("block", "options", "expected"),
    [
        ("", {}, [{"dtype": "float32"}, {"dtype": "float64"}]),
        ("BF16", {}, [{"dtype": "bfloat16"}]),
        ("{dtype: [half, int8]}", {}, [{"dtype": "float16"}, {"dtype": "int8"}]),
        ("{storage: half}", {}, [{"storage": "float16"}]),
        ("", {"dtypes": ["half, FP16", "fp8"]}, [{"dtype": "float16"}, {"dtype": "fp8"}]),
        ("", {"settings": ["dtype=half"]}, [{"dtype": "float16"}]),
        (
            "{dtype: bf16, compute: Storage, fma: true}",
            {"dtypes": ["half"], "settings": ["fma=false", "rounding = Toward-Zero"]},
            [{"dtype": "float16", "compute": "storage", "fma": False, "rounding": "toward_zero"}],
        ),
    ],
)
def test_runs(tmp_path, block, options, expected):
    assert precisions(tmp_path, block, **options) == [Precision(keys) for keys in expected]


def test_layer_settings_come_last(tmp_path):
    settings = ["layers.fc.relu=half", "layers.fc.accumulate=bf16"]
    (run,) = precisions(tmp_path, "{dtype: bf16, layers: {fc: f32, '*': f64}}", settings=settings)
    assert list(run.layers.items()) == [
        ("*", {"dtype": "float64"}),
        ("fc.relu", {"dtype": "float16"}),
        ("fc", {"dtype": "float32", "accumulate": "bfloat16"}),
    ]


def test_a_precision_file_replaces_the_block(tmp_path):
    (tmp_path / "plan.yaml").write_text("precision: {dtype: half}")
    runs = precisions(tmp_path, "{dtype: bf16, fma: false}", precision=tmp_path / "plan.yaml")
    assert runs == [Precision({"dtype": "float16"})]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": ["float17"]}, "--dtype: unknown format 'float17'"),
        ({"dtypes": [","]}, "--dtype: `dtype` is empty"),
        ({"settings": ["fma"]}, "--set fma: expected KEY=VALUE"),
        ({"settings": ["ordre=pairwise"]}, "--set ordre=pairwise: unknown key 'ordre' (did you"),
        ({"settings": ["layers.fx=half"]}, "--set layers.fx=half: no layer matches 'fx'"),
        (
            {"settings": ["layers.fc.compte=half"]},
            "--set layers.fc.compte=half: no layer matches 'fc.compte' (did you mean 'fc.compute'",
        ),
        ({"samples": 0}, "--samples: `samples` must be at least 1"),
        ({"samples": 4, "data": np.ones((3, 2))}, "--samples: 4 samples are asked for"),
        ({"seed": -1}, "--seed: `seed` must be at least 0"),
        ({"exclude_columns": ["y"]}, "--exclude-columns: only a CSV file"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, message):
    assert refusal(tmp_path, NET, **options).startswith(message)


def test_paths_are_relative_to_the_file_but_options_to_the_caller(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    np.save(folder / "x.npy", [[1.0]])
    np.save(tmp_path / "x.npy", [[2.0]])
    monkeypatch.chdir(tmp_path)
    text = "input: {data: x.npy}\nlayers: [relu]"
    assert samples(load(folder, text)) == 1
    job = load(folder, text, data="x.npy")
    assert samples(job) == 2
    files = {file.resolve() for file in job.files}
    assert files == {folder / "net.yaml", folder / "x.npy", tmp_path / "x.npy"}


def test_data_wins_over_the_files_distribution(tmp_path):
    text = "input: {shape: 1, distribution: uniform}\nlayers: [relu]"
    assert samples(load(tmp_path, text, data={"x": np.array([[5.0]])})) == 5


def test_a_missing_onnx_extra_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in refusal(tmp_path, "onnx: model.onnx")


@pytest.mark.parametrize("name", example_names())
def test_each_example_runs_alone(tmp_path, name):
    job = load(tmp_path, example_text(name), samples=4)
    assert job.model.name == name
    assert 0 < output(job.model).std() < 10


def test_an_unknown_example():
    with pytest.raises(UserError, match="did you mean 'transformer'"):
        example_text("transfomer")


def test_examples_load_nothing_heavy():
    code = (
        "import sys, nnprec.examples as e; e.example_names();"
        "sys.exit(bool({'numpy', 'numba', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_weights_file_wins_over_values_in_the_yaml_and_targets_are_protected(tmp_path):
    np.savez(tmp_path / "trained.npz", **{"fc.weight": [[5.0]]})
    (tmp_path / "net.yaml").write_text(
        "input: {shape: 1}\n"
        "layers: [{type: dense, name: fc, units: 1, weight: [[2]], bias: false}]\n"
        "train: {targets: y.csv}\n"
    )
    job = load_job(tmp_path / "net.yaml", weights=tmp_path / "trained.npz")
    (weight,) = (n for n in job.model.graph.nodes if n.attrs.get("name") == "fc.weight")
    assert weight.value == 5
    assert tmp_path / "y.csv" in job.files
