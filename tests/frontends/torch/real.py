"""PyTorch really running a module in a dtype."""

import copy
import math

import torch
from torch.utils._pytree import tree_leaves

ON_A_CPU = ["float16", "bfloat16", "autocast-float16", "autocast-bfloat16"]


def first_output(module, inputs, dtype):
    name = dtype.removeprefix("autocast-")
    stored = getattr(torch, name) if name == dtype else torch.float32
    inputs = {n: x.to(stored, copy=True) if x.is_floating_point() else x for n, x in inputs.items()}
    module, before = copy.deepcopy(module).eval().to(stored), torch.backends.mkldnn.enabled
    # Under autocast, an LSTM asks oneDNN for a 16-bit kernel even where the processor has none.
    if short := {"float16": "fp16", "bfloat16": "bf16"}.get(name):
        torch.backends.mkldnn.enabled = getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.autocast("cpu", getattr(torch, name), name != dtype):
            return tree_leaves(module(**inputs))[0].detach().double()
    finally:
        torch.backends.mkldnn.enabled = before
        torch.backends.mha.set_fastpath_enabled(True)


def real_digits(module, inputs, dtype, reference="float64"):
    exact, y = (first_output(module, inputs, each) for each in (reference, dtype))
    error = float((y - exact).norm() / exact.norm())
    return -math.log10(error) if error else math.inf


def errors_of(run):
    return [finding for finding in run.findings if finding.severity == "error"]
