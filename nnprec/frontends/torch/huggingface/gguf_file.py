"""A GGUF file's settings and tensors, as llama.cpp's own package reads them."""

import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from transformers.integrations.gguf import read_gguf_metadata

from nnprec.engine.checkpoint import Grid
from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.numerics.arrays import Array

_MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_AGAIN = "download or convert it again"
_NAMING = "its parts must be of one model, and be named NAME-00001-of-0000N.gguf and so on"
# A block that was added to a model may start with these at zero, and a bias may be zero anywhere.
_MAY_BE_ZERO = ".bias", ".attn_output.weight", ".ffn_down.weight"


@dataclass(frozen=True)
class GgufTensor:
    name: str  # such as blk.0.attn_q.weight
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # as NumPy counts: blocks lie along the last axis
    file: Path
    data: Array  # mapped from the file

    @property
    def bytes(self) -> int:
        return self.data.nbytes

    @property
    def is_quantised(self) -> bool:
        return self.grid is not None

    @property
    def grid(self) -> Grid | None:
        """The first digit in a type's name is the bits of its codes, but TQ's are ternary."""
        block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        if block == 1:
            return None
        bits = int(next(filter(str.isdigit, self.type)))
        return Grid(3 if self.type.startswith("TQ") else 2**bits, block)

    def values(self) -> Array:
        """Dequantised to float32, in the file's layout.

        No checksum guards them. But a download that has stopped may leave zeros in a file of the
        whole size, and a model with no weights would be exact in every format.
        """
        values = self._dequantised()
        if not np.isfinite(values).all():
            cause = f"the file is damaged: '{self.name}' holds NaN or infinite values"
            raise UserError(cause, place=str(self.file), hint=_AGAIN)
        if not (values.any() or self.name.endswith(_MAY_BE_ZERO)):
            cause = f"the file is damaged or unfinished: '{self.name}' holds only zeros"
            raise UserError(cause, place=str(self.file), hint=_AGAIN)
        return values

    def _dequantised(self) -> Array:
        try:
            with np.errstate(all="ignore"):  # a damaged scale may be infinite
                if self.type == "Q1_0":
                    return _signs(self.data).reshape(self.shape)
                return np.array(gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type]))
        except NotImplementedError:
            cause = f"the gguf package cannot read {self.type}, the type of '{self.name}'"
            hint = "try a newer one, or widen it: llama-quantize --allow-requantize IN OUT F32"
            raise UserError(cause, place=str(self.file), hint=hint) from None


@dataclass(frozen=True)
class GgufFile:
    parts: tuple[Path, ...]  # the first has the settings and the tokenizer
    settings: Mapping[str, Any]  # a list of strings is only counted
    tensors: Mapping[str, GgufTensor]

    @staticmethod
    def opened(path: Path) -> "GgufFile":
        """Any part of a split file stands for the whole. No weight is read yet."""
        parts = _parts(path)
        readers = [_reader(part) for part in parts]
        _require_model(readers[0], path)
        with _parsing(parts[0]):
            settings, _ = read_gguf_metadata(str(parts[0]))
        tensors = {
            x.name: GgufTensor(x.name, x.tensor_type.name, (*x.shape[::-1].tolist(),), part, x.data)
            for part, reader in zip(parts, readers, strict=True)
            for x in reader.tensors
        }
        if (count := settings.get("split.tensors.count", len(tensors))) != len(tensors):
            cause = f"this split model has {count:,} tensors, and only {len(tensors):,} were found"
            raise UserError(cause, place=str(path), hint=_NAMING)
        return GgufFile(parts, settings, tensors)

    @property
    def architecture(self) -> str:
        return str(self.settings["general.architecture"])

    @property
    def name(self) -> str:
        split = _PART.fullmatch(self.parts[0].name)
        return split[1] if split else self.parts[0].stem


def _signs(data: Array) -> Array:
    """Q1_0, which the gguf package does not dequantise: a float16 scale, and then 128 signs."""
    blocks = data.reshape(-1, 2 + 128 // 8)
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    return np.where(np.unpackbits(blocks[:, 2:], 1, bitorder="little"), scales, -scales)


def _parts(path: Path) -> tuple[Path, ...]:
    """llama.cpp too finds the other parts by their names."""
    if not (split := _PART.fullmatch(path.name)) or not os.path.isfile(path):  # noqa: PTH113
        return (path,)
    stem, count, ending = split.groups()
    names = (f"{stem}-{part:05}-of-{count}{ending}" for part in range(1, int(count) + 1))
    parts = tuple(map(path.with_name, names))
    if missing := next((part for part in parts if not part.exists()), None):
        cause = f"this is one of {int(count)} parts, and '{missing.name}' is missing"
        raise UserError(cause, place=str(path), hint="put all the parts in one folder")
    return parts if path in parts else (path,)


class _CheckedReader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's own reader takes what lies past the end for nothing, and may loop on it."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if (end := int(offset) + kind.itemsize * int(count)) > len(self.data):
            raise EOFError(f"it has {len(self.data):,} bytes, and needs at least {end:,}")
        return np.frombuffer(self.data, kind, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Steps over a list. The package would take seconds to make an array of each token."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).data)
        end, data = orig_offs + 12, self.data.data
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                if (end := end + 8) > len(data):
                    break
                end += int.from_bytes(data[end - 8 : end], "little")
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return len(self._get(orig_offs, np.uint8, end - orig_offs)), [], [], [raw_type]


def _reader(path: Path) -> Any:
    with reading(path) as file:
        start = file.read(64)
    if not start.startswith(_MAGIC):
        pointer = start.startswith(b"version https://git-lfs")
        hint = "it is a pointer of Git LFS; run: git lfs pull" if pointer else _AGAIN
        raise UserError("this is not a GGUF file", place=str(path), hint=hint)
    with _parsing(path):
        reader = _CheckedReader(path)
        for one, other in pairwise(sorted(reader.tensors, key=lambda x: x.data_offset)):
            if one.data_offset + one.n_bytes > other.data_offset:
                raise ValueError(f"'{one.name}' and '{other.name}' overlap")
    return reader


def _require_model(first_part: Any, path: Path) -> None:
    """Adapters, projectors and importance matrices are GGUF files too."""
    with _parsing(path):
        fields = (first_part.get_field(key) for key in ("general.type", "split.no"))
        kind, earlier = (field and field.contents() for field in fields)
    if kind not in (None, "model"):
        cause = f"this GGUF file is of the type '{str(kind)[:40]}', and holds no model"
        raise UserError(cause, place=str(path))
    if earlier:
        raise UserError("this is only a later part of a split model", place=str(path), hint=_NAMING)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        cause = f"the file is cut off or damaged: {error}"
        raise UserError(cause, place=str(path), hint=_AGAIN) from None
    except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        cause = f"the file is damaged, or too new for the gguf package: {str(error)[:200]}"
        raise UserError(cause, place=str(path), hint=_AGAIN) from None
