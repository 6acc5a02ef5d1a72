"""The types that each tensor may take, and the size of the file, from its header alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import gguf

from nnprec.errors import UserError, listed, nearest
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile, GgufTensor

Types = Mapping[str, str]  # by the tensor's name

TABLE, _HEAD = "token_embd.weight", "output.weight"
_POSITIONS = "position_embd.weight"  # the one matrix that llama-quantize never narrows
_ADDED_SETTINGS = 512  # bytes, at most, with which llama-quantize records what it did

# Rising in size. The rows of most models divide into blocks of 256, and the rest into those of 32.
_SUPER_BLOCKS = "IQ1_S IQ2_XXS IQ2_XS Q2_K IQ3_XXS Q3_K IQ4_XS Q4_K Q5_K Q6_K"
_BLOCKS = "IQ4_NL Q4_1 Q5_0 Q5_1"
_OTHERS = "IQ1_M IQ2_S IQ3_S Q4_0 Q8_0 F16 BF16"
_KNOWN = f"{_SUPER_BLOCKS} {_BLOCKS} {_OTHERS}".split()
# Each candidate takes a run of llama-quantize, and the narrowest take longest. One that is this
# many bits under the file's average has about eight times the variance, and is seldom chosen.
_BELOW_AVERAGE = 1.5


def block_of(type: str) -> int:
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0])


def bits_of(type: str) -> float:
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    return float(8 * size / block)


def bytes_of(file: GgufFile) -> int:
    return sum(part.stat().st_size for part in file.parts)


def parsed_types(names: Sequence[str]) -> list[str]:
    types = [{"FLOAT16": "F16", "BFLOAT16": "BF16"}.get(x.upper(), x.upper()) for x in names]
    for name, type in zip(names, types, strict=True):
        if type not in _KNOWN:
            hint = nearest(name, _KNOWN) or f"they are {listed(sorted(_KNOWN, key=bits_of))}"
            cause = f"'{name}' is not one of llama.cpp's types for a tensor"
            raise UserError(cause, place="--dtype", hint=hint)
    return [*dict.fromkeys(types)]


@dataclass(frozen=True)
class Sizes:
    file: GgufFile
    candidates: Mapping[str, Sequence[str]]  # of each tensor that can be narrowed, rising in size
    chosen: bool  # by the user

    @classmethod
    def of(cls, file: GgufFile, types: Sequence[str] = ()) -> Self:
        matrices = (x for x in file.tensors.values() if len(x.shape) > 1 and x.name != _POSITIONS)
        head = _HEAD if _HEAD in file.tensors else TABLE
        candidates = {
            x.name: sorted(_candidates(x, types, x.name == head), key=bits_of) for x in matrices
        }
        if not candidates:
            raise UserError("the file has no matrices", place=str(file.parts[0]))
        return cls(file, candidates, bool(types))

    @property
    def parameters(self) -> dict[str, int]:
        return {name: math.prod(x.shape) for name, x in self.file.tensors.items()}

    @property
    def fixed(self) -> int:
        """The bytes that no choice changes: the header, the padding, the norms and the biases."""
        narrowed = sum(self.file.tensors[x].bytes for x in self.candidates)
        return bytes_of(self.file) + _ADDED_SETTINGS - narrowed

    @property
    def smallest(self) -> int:
        return self._least(self.candidates)

    def bytes(self, tensor: str, type: str) -> int:
        size = math.prod(self.file.tensors[tensor].shape) * bits_of(type) / 8
        alignment = int(self.file.settings.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT))
        return math.ceil(size / alignment) * alignment

    def allows(self, types: Types) -> bool:
        """A user who names types may have a runtime that loads no others."""
        return not self.chosen or all(types[name] in x for name, x in self.candidates.items())

    def worth_pricing(self, most: int) -> Mapping[str, Sequence[str]]:
        """The candidates, without those that are far too narrow for a file of this size."""
        if self.chosen:
            return self.candidates
        counts = self.parameters
        average = 8 * (most - self.fixed) / sum(counts[name] for name in self.candidates)
        kept = {}
        for name, types in self.candidates.items():
            # The widest type under the average stays, however far under: the size may need it.
            under = max((bits for bits in map(bits_of, types) if bits <= average), default=0.0)
            least = min(under, min(average, bits_of("Q8_0")) - _BELOW_AVERAGE)
            kept[name] = [x for x in types if bits_of(x) >= least]
        return kept if self._least(kept) <= most else self.candidates

    def _least(self, candidates: Mapping[str, Sequence[str]]) -> int:
        """The bytes of the file with the first of each. It is a little too high, never too low."""
        return self.fixed + sum(self.bytes(name, types[0]) for name, types in candidates.items())


def _candidates(tensor: GgufTensor, chosen: Sequence[str], is_head: bool) -> list[str]:
    """A tensor whose rows suit none of the types takes 16 bits.

    What a head reads may have outliers, and kernels round that in the blocks of the head's type.
    So it is offered the small blocks too.
    """

    def fitting(types: Sequence[str]) -> list[str]:
        return [x for x in types if tensor.shape[-1] % block_of(x) == 0]

    half = "BF16" if tensor.type == "BF16" else "F16"
    if chosen:
        return fitting(chosen) or [half]
    large = fitting(_SUPER_BLOCKS.split())
    small = _BLOCKS.split() if is_head or not large else []
    return fitting([*large, *small, "Q8_0", half])
