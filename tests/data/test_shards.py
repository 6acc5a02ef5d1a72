import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnprec
from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from tests.loading import output

INDEX = "model.safetensors.index.json"
NET = {"input": 2, "layers": [{"type": "dense", "name": "fc", "units": 2}]}
TENSORS = {"fc.weight": np.array([[1.0, 2], [3, 4]]), "fc.bias": np.array([10.0, 20])}
SHARDS = {"fc.weight": "a.safetensors", "fc.bias": "b.safetensors"}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, shard in SHARDS.items():
        save_file({name: TENSORS[name]}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": SHARDS}))
    return folder


def result(weights):
    return output(load_job(NET, weights=weights, data=np.ones((1, 2))).model).tolist()


def test_an_index_or_a_folder(folder, tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    assert result(folder / INDEX) == result(folder) == result(tmp_path) == [[13, 27]]


def test_a_cache_of_links(folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate([*folder.iterdir()]):
        (snapshot / file.name).symlink_to(file.rename(folder / str(number)))
    assert result(snapshot) == [[13, 27]]


def test_every_shard_is_protected(folder, tmp_path):
    expected = {folder / name for name in (INDEX, *SHARDS.values())}
    assert set(load_job(NET, weights=folder).files) == expected
    replaced = load_job({**NET, "weights": folder}, weights=TENSORS)
    assert set(replaced.files) == expected
    (tmp_path / "dump.npz").symlink_to(folder / "b.safetensors")
    with pytest.raises(UserError, match="would be overwritten"):
        nnprec.analyze(NET, weights=folder, dump=tmp_path / "dump.npz")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../out.safetensors", "is outside its folder"),
        ("{}/out.safetensors", "is outside its folder"),
        ("link.safetensors", "is outside its folder"),
        ("c.safetensors", "c.safetensors: cannot read the file: no such file"),
        ("a.safetensors", "puts 'fc.bias' in 'a.safetensors', which has no such tensor"),
        ("pytorch_model-1.bin", "a pickle can run code"),
        ("x" * 999 + ".safetensors", "name too long"),
        ("b\0.safetensors", "expected a `weight_map`"),
        ("", "expected a `weight_map`"),
    ],
    ids=range(9),
)
def test_a_shard_that_is_refused(folder, tmp_path, shard, message):
    save_file(TENSORS, tmp_path / "out.safetensors")
    (folder / "link.safetensors").symlink_to(tmp_path / "out.safetensors")
    shards = {**SHARDS, "fc.bias": shard.format(tmp_path)}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(UserError, match=message):
        result(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', ":1: not valid JSON"),
        ("[" * 10**5, ": not valid JSON"),
        ("[]", ": expected a `weight_map`"),
        ('{"weight_map": {"fc.bias": 1}}', ": expected a `weight_map`"),
    ],
    ids=range(4),
)
def test_an_index_that_is_refused(folder, text, message):
    (folder / INDEX).write_text(text)
    with pytest.raises(UserError, match=f"{INDEX}{message}"):
        result(folder)


def test_a_folder_with_no_weights_or_two_sets(folder, tmp_path):
    with pytest.raises(UserError, match="has neither"):
        result(tmp_path)
    save_file(TENSORS, folder / "model.safetensors")
    with pytest.raises(UserError, match="has both"):
        result(folder)
