"""A spoilt model gives a report or a UserError, alone and beside its original."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnprec
from nnprec.errors import UserError
from tests.config.test_fuzz import fuzz
from tests.frontends.onnx.building import load, normal, parse, reference, save
from tests.frontends.onnx.spoiling import NODES, X, spoilt, valid

RANDOMS = st.randoms(use_true_random=True)


def test_the_models_start_sound(tmp_path):
    for nodes in NODES:
        assert np.isfinite(reference(load(save(tmp_path, valid(nodes)), X))["y"]).all()


@fuzz
@given(st.sampled_from(NODES), RANDOMS, st.sampled_from(["declared", "float16"]))
def test_a_spoilt_model(tmp_path, nodes, random, dtype):
    with suppress(UserError):
        assert str(nnprec.analyze(save(tmp_path, spoilt(random, nodes)), data=X, dtype=dtype))


@settings(fuzz, max_examples=fuzz.max_examples // 2)
@given(st.sampled_from(NODES), RANDOMS)
def test_a_pair_of_which_one_is_spoilt(tmp_path, nodes, random):
    converted, original = random.sample([valid(nodes), spoilt(random, nodes)], 2)
    onnx.save(original, path := tmp_path / "original.onnx")
    with suppress(UserError):
        assert str(nnprec.analyze(save(tmp_path, converted), data=X, original=path))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = ms.GatherBlockQuantized()", "its inputs are missing"),
        ("y = ms.MatMulNBits<K=8, N=8>(x, packed, b)", "its attribute 'block_size' is missing"),
        ("y = ms.Attention<num_heads=2>(b, qkv)", r"do not fit together.*: \[8\] and \[8, 24\]"),
        ("y = ms.Attention<num_heads=3>(x, qkv)", r"\): 8 features do not split into 3 heads"),
    ],
)
def test_messages_name_the_cause(tmp_path, nodes, message):
    with pytest.raises(UserError, match=message):
        load(save(tmp_path, valid(nodes)), X)


def test_outputs_with_no_values(tmp_path):
    def analysed(outputs):
        text = f"(float[N,4,8] x) => ({outputs}) {{ y = MatMul(x, w)  z = Tanh(x) }}"
        return nnprec.analyze(save(tmp_path, parse(text, w=normal(8, 0))), data=X, dtype="float16")

    assert analysed("float y, float z").runs[0].output.digits > 3
    with pytest.raises(UserError, match="outputs are empty"):
        analysed("float y")
