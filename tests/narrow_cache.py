"""A transformers model with a quantised cache, in plain PyTorch. It shares no code with nnprec."""

from inspect import signature

import torch
from transformers import DynamicCache


def int8(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def e4m3(x):
    return x.to(torch.float8_e4m3fn).to(x.dtype)


def fp8_dynamic(x):
    scale = x.abs().amax(-1, keepdim=True) / 448
    return e4m3(x / scale) * scale


def q8_0(x):
    blocks = x.unflatten(-1, (-1, 32))
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scale).round() * scale.half()).flatten(-2)


def q4_0(x):
    blocks = x.unflatten(-1, (-1, 32))
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (blocks / scale + 8.5).floor().clamp(max=15) - 8
    return (codes * scale.half()).flatten(-2)


FORMATS = {
    "storage": lambda x: x,
    "int8": int8,
    "fp8-dynamic": fp8_dynamic,
    "float8_e4m3fn": e4m3,
    "q8_0": q8_0,
    "q4_0": q4_0,
}


class NarrowCache(DynamicCache):
    def __init__(self, keys, values):
        super().__init__()
        self.formats = FORMATS[keys], FORMATS[values]

    def update(self, keys, values, *others, **named):
        pairs = zip(self.formats, (keys, values), strict=True)
        return super().update(*(f(x.float()).to(x.dtype) for f, x in pairs), *others, **named)


@torch.no_grad()
def logits(model, tokens, keys=None, values=None):
    cache = NarrowCache(keys, values) if keys else None
    name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    return model(tokens, use_cache=bool(keys), **{name: cache}).logits.double()


def divergence(true, found):
    log_p, log_q = true.log_softmax(-1), found.log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())
