"""Weights in one file, or in the shards that an index names, as Hugging Face saves them."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nnprec.data.arrays import open_arrays
from nnprec.data.stored import Stored
from nnprec.errors import UserError
from nnprec.files import read_at_most

ENDINGS = ".safetensors, .safetensors.index.json or .npz"

_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")
_MAX_INDEX_BYTES = 2**26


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
    try:
        index = json.loads(read_at_most(path, _MAX_INDEX_BYTES, "an index"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"not valid JSON: {error}", place=str(path)) from None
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
