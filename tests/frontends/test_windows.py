"""Files as Windows names and saves them."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from nnprec.frontends.recipes import PLAN_MARK
from tests.frontends.onnx.building import parse

X = np.array([[1.5, -2.0]], np.float32)
SOURCE = "import torch\r\nfrom pathlib import Path\r\nassert Path(__file__).is_file()\r\n"
SOURCE += "net = torch.nn.Tanh()\r\n"


@pytest.mark.parametrize(
    ("model", "data"),
    [("NET.YML", "X.NPY"), ("NET.ONNX", "X.NPZ"), ("NET.PY:net", "X.SAFETENSORS")],
)
def test_endings_in_capitals(tmp_path, model, data):
    (tmp_path / "NET.YML").write_text("layers: [tanh]")
    (tmp_path / "NET.PY").write_bytes(SOURCE.encode("utf-8-sig"))
    proto = parse("(float[N,2] x) => (float y) { y = Tanh(x) }")
    onnx.save(proto, tmp_path / "NET.ONNX", "protobuf")
    with (tmp_path / "X.NPY").open("wb") as npy, (tmp_path / "X.NPZ").open("wb") as npz:
        np.save(npy, X)
        np.savez(npz, x=X)
    save_file({"x": X}, tmp_path / "X.SAFETENSORS")
    job = load_job(tmp_path / model, data=tmp_path / data, dtypes=["float32"])
    assert np.array_equal(*job.model.samples.read(0, 1).values(), X)


def test_python_in_utf16(tmp_path):
    (tmp_path / "net.py").write_bytes(SOURCE.encode("utf-16"))
    with pytest.raises(UserError, match=r"net\.py: .*save it as UTF-8"):
        load_job(tmp_path / "net.py:net", data=X)


def test_a_plan_in_utf16_is_still_a_plan(tmp_path):
    """Only a plan may give a recipe to a model in which it narrows nothing."""
    path = tmp_path / "plan.yaml"
    path.write_bytes(f"# {PLAN_MARK}\r\nprecision: int8\r\n".encode("utf-16"))
    job = load_job({"input": 2, "layers": ["tanh"]}, precision=path)
    assert job.precisions(())[0].dtype == "int8"
