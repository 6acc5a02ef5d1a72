"""A file's tensors stay in their own type, and external ones stay in their file."""

import pickle
import tracemalloc

import numpy as np
import onnx
import pytest

from nnprec.errors import UserError
from tests.frontends.onnx.building import load, normal, parse, reference, save

EXTERNAL = {"save_as_external_data": True, "location": "w"}
TEXT = "(float[N,512] x) => (float[N,1024] y) { v = Cast<to=1>(w) m = MatMul(x, v) y = Add(b, m) }"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_tensors_are_kept_once_at_most_and_pickle(tmp_path, dtype, external):
    w, b, x = (normal(512, 1024) * 20).astype(dtype), normal(1024), normal(2, 512)
    path = save(tmp_path, parse(TEXT, b=b, w=w), **EXTERNAL if external else {})
    load(path, x)  # imports, and the table of codes
    tracemalloc.start()
    model = load(path, x)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < w.nbytes * (not external) + w.size / 4

    sent = pickle.dumps(model)
    assert len(sent) < 1.05 * w.nbytes
    for file in tmp_path.iterdir():
        file.unlink()
    y = reference(pickle.loads(sent))["y"]
    assert y[:, 0] == pytest.approx(x.astype(float) @ w.astype(float) + b, abs=1e-9)


def test_external_data_behind_a_linked_folder_is_refused(tmp_path):
    path = save(tmp_path, parse(TEXT, b=normal(1024), w=normal(512, 1024)), **EXTERNAL)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = "link/w"
    (inner := tmp_path / "inner").mkdir()
    (inner / "link").symlink_to(tmp_path)
    with pytest.raises(UserError, match="outside the model's folder"):
        load(save(inner, proto))
