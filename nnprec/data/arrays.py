"""Named arrays, in memory or in .npy, .npz and .safetensors files. Nothing ever unpickles."""

import json
import math
import os
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from nnprec.config.input import Data
from nnprec.data.stored import ArrayFile, Order, Stored, exact_type
from nnprec.errors import UserError
from nnprec.limits import MAX_LOADED_BYTES
from nnprec.numerics.arrays import Array, Shape

_ENDINGS = ".npy, .npz, .safetensors or .csv"
_TABLE_ENDINGS = (".csv", ".tsv", ".txt")

_USUAL_NAMES = ("input", "inputs", "x", "data")

_SAFETENSORS_TYPES = {
    "BOOL": "?",
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)},
}
_SAFETENSORS_NARROW_TYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
# What NumPy and zipfile raise on a file that is cut short, scrambled or encrypted.
_DAMAGE = (
    ValueError, TypeError, EOFError, SyntaxError, RuntimeError, OverflowError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
_CHUNK_BYTES = 2**20
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


class GivenDataPlace(str):
    """The place of samples that were given as arrays, and so have no file's name."""


GIVEN_DATA = GivenDataPlace("the data")


def is_table(data: object) -> bool:
    return isinstance(data, Path) and data.suffix.lower() in _TABLE_ENDINGS


def open_data(data: Data, origin: str) -> dict[str, Stored]:
    """Any but a CSV file. An array with no name has the name ''."""
    if isinstance(data, Path):
        return open_arrays(data, _ENDINGS)
    if isinstance(data, Mapping):
        place = GivenDataPlace if isinstance(origin, GivenDataPlace) else str
        return {name: Stored.holding(x, place(f"{origin}: '{name}'")) for name, x in data.items()}
    return {"": Stored.holding(data, origin)}


def only_array(names: Collection[str], usual: Collection[str] = _USUAL_NAMES) -> str | None:
    """The name of a lone array, or of the one that has a usual name."""
    found = [name for name in names if len(names) == 1 or name.lower() in usual]
    return found[0] if len(found) == 1 else None


def open_arrays(path: Path, endings: str, *, keep: bool = True) -> dict[str, Stored]:
    """The array of an .npy file has the name ''. `endings` is what the caller tells users.

    A compressed array cannot be mapped. With `keep` it is unpacked once, and otherwise each time.
    """
    match path.suffix.lower():
        case ".npy":
            return _open_npy(path)
        case ".npz":
            return _open_npz(path, keep)
        case ".safetensors":
            return _open_safetensors(path)
        case ".pt" | ".pth" | ".bin" | ".ckpt" | ".pkl" | ".pickle":
            hint = "a pickle can run code: save it with safetensors.torch.save_file instead"
        case _:
            hint = f"the name must end in {endings}"
    raise UserError("cannot read this kind of file", place=str(path), hint=hint)


@contextmanager
def _intact(source: ArrayFile) -> Iterator[IO[bytes]]:
    try:
        with source.opened() as file:
            yield file
    except _DAMAGE as error:
        cause = f"the file is truncated, or is not an {source.path.suffix} file"
        raise UserError(cause, place=source.place, hint=str(error)[:100] or None) from None


def _npy_header(file: IO[bytes], size: int, place: str) -> tuple[Shape, Order, np.dtype[Any]]:
    first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        shape, fortran, dtype = read(file)
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if not dtype.hasobject and (claimed != held or min(shape, default=0) < 0):
        cause = f"the header promises {claimed:,} bytes for the shape {list(shape)}, "
        hint = "the file is truncated" if claimed > held else "it must hold just one array"
        raise UserError(cause + f"but {held:,} follow", place=place, hint=hint)
    return shape, "F" if fortran else "C", dtype


def _open_npy(path: Path) -> dict[str, Stored]:
    source = ArrayFile(path)
    with _intact(source) as file:
        shape, order, dtype = _npy_header(file, path.stat().st_size, str(path))
        offset = file.tell()
    exact_type(dtype, str(path))
    return {"": Stored(str(path), shape, lambda: source.mapped(dtype, offset, shape, order))}


def _open_npz(path: Path, keep: bool) -> dict[str, Stored]:
    source = ArrayFile(path)

    def member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, place: str) -> Stored:
        with archive.open(info) as content:
            shape, order, dtype = _npy_header(content, info.file_size, place)
            header = content.tell()

        @cache
        def offset() -> int:
            exact_type(dtype, place)
            return _checked_offset(source, info) + header

        def unpack() -> Array:
            exact_type(dtype, place)
            return _unpacked(source, info, place)[header:].view(dtype).reshape(shape, order=order)

        if info.compress_type == zipfile.ZIP_STORED:
            return Stored(place, shape, lambda: source.mapped(dtype, offset(), shape, order))
        return Stored(place, shape, cache(unpack) if keep else unpack)

    with _intact(source) as file, zipfile.ZipFile(file) as archive:
        return {
            (name := info.filename[:-4]): member(archive, info, f"{path}: '{name}'")
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }


def _seek_member(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset)
    return file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)


def _chunks(file: IO[bytes], info: zipfile.ZipInfo) -> Iterator[bytes]:
    """A member's bytes, without reading the whole directory again. The checksum is tested last."""
    _seek_member(file, info)
    with zipfile.ZipExtFile(file, "r", info) as content:
        yield from iter(lambda: content.read(_CHUNK_BYTES), b"")


def _checked_offset(source: ArrayFile, info: zipfile.ZipInfo) -> int:
    """Where an uncompressed member begins. A mapping would not notice that it is damaged."""
    with _intact(source) as file:
        if sum(map(len, _chunks(file, info))) != info.file_size:
            raise EOFError
        return _seek_member(file, info)


def _unpacked(source: ArrayFile, info: zipfile.ZipInfo, place: str) -> Array:
    if info.file_size > MAX_LOADED_BYTES:
        cause = f"{info.file_size:,} bytes are past the limit of {MAX_LOADED_BYTES:,}"
        raise UserError(cause, place=place, hint="an uncompressed file may have any size")
    content = bytearray()
    with _intact(source) as file:
        for chunk in _chunks(file, info):
            content += chunk
        return np.frombuffer(content, np.uint8, info.file_size)


def _open_safetensors(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    # The library checks the header. Its NumPy loader lacks fp8, so the values are mapped here.
    source = ArrayFile(path)
    with source.opened() as file:
        try:
            with safe_open(path, framework="numpy"):
                length = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            cause = "the file is truncated, or is not a .safetensors file"
            raise UserError(cause, place=str(path), hint=str(error)[:100]) from None
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)

    def tensor(place: str, entry: dict[str, Any]) -> Stored:
        offset, shape = 8 + length + entry["data_offsets"][0], tuple(entry["shape"])
        return Stored(
            place, shape, lambda: source.mapped(_named_type(entry["dtype"], place), offset, shape)
        )

    return {name: tensor(f"{path}: '{name}'", entry) for name, entry in header.items()}


def _named_type(name: str, place: str) -> np.dtype[Any]:
    if name in _SAFETENSORS_NARROW_TYPES:
        import ml_dtypes

        narrow: type[np.generic] = getattr(ml_dtypes, _SAFETENSORS_NARROW_TYPES[name])
        return np.dtype(narrow)
    if name not in _SAFETENSORS_TYPES:
        raise UserError(f"cannot read values of the type {name}", place=place)
    return np.dtype(_SAFETENSORS_TYPES[name])
