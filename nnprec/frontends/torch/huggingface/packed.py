"""The weights of a GPTQ or AWQ checkpoint: (code - zero) x scale.

transformers runs these only through kernels that repack the codes. So compressed-tensors, which
packs integers as GPTQ does and converts AWQ's order, unpacks them here.
"""

from collections.abc import Mapping
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

from nnprec.engine.checkpoint import Grid, StoredTensor

_PARTS = "qweight", "qzeros", "scales", "g_idx"
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # the first is the default


def unpacked(
    state: Mapping[str, Any], keys: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The state with each packed layer's `weight`, by output channel, and how it was stored.

    Raises `ValueError` for a layout that is not known.
    """
    method, named = keys["quant_method"], ("version", "checkpoint_format", "format")
    format = next((str(keys[x]).lower() for x in named if keys.get(x)), _FORMATS[method][0])
    if format not in _FORMATS[method]:
        raise ValueError(f"nnprec does not read the {method.upper()} layout '{format}'")
    if extra := next((key for key in ("rotation", "adapter") if keys.get(key)), None):
        raise ValueError(f"nnprec does not follow its {extra}")
    result, tensors = dict(state), {}
    for layer in (x.removesuffix(".qweight") for x in state if x.endswith(".qweight")):
        parts = {x: result.pop(f"{layer}.{x}") for x in _PARTS if f"{layer}.{x}" in state}
        scales = parts["scales"]
        bits = 32 * parts["qzeros"].shape[1] // scales.shape[1]  # which may vary by layer
        codes, zeros = _awq(parts, bits) if method == "awq" else _gptq(parts, bits, format)
        width, name = len(codes), f"{layer}.weight"
        group = keys.get("group_size", -1) if "g_idx" not in parts else width // len(scales)
        group = group if 0 < group < width else width
        in_order = torch.arange(width) // group
        groups = parts.get("g_idx", in_order).long()
        result[name] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        tensors[name] = StoredTensor(
            name,
            f"int{bits}/{group}" if group < width else f"int{bits}",
            sum(x.nbytes for x in parts.values()),
            Grid(2**bits, group if torch.equal(groups, in_order) else width),
        )
    if not tensors:
        raise ValueError(f"its configuration names {method.upper()}, but no layer has a `qweight`")
    return result, tensors


def _gptq(parts: Mapping[str, Any], bits: int, format: str) -> tuple[Any, Any]:
    codes, zeros, (groups, outputs) = parts["qweight"], parts["qzeros"], parts["scales"].shape
    codes = unpack_from_int32(codes, bits, (32 * len(codes) // bits, outputs), packed_dim=0)
    zeros = unpack_from_int32(zeros, bits, (groups, outputs))
    codes, zeros = (x.int() + 2 ** (bits - 1) for x in (codes, zeros))  # it gives them signed
    return codes, (zeros + 1) % 2**bits if format == "gptq" else zeros  # version 1 stores z - 1


def _awq(parts: Mapping[str, Any], bits: int) -> tuple[Any, Any]:
    if bits != 4:
        raise ValueError(f"nnprec reads AWQ's codes of 4 bits, and not of {bits}")
    both = AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], bits)
    codes, zeros = AutoAWQConverter.reverse_awq_order(*both, bits)
    return codes.int() % 2**bits, zeros.int() % 2**bits
