"""Weights in one file, or in the shards that an index names, as Hugging Face saves them.

A quantised checkpoint holds codes, which are weights only once scaled: (code - zero) x scale.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnprec.data.arrays import open_arrays
from nnprec.data.stored import ScaledCodes, Stored, StoredParameter, exact_type
from nnprec.errors import UserError
from nnprec.files import as_json, read_at_most
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FORMATS

ENDINGS = ".safetensors, .safetensors.index.json or .npz"

_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")
_MAX_INDEX_BYTES = 2**26

_SCALES = ("_scale", "_scale_inv")  # both multiply: "inv" undoes the scaling that made the codes
_ZERO = "_zero_point"
_QUANTISERS = re.compile(r"scale|zero|offset|absmax|quant|g_idx|scb", re.I)
_OF_ACTIVATIONS = re.compile(r"(^|[._])(input|output|act|activation|q|k|v|kv)_(scale|zero_point)$")
_ADVICE = "save the weights' own values, as floating-point numbers of 16 bits or more"


def open_checkpoint(path: Path) -> dict[str, Stored]:
    path = main_file(path)
    if not _is_index(path):
        return open_arrays(path, ENDINGS, keep=False)
    shard_of = _read_index(path)
    shards = {
        name: open_arrays(_shard(path, name), ".safetensors", keep=False)
        for name in dict.fromkeys(shard_of.values())
    }
    for tensor, name in shard_of.items():
        if tensor not in shards[name]:
            cause = f"it puts '{tensor}' in '{name}', which has no such tensor"
            raise UserError(cause, place=str(path), hint="are the files from different saves?")
    return {tensor: shards[name][tensor] for tensor, name in shard_of.items()}


def checkpoint_files(path: Path) -> list[Path]:
    """All that belong to it, as far as they can be told."""
    files = []
    with suppress(UserError):
        files.append(path := main_file(path))
        if _is_index(path):
            files += [path.parent / name for name in sorted({*_read_index(path).values()})]
    return files


def main_file(path: Path) -> Path:
    """The path itself, or the weights or the index in that folder."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return path
    found = [path / name for name in _IN_A_FOLDER if os.path.lexists(path / name)]
    if len(found) != 1:
        which = "both {} and {}" if found else "neither {} nor {}"
        cause = f"the folder has {which.format(*_IN_A_FOLDER)}"
        raise UserError(cause, place=str(path), hint="name the file itself")
    return found[0]


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith("index.json")


def _read_index(path: Path) -> Mapping[str, str]:
    """Each tensor's shard."""
    index = as_json(read_at_most(path, _MAX_INDEX_BYTES, "an index"), path)
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all(
        isinstance(name, str) and name.isprintable() and name for name in shard_of.values()
    ):
        raise UserError("expected a `weight_map` from tensors to file names", place=str(path))
    return shard_of


def _shard(index: Path, name: str) -> Path:
    """In Hugging Face's cache, the index and its shards are all links into one other folder."""
    shard = index.parent / name
    real = Path(os.path.realpath(shard))
    if not (real.is_relative_to(index.parent.resolve()) or real.parent == index.resolve().parent):
        hint = "copy it there" if os.path.islink(shard) else None  # noqa: PTH114
        raise UserError(f"the shard '{name}' is outside its folder", place=str(index), hint=hint)
    return shard


def describes_codes(name: str) -> bool:
    """Whether a tensor is, by its name, a scale or the like."""
    return bool(_QUANTISERS.search(name)) and not name.endswith(
        (".weight", ".bias", "in_proj_weight", "in_proj_bias", ".running_mean", ".running_var")
    )


def dequantised(name: str, tensors: Mapping[str, Stored]) -> tuple[StoredParameter, list[str]]:
    """A tensor's values, and the names of the scale and zero point that went into them.

    `tensors` needs to hold only that one and those that describe codes.
    """
    stored = tensors[name]
    dtype = stored.dtype
    exact = exact_type(dtype, stored.place)
    values = StoredParameter(stored, exact if exact.kind == "f" else np.dtype(np.float64))
    is_codes = dtype.kind in "iu" or (dtype.itemsize == 1 and dtype.kind != "b")
    module, _, own = name.rpartition(".")
    others = [x for x in tensors if x != name and not _OF_ACTIVATIONS.search(x)]
    beside = [x for x in others if not module or x.startswith(f"{module}.")]
    scale = next((name + ending for ending in _SCALES if name + ending in tensors), None)
    if is_codes and scale:
        parts = [x for x in (scale, name + _ZERO) if x in tensors]
        # Another tensor's scale, such as bias_scale beside weight, is no reason to refuse.
        _refuse(stored, [x for x in beside if x not in parts and not _scales_another(x, own)])
        zero = _along_rows(tensors[parts[1]], stored) if parts[1:] else 0.0
        if tensors[scale].read().dtype.kind != "f":
            _refuse(stored, [scale])  # exponents, as in MX formats
        return ScaledCodes(stored, _along_rows(tensors[scale], stored), zero), parts
    if not is_codes:  # floats beside a scale could be codes or weights, so they are refused
        _refuse(stored, [x for x in beside if re.search(rf"\b{own}|_{own}$", x[len(module) :])])
        return values, []
    _refuse(stored, beside or [x for x in others if dtype.itemsize == 1])
    if dtype.itemsize == 1 and (dtype.kind in "iu" or _fills_range(values.read(), dtype)):
        cause = f"{stored.place} holds {dtype} codes, but there is no '{name}_scale'"
        raise UserError(cause, hint=_ADVICE)
    return values, []


def _scales_another(name: str, own: str) -> bool:
    owner = re.search(r"([\w]*(?:weight|bias))_(scale|scale_inv|zero_point)$", name)
    return owner is not None and owner[1] != own


def _fills_range(values: Array, dtype: np.dtype[np.generic]) -> bool:
    """Scaled codes reach their type's largest value, such as 448. Plain weights do not."""
    largest = FORMATS[dtype.name].largest if dtype.name in FORMATS else np.inf
    return bool(np.any(np.abs(values) == largest))


def _along_rows(stored: Stored, codes: Stored) -> Array:
    """One number, or one for each output channel. No file records the size of its blocks."""
    values = stored.read().astype(np.float64)
    if values.size != 1 and not (values.size,) == stored.shape[:1] == codes.shape[:1]:
        cause = f"{stored.place} has the shape {list(stored.shape)}"
        raise UserError(f"{cause}, not one value or one for each output channel", hint=_ADVICE)
    return values.reshape(-1, *[1] * (len(codes.shape) - 1))


def _refuse(stored: Stored, unknown: list[str]) -> None:
    if unknown:
        cause = f"{stored.place} is quantised, and nnprec cannot tell how '{unknown[0]}' applies"
        raise UserError(cause, hint=_ADVICE)
