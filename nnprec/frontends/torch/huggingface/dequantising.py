"""A copy of a quantised module with plain layers, whose weights are the dequantised values."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from nnprec.engine.checkpoint import Activations, StoredTensor
from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.quantised_layers import Dequantised, dequantised_weight
from nnprec.frontends.torch.huggingface.stored import is_transposed, note_storage
from nnprec.frontends.torch.model.user_model import TorchModel

RECIPE_HINT = "name the model that it was made from, with a recipe such as --dtype int8"


class _Linear(torch.nn.Linear):  # type: ignore[misc]
    """bitsandbytes multiplies in a type of its own, and returns its input's."""

    compute: Any

    def forward(self, x: Any) -> Any:
        operands = (y if y is None else y.to(self.compute) for y in (x, self.weight, self.bias))
        return torch.nn.functional.linear(*operands).to(x.dtype)


def dequantised(model: TorchModel) -> TorchModel:
    """The model itself if it is not quantised. The copy shares all its other tensors."""
    found = {path: x for path, layer in model.modules.items() if (x := _read(model, path, layer))}
    module: Any = model.function
    described = getattr(getattr(module, "config", None), "quantization_config", None)
    if described is not None and not found:
        cause = "this model is quantised in a way that nnprec does not read"
        raise UserError(cause, place=model.place, hint=RECIPE_HINT)
    if not found:
        return model
    layers, tensors = model.modules, dict[str, StoredTensor]()
    memo = {id(x): x for x in (*module.parameters(), *module.buffers())}
    for path, own in found.items():
        memo[id(layers[path])] = plain = _plain(layers[path], own, getattr(module, "dtype", None))
        name, transposed = f"{path}.weight".lstrip("."), is_transposed(plain)
        tensors[name] = StoredTensor(name, own.type, own.bytes, own.grid, transposed)
    result = copy.deepcopy(module, memo)
    if hook := vars(result).pop("ct_decompress_hook", None):
        hook.remove()
    if described is not None:
        del result.config.quantization_config
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):  # which forbid `to`
            vars(result).pop(name, None)
    note_storage(result, tensors, _activations(model, found))
    return replace(model, function=result)


def _read(model: TorchModel, path: str, layer: Any) -> Dequantised | None:
    try:
        if type(layer).__module__.startswith("compressed_tensors.transform"):
            raise ValueError("it rotates its values as it runs")
        if (found := dequantised_weight(layer)) and found.weight.ndim != 2:
            raise ValueError("it is no dense layer or embedding")
    except (ValueError, RuntimeError, KeyError, AttributeError) as error:  # a library's too
        cause = f"the quantised layer '{path}' cannot be followed: {str(error)[:300]}"
        raise UserError(cause, place=model.place, hint=RECIPE_HINT) from None
    return found


def _plain(layer: Any, found: Dequantised, dtype: Any) -> Any:
    weight = found.weight.detach().to(dtype or found.weight.dtype)
    rows, columns = weight.shape
    with torch.device("meta"):
        if isinstance(layer, torch.nn.Linear):
            if getattr(source := getattr(layer, "source_cls", None), "__name__", "") == "Conv1D":
                plain, weight = source(rows, columns), weight.T.contiguous()  # type: ignore[misc]
            elif found.compute in (None, weight.dtype):
                plain = torch.nn.Linear(columns, rows)
            else:
                plain = _Linear(columns, rows)
                plain.compute = found.compute
            plain.bias = layer.bias
        else:  # which may do more than look up, as Gemma's embedding does
            plain = copy.copy(layer)
            plain._parameters = {"bias": layer.bias} if hasattr(layer, "bias") else {}
            for name in ("forward", "quantization_scheme"):
                vars(plain).pop(name, None)
    plain.weight = torch.nn.Parameter(weight, requires_grad=False)
    return plain.train(layer.training)


def _activations(model: TorchModel, found: Mapping[str, Dequantised]) -> Activations | None:
    """`operands` is one format for all dense layers but a language model's head."""
    if not (first := next((x.activations for x in found.values() if x.activations), None)):
        return None
    head = getattr(model.function, "get_output_embeddings", lambda: None)()
    dense = (
        (found[path].activations if path in found else None, layer is head)
        for path, layer in model.modules.items()
        if isinstance(layer, torch.nn.Linear) or is_transposed(layer)
    )
    if all(own == (None if is_head else first) for own, is_head in dense):
        return first
    return Activations(f"{first.words}, in only some of its layers")
