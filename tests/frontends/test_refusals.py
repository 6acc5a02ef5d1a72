"""Mistaken inputs get their cause in a line, and harmless ones are read."""

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from tests.frontends.onnx.building import parse, save
from tests.loading import load, refusal, samples


@pytest.mark.parametrize(
    ("name", "what", "way"),
    [
        ("model.pt", "saved PyTorch model", "FILE.py:NAME"),
        ("MODEL.PTH", "saved PyTorch model", "FILE.py:NAME"),
        ("model_best.pth.tar", "checkpoint", "FILE.py:NAME"),
        ("model.joblib", "scikit-learn", "skl2onnx"),
        ("model.keras", "Keras", "export"),
        ("model.weights.h5", "Keras", "export"),
        ("model.tflite", "TensorFlow Lite", "tf2onnx"),
        ("model.safetensors", "weights", "hf:FOLDER"),
        ("saved/saved_model.pb", "SavedModel", "--saved-model"),
        ("bert/config.json", "Hugging Face folder", "hf:.*bert"),
    ],
)
def test_a_model_of_another_kind(tmp_path, name, what, way):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"PK\x03\x04\x80" * 2**18)
    given, network = tmp_path / name.split("/")[0], {"input": 2, "layers": ["relu"]}
    for model, options in ((given, {}), (network, {"original": given})):
        with pytest.raises(UserError, match=f"this is .*{what}.*\\(.*{way}"):
            nnprec.analyze(model, **options)


def test_arrays_in_place_of_a_file_s_own_table(tmp_path):
    np.save(tmp_path / "x.npy", x := np.array([[1.0, 2], [3, 4]]))
    for keys in ("exclude_columns: [label]", "columns: [b, a], exclude_columns: [label]"):
        text = f"input: {{data: table.csv, {keys}}}\nlayers: [relu]"
        job = load(tmp_path, text, data=tmp_path / "x.npy")
        assert np.array_equal(samples(job), x)
    assert job.model.features == ("b", "a")
    options = {"data": tmp_path / "x.npy", "exclude_columns": ["a"]}
    assert refusal(tmp_path, text, **options).startswith("--exclude-columns: only a CSV file")


@pytest.fixture(params=["onnx", "torch"])
def product(request, tmp_path):
    if request.param == "torch":
        pytest.importorskip("torch")
        return lambda x, gain: x * gain
    text = "(float[N,4] x, float[N,1] gain) => (float[N,4] y) { y = Mul(x, gain) }"
    return save(tmp_path, parse(text))


@pytest.mark.parametrize("gain", [2.0, np.float32(2), np.array(2.0)])
def test_a_single_number_among_the_samples(product, gain):
    with pytest.raises(UserError, match=r"'gain': this is a single number.* each of 5 samples"):
        nnprec.analyze(product, data={"x": np.ones((5, 4)), "gain": gain})


@pytest.mark.parametrize("named", [False, True])
def test_complex_data(product, named):
    x = np.full((200, 4), 1 + 2j)
    model = product if named or not callable(product) else lambda x: 2 * x
    data = {"x": x, "gain": np.ones((200, 1))} if named or model is product else x
    with pytest.raises(UserError, match="complex") as caught:
        nnprec.analyze(model, data=data)
    assert len(str(caught.value)) < 200
