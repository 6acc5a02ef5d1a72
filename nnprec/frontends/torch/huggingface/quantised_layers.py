"""Asks bitsandbytes, torchao and compressed-tensors for the values of their layers' weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nnprec.engine.checkpoint import Activations, Grid
from nnprec.frontends.torch.kernels import type_name

# For floats, twice the largest value over the widest step: 2 x 448 / 32 for float8_e4m3fn.
_FLOAT_LEVELS = {"float8_e4m3fn": 28, "float8_e5m2": 14, "float8": 28, "float6": 14, "float4": 6}
_NF4_LEVELS = 16  # its steps are narrow where most values lie


@dataclass(frozen=True)
class Dequantised:
    weight: Any
    type: str
    bytes: int
    grid: Grid
    activations: Activations | None = None
    compute: Any = None  # the type of its product, if that need not be its input's


def dequantised_weight(layer: Any) -> Dequantised | None:
    """None for a plain layer. Raises `ValueError` for one that cannot be read."""
    weight = dict(layer._parameters.items()).get("weight")  # TorchScript's is no dict
    library = type(weight).__module__.partition(".")[0]
    if library == "bitsandbytes":
        return _of_bitsandbytes(layer)
    if library == "torchao":
        return _of_torchao(weight)
    if getattr(layer, "quantization_scheme", None):
        return _of_compressed_tensors(layer)
    if hasattr(layer, "qweight"):  # each kernel repacks the codes in its own way
        raise ValueError("a loaded GPTQ or AWQ layer cannot be read; give its checkpoint as hf:")
    return None


def _bytes(*parts: Any) -> int:
    return sum(x.nbytes for x in parts if torch.is_tensor(x))


def _of_bitsandbytes(layer: Any) -> Dequantised:
    from bitsandbytes import functional

    weight = layer.weight
    if state := getattr(weight, "quant_state", None):
        if getattr(state, "packing_format_for_cpu", False):
            raise ValueError("bitsandbytes has repacked it for a CPU; give it before its first run")
        levels = _NF4_LEVELS if state.quant_type == "nf4" else _FLOAT_LEVELS["float4"]
        return Dequantised(
            functional.dequantize_4bit(weight.data, state),
            f"{state.quant_type}/{state.blocksize}",
            _bytes(weight.data, state.absmax, state.state2 and state.state2.absmax),
            Grid(levels, state.blocksize),
            compute=getattr(layer, "compute_dtype", None),
        )
    if weight.dtype != torch.int8:
        raise ValueError("bitsandbytes quantises it only once it is moved to a device")
    scales = layer.state.SCB if weight.SCB is None else weight.SCB
    activations = Activations("int8, apart from their outliers")
    if not layer.state.threshold:
        activations = Activations("int8", "int8-dynamic")
    values = functional.int8_vectorwise_dequant(weight.data, scales)
    grid = Grid(2**8, weight.shape[1])
    return Dequantised(values, "int8", _bytes(weight.data, scales), grid, activations)


def _of_torchao(weight: Any) -> Dequantised:
    kind = type(weight).__name__
    if kind not in ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor"):
        raise ValueError(f"torchao cannot dequantise its {kind} on a CPU")
    if getattr(weight, "act_pre_scale", None) is not None:
        raise ValueError("it multiplies its input by scales of its own")
    element = type_name(getattr(weight, "target_dtype", weight.qdata.dtype))
    bits = 8 if element in _FLOAT_LEVELS else int(element.removeprefix("int"))
    *rows, group = weight.block_size
    scales = _bytes(weight.scale, getattr(weight, "zero_point", None))
    return Dequantised(
        weight.dequantize(),
        element if group == weight.shape[-1] else f"{element}/{group}",
        weight.numel() * bits // 8 + scales,
        Grid(_FLOAT_LEVELS.get(element, 2**bits), group if {*rows} == {1} else None),
        _torchaos_activations(weight),
    )


def _torchaos_activations(weight: Any) -> Activations | None:
    if getattr(weight, "activation_quantization", None):
        return Activations("int8 with zero points")
    if not (keys := getattr(weight, "act_quant_kwargs", None)):
        return None
    element = type_name(getattr(keys, "float8_dtype", torch.int8))
    special = any(getattr(keys, x, None) for x in ("reduce_range", "hp_value_lb", "hp_value_ub"))
    symmetric = getattr(getattr(keys, "mapping_type", None), "name", "SYMMETRIC") == "SYMMETRIC"
    dynamic = getattr(weight, "act_quant_scale", None) is None
    if dynamic and symmetric and not special and type(keys.granularity).__name__ == "PerRow":
        return Activations(element, _DYNAMIC.get((element.partition("_e4m3fn")[0], None)))
    return Activations(f"{element}, but not by each token's own peak")


# Our scaled formats for activations, by their element and by any group within a token.
_DYNAMIC = {
    ("int8", None): "int8-dynamic",
    ("float8", None): "fp8-dynamic",
    ("float8", 128): "fp8-block",
}


def _of_compressed_tensors(layer: Any) -> Dequantised:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format

    scheme = layer.quantization_scheme
    if not (keys := scheme.weights) or scheme.output_activations:
        raise ValueError("it quantises a layer's results, or the cache, with scales of its own")
    format = scheme.format or infer_module_format(type(layer), scheme)
    compressor = BaseCompressor.get_value_from_registry(getattr(format, "value", format))
    state = dict(_own_tensors(layer))
    if layer.quantization_status != "compressed":  # its weights are rounded only as it runs
        state = compressor.compress(state, scheme)
    size = _bytes(*(x for name, x in state.items() if name.startswith("weight")))
    weight, element = compressor.decompress(state, scheme)["weight"], _element(keys)
    by_rows = "weight_g_idx" in state or keys.strategy == "channel"
    return Dequantised(
        weight,
        f"{element}/{keys.group_size}" if keys.group_size else element,
        size,
        Grid(
            _FLOAT_LEVELS.get(element, 2**keys.num_bits),
            weight.shape[-1] if by_rows else keys.group_size,
        ),
        scheme.input_activations and _compressed_activations(scheme.input_activations),
    )


def _own_tensors(layer: Any) -> Iterator[tuple[str, Any]]:
    for name, tensor in (
        *layer.named_parameters(recurse=False),
        *layer.named_buffers(recurse=False),
    ):
        yield name, tensor.data


def _element(keys: Any) -> str:
    return f"{getattr(keys.type, 'value', keys.type)}{keys.num_bits}"


def _compressed_activations(keys: Any) -> Activations:
    element = _element(keys)
    if keys.dynamic is not True:
        return Activations(f"{element} with stored scales")
    plain = keys.symmetric and keys.strategy in ("token", "group")
    return Activations(element, _DYNAMIC.get((element, keys.group_size)) if plain else None)
