"""A model whose files are links into the Hugging Face cache."""

import os

import ml_dtypes
import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.frontends.onnx.export import export_mixed
from tests.frontends.onnx.building import load, normal, parse, reference, save

X, W = normal(2, 4), normal(4, 4)
TEXT = "(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }"
EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "location": "net.onnx_data"}


def move(file, target):
    """Leaves a relative link behind, as the cache has them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(os.path.relpath(target, file.parent))


def cached(hub, proto=None, data="models--a/blobs/2"):
    folder = hub / "models--a/snapshots/main/onnx"
    folder.mkdir(parents=True)
    path = save(folder, proto or parse(TEXT, w=W), **EXTERNAL)
    move(path, hub / "models--a/blobs/1")
    move(folder / "net.onnx_data", hub / data)
    return path


@pytest.mark.parametrize("shared", [False, True])
def test_it_opens_where_it_lies(tmp_path, shared):
    path = cached(tmp_path)
    if shared:
        for name in "12":
            move(tmp_path / "models--a/blobs" / name, tmp_path / "blobs" / name / name)
    export_mixed(path, {"input": "float32", "y": "float32"}, tmp_path / "copy.onnx")
    for each in (path, tmp_path / "copy.onnx"):
        assert reference(load(each, {"x": X}))["y"][:, 0] == pytest.approx(X.astype(float) @ W)
    with pytest.raises(UserError, match="is an input"):
        export_mixed(path, {"input": "float32", "y": "float32"}, tmp_path / "models--a/blobs/2")


def test_packed_weights_are_read_from_it_too(tmp_path):
    codes = np.arange(-8, 8).reshape(4, 4)
    text = "(float[N,4] x) => (float[N,4] y) { w = Cast<to = 1>(codes)  y = MatMul(x, w) }"
    path = cached(tmp_path, parse(text, 21, codes=codes.astype(ml_dtypes.int4)))
    assert reference(load(path, {"x": X}))["y"][:, 0] == pytest.approx(X @ codes)


@pytest.mark.parametrize("data", ["models--b/blobs/2", "models--a/other", "blobs/2/2", "private"])
def test_data_that_points_elsewhere_is_refused(tmp_path, data):
    with pytest.raises(UserError, match=r"is a link.*cp -L"):
        load(cached(tmp_path, data=data))


def test_a_blob_that_points_elsewhere_is_refused(tmp_path):
    path = cached(tmp_path)
    move(tmp_path / "models--a/blobs/2", tmp_path / "private")
    with pytest.raises(UserError, match="is a link"):
        load(path)


def test_a_blob_that_was_deleted_is_missing(tmp_path):
    path = cached(tmp_path)
    (tmp_path / "models--a/blobs/2").unlink()
    with pytest.raises(UserError, match="is missing"):
        load(path)
