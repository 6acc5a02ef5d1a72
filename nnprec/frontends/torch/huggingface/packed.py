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
from nnprec.errors import UserError

_PARTS = "qweight", "qzeros", "scales", "g_idx"
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}  # the first is the default


def unpacked(
    state: Mapping[str, Any], keys: Mapping[str, Any], place: str
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The state with each packed layer's `weight`, by output channel, and how it was stored."""
    method, named = keys["quant_method"], ("version", "checkpoint_format", "format")
    format = next((str(keys[x]).lower() for x in named if keys.get(x)), _FORMATS[method][0])
    if format not in _FORMATS[method]:
        raise UserError(f"nnprec does not read the {method.upper()} layout '{format}'", place=place)
    if extra := next((key for key in ("rotation", "adapter") if keys.get(key)), None):
        raise UserError(f"nnprec does not follow this checkpoint's {extra}", place=place)
    result, tensors = dict(state), {}
    for layer in (x.removesuffix(".qweight") for x in state if x.endswith(".qweight")):
        parts = {x: result.pop(f"{layer}.{x}") for x in _PARTS if f"{layer}.{x}" in state}
        try:
            bits = _bits(parts)
            codes, zeros = _awq(parts, bits) if method == "awq" else _gptq(parts, bits, format)
            width, name, scales = len(codes), f"{layer}.weight", parts["scales"]
            group = _group_size(keys.get("group_size"), width, len(scales))
            in_order = torch.arange(width) // group
            groups = parts.get("g_idx", in_order).long()
            if codes.shape[1] != scales.shape[1]:
                raise ValueError("its `qweight` and its `scales` are for different outputs")
            if groups.shape != (width,) or groups.min() < 0 or groups.max() >= len(scales):
                raise ValueError(
                    f"its `g_idx` must give each of {width:,} inputs one of its groups"
                )
        except ValueError as error:
            cause = f"the quantised layer '{layer}' cannot be read: {error}"
            raise UserError(cause, place=place) from None
        result[name] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        tensors[name] = StoredTensor(
            name,
            f"int{bits}/{group}" if group < width else f"int{bits}",
            sum(x.nbytes for x in parts.values()),
            Grid(2**bits, group if torch.equal(groups, in_order) else width),
        )
    if not tensors:
        cause = f"its configuration names {method.upper()}, but no layer has a `qweight`"
        raise UserError(cause, place=place)
    return result, tensors


def _bits(parts: Mapping[str, Any]) -> int:
    """The shapes give them, since they may vary by layer."""
    for name in ("qweight", "qzeros", "scales"):
        if (part := parts.get(name)) is None:
            raise ValueError(f"it has no `{name}`")
        packs = name != "scales"
        fits = part.dtype == torch.int32 if packs else part.is_floating_point()
        if not fits or part.ndim != 2 or not part.numel():
            raise ValueError(f"its `{name}` must be a matrix of {'int32' if packs else 'floats'}")
    (groups, words), shape = parts["qzeros"].shape, parts["scales"].shape
    if groups != shape[0] or not 1 <= (bits := int(32 * words // shape[1])) <= 8:
        raise ValueError("its `qzeros` do not fit its `scales`")
    return bits


def _group_size(named: Any, width: int, count: int) -> int:
    """It may vary by layer too. Only a short last group needs the configuration's word."""
    if isinstance(named, int) and named > 0 and -(-width // named) == count:
        return min(named, width)
    if width % count:
        raise ValueError(f"`group_size` does not part its {width:,} inputs into {count:,} groups")
    return width // count


def _gptq(parts: Mapping[str, Any], bits: int, format: str) -> tuple[Any, Any]:
    codes, zeros, (groups, outputs) = parts["qweight"], parts["qzeros"], parts["scales"].shape
    shape = 32 * len(codes) // bits, codes.shape[1]
    codes = unpack_from_int32(codes, bits, shape, packed_dim=0)
    zeros = unpack_from_int32(zeros, bits, (groups, outputs))
    codes, zeros = (x.int() + 2 ** (bits - 1) for x in (codes, zeros))  # it gives them signed
    return codes, (zeros + 1) % 2**bits if format == "gptq" else zeros  # version 1 stores z - 1


def _awq(parts: Mapping[str, Any], bits: int) -> tuple[Any, Any]:
    if bits != 4:
        raise ValueError(f"nnprec reads AWQ's codes of 4 bits, and not of {bits}")
    both = AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], bits)
    codes, zeros = AutoAWQConverter.reverse_awq_order(*both, bits)
    return codes.int() % 2**bits, zeros.int() % 2**bits
