"""A checkpoint's dense weights are converted only as a real run reads them."""

import copy

import numpy as np
import pytest
import torch

from nnprec.frontends.job import load_job
from nnprec.frontends.torch.model.deferring import DeferredWeights
from tests.frontends.torch.tiny_models import built, saved


@pytest.mark.parametrize("tied", [False, True])
def test_a_real_run_has_the_bits_of_the_converted_module(tmp_path, tied):
    module = built("LlamaForCausalLM", tie_word_embeddings=tied)
    saved(copy.deepcopy(module).to(torch.bfloat16), tmp_path)
    for weight in module.parameters():
        weight.data = weight.data.bfloat16().float()
    ids = np.arange(1, 13).reshape(2, 6)
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    model = load_job(f"hf:{tmp_path}", dtypes=["float32"], data=data).model

    (found,) = model.witness.record(model, range(2), "float32", "cpu").outputs.values()

    with torch.no_grad():
        wanted = module(**{name: torch.from_numpy(x) for name, x in data.items()}).logits
    assert np.array_equal(found.reshape(wanted.shape), wanted.numpy())


def test_only_a_dense_layer_leaves_its_stand_in_empty():
    source, stand_in, weights = torch.ones(3, 2).bfloat16(), torch.zeros(3, 2), DeferredWeights()
    weights.add(stand_in, source)

    assert weights.read_by(torch.nn.functional.linear, stand_in).tolist() == source.tolist()
    assert weights.read_by(torch.Tensor.dtype.__get__, stand_in) is stand_in
    assert not stand_in.any()

    weights.read_by(torch.Tensor.mul_, stand_in).mul_(2)
    assert (weights.read_by(torch.nn.functional.linear, stand_in) == 2).all()
