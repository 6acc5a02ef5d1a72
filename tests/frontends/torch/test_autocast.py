"""CUDA's autocast, against PyTorch's header and against types that were seen on a GPU."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnprec
from nnprec.frontends.torch.model.autocast import CUDA_POLICY

RULES = {
    "LOWER_PRECISION_FP": "narrow",
    "FP32": "float32",
    "FP32_SET_OPT_DTYPE": "float32",
    "DIFFERENT_REDISPATCH_SIGNATURE": "float32",
    "PROMOTE": "widest",
}


def test_the_lists_are_those_of_the_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    listed = {}
    for name, text in re.findall(
        r"#define AT_FORALL_(?!DEPRECATED)(\w+)\(_\)(.*)", header.replace("\\\n", "")
    ):
        plain = [".".join(filter(None, x)) for x in re.findall(r" _\((\w+)(?:, (\w+))?\)", text)]
        listed |= dict.fromkeys(plain + re.findall(r'"([\w.]+)"', text), RULES[name])
    assert listed == CUDA_POLICY


def storages(module, device="cuda"):
    x = torch.randn(2, 4, 8)
    run = nnprec.analyze(module, data=x, dtype="autocast-bfloat16", device=device).runs[0]
    return [(layer.type, layer.storage) for layer in run.layers if layer.type != "to"]


def test_functions_that_hide_listed_operators():
    def hiding(x):
        h = x @ x.mT
        return h.square(), 2 / h, F.softmin(h, 1), F.interpolate(h, 7), F.normalize(h), h.std(1)

    found = dict(storages(hiding))
    assert {found[x] for x in ("matmul", "std")} == {"bfloat16"}
    wide = {"square", "pow", "reciprocal", "softmax", "upsample_nearest1d", "linalg_vector_norm"}
    assert [storage for kind, storage in found.items() if kind in wide] == ["float32"] * 5


@pytest.mark.parametrize(("device", "wanted"), [("cuda", "float32"), ("cpu", "bfloat16")])
def test_multihead_attention_s_softmax(device, wanted):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    found = storages(lambda x: attention(x, x, x), device)
    assert [storage for kind, storage in found if kind == "softmax"] == [wanted]
    assert {storage for kind, storage in found if kind in ("linear", "bmm")} == {"bfloat16"}


@pytest.mark.parametrize("tail", [torch.tanh, torch.selu], ids=["whole", "decomposed"])
@pytest.mark.parametrize(
    ("device", "region", "inside"),
    [("cuda", "cuda", "float32"), ("cuda", None, "float32"), ("cpu", "cuda", "bfloat16")],
)
def test_regions_without_autocast(device, region, inside, tail):
    def function(x):
        with torch.autocast(region or x.device.type, enabled=False):
            h = x @ x.mT
        return tail(h @ x)

    found = storages(function, device)
    assert [storage for kind, storage in found if kind == "matmul"] == [inside, "bfloat16"]


def test_pytorch_s_own_autocast_is_put_back():
    storages(nn.Linear(8, 8))
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert ((x @ x).exp().dtype, x.bfloat16().trace().dtype) == (torch.bfloat16, torch.float32)
    assert not torch.is_autocast_enabled("cuda")
