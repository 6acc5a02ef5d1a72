"""Loads `FILE.gguf` as a transformers module, whose weights are the file's dequantised values."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

from nnprec.engine.checkpoint import StoredTensor
from nnprec.errors import UserError, listed
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile
from nnprec.frontends.torch.huggingface.gguf_settings import configuration, setting_names
from nnprec.frontends.torch.huggingface.stored import note_storage, transposed_weights
from nnprec.numerics.arrays import Array

_ROTARY_FACTORS = "rope_freqs.weight"  # Llama 3 divides each rotary frequency by one
# Pre-tokenizers that part each digit from the next, which transformers takes for GPT-2's.
_SINGLE_DIGITS = "smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"
# Those for which llama.cpp starts a text with BOS, unless the file says otherwise.
_WITH_BOS = "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"


@dataclass(frozen=True)
class GgufModel:
    """How a file's tensors become a module's parameters."""

    file: GgufFile
    config: Any
    parameters: Mapping[str, str]  # by the tensor's name. A tied head has no tensor of its own.

    @staticmethod
    def opened(path: Path) -> "GgufModel":
        """Once every tensor is known to have its place and its shape. No weight is read yet."""
        file = GgufFile.opened(path)
        config = configuration(file)
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(config)
        architecture = {x: key for key, x in gguf.MODEL_ARCH_NAMES.items()}[file.architecture]
        names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        shapes = {name: tuple(x.shape) for name, x in empty.named_parameters()}
        parameters = {names.get_name(x, (".weight", ".bias")) or x: x for x in shapes}
        if missing := [name for name in parameters if name not in file.tensors]:
            raise UserError(f"the file lacks the tensor {listed(missing, 3)}", place=str(path))
        if stray := sorted(file.tensors.keys() - {*parameters, _ROTARY_FACTORS}):
            cause = f"a {type(empty).__name__} has no place for the tensor {listed(stray, 3)}"
            raise UserError(cause, place=str(path))
        model = GgufModel(file, config, parameters)
        for name, parameter in parameters.items():
            model._check_shape(name, shapes[parameter])
        return model

    def in_module_layout(self, tensor: str, values: Array) -> Array:
        """Undoes what the converter did to a tensor's values.

        Llama's q and k rows are permuted, GPT-2's matrices are transposed, and Gemma's norms have
        gained 1. So a matrix's error may be passed too, but not a norm's.
        """
        if tensor == "output.weight":  # GPT-2's processor would store it elsewhere
            return values
        kind = TENSOR_PROCESSORS.get(self.file.architecture, TensorProcessor)
        return np.asarray(kind(config=vars(self.config)).process(values, tensor).weights)

    def weights(self, tensor: str) -> Any:
        values = self.in_module_layout(tensor, self.file.tensors[tensor].values())
        return torch.from_numpy(np.ascontiguousarray(values))

    def module(self) -> Any:
        """In float32, which holds every type's values, and in which llama.cpp keeps results."""
        state = {name: self.weights(tensor) for tensor, name in self.parameters.items()}
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        module = kind.from_pretrained(
            None, config=self.config, state_dict=state, dtype=torch.float32
        )
        if factors := self.file.tensors.get(_ROTARY_FACTORS):
            module.model.rotary_emb.inv_freq /= torch.from_numpy(factors.values())
        transposed = transposed_weights(module)
        stored = {
            name: StoredTensor(x.name, x.type, x.bytes, x.grid, name in transposed)
            for tensor, name in self.parameters.items()
            for x in [self.file.tensors[tensor]]
        }
        note_storage(module, stored, names=setting_names(self.file))
        return module

    def _check_shape(self, name: str, wanted: tuple[int, ...]) -> None:
        tensor = self.file.tensors[name]
        try:
            fits = self.in_module_layout(name, np.zeros(tensor.shape, np.int8)).shape == wanted
        except ValueError:  # its rows cannot be shared among the heads
            fits = False
        if not fits:
            cause = f"'{name}' has the shape {list(tensor.shape)}, which its settings do not give"
            hint = "it is transposed" if sorted(tensor.shape) == sorted(wanted) else None
            raise UserError(cause, place=str(tensor.file), hint=hint)


def gguf_tokenizer(first_part: Path) -> Any:
    """transformers', put right where it would not give llama.cpp's tokens."""
    architecture, vocabulary, keys = get_gguf_tokenizer(str(first_part))
    backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
    if vocabulary.get("pre_tokenizer_type") in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if vocabulary.get("pre_tokenizer_type") in _WITH_BOS:
        keys.setdefault("add_bos_token", True)
    is_spaced = isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace)
    if is_spaced and not vocabulary.get("add_prefix_space", True):
        backend.pre_tokenizer.prepend_scheme = "never"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **keys)
