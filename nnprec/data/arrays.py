"""Named arrays in .npy, .npz and .safetensors files. Nothing here ever unpickles."""

import json
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.limits import MAX_LOADED_BYTES
from nnprec.numerics.arrays import Array, Shape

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


@dataclass(frozen=True)
class Stored:
    """An array that is opened only when it is read, so that unused ones cost nothing."""

    place: str
    shape: Shape
    open: Callable[[], Array]

    @classmethod
    def holding(cls, array: Array, place: str) -> "Stored":
        return cls(place, array.shape, lambda: array)

    def reshaped(self, shape: Shape) -> "Stored":
        return Stored(self.place, shape, lambda: self.open().reshape(shape))

    def read(self, rows: slice | None = None) -> Array:
        """A copy with the exact values, as float32, float64 or integers."""
        array = self.open()
        return np.array(array[rows or ...], _exact_type(array.dtype, self.place), order="C")


def open_arrays(path: Path, endings: str = ".npy, .npz or .safetensors") -> dict[str, Stored]:
    """The array of an .npy file has the name ''. `endings` is what the caller tells users."""
    readers = {".npy": _open_npy, ".npz": _open_npz, ".safetensors": _open_safetensors}
    if path.suffix.lower() not in readers:
        hint = f"the name must end in {endings}"
        if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"):
            hint = "a pickle can run code: save it with safetensors.torch.save_file instead"
        raise UserError("cannot read this kind of file", place=str(path), hint=hint)
    return readers[path.suffix.lower()](path)


def first_index(mask: Array) -> list[int]:
    return [int(i) for i in np.unravel_index(mask.argmax(), mask.shape)]


def _exact_type(dtype: np.dtype[Any], place: str) -> np.dtype[Any]:
    if dtype.kind in "iub":
        return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
    for wide in (np.float32, np.float64):
        if dtype.type is not np.void and np.can_cast(dtype, wide):
            return np.dtype(wide)
    hint = None
    if dtype.hasobject:
        hint = "it is a pickle, which can run code; rows of unequal length are saved that way"
    elif dtype.kind == "V" and not dtype.names:
        hint = "NumPy forgets bfloat16 and fp8 when it saves them: use float32 or .safetensors"
    cause = f"the values must be real numbers of up to 64 bits, not {dtype}"
    raise UserError(cause, place=place, hint=hint)


@contextmanager
def _intact(path: Path) -> Iterator[IO[bytes]]:
    try:
        with reading(path) as file, warnings.catch_warnings(action="ignore"):
            yield file
    except _DAMAGE as error:
        cause = f"the file is truncated, or is not an {path.suffix} file"
        raise UserError(cause, place=str(path), hint=str(error)[:100] or None) from None


def _npy_header(
    file: IO[bytes], size: int, place: str
) -> tuple[Shape, Literal["C", "F"], np.dtype[Any]]:
    first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if not dtype.hasobject and (claimed != held or min(shape, default=0) < 0):
        cause = f"the header promises {claimed:,} bytes for the shape {list(shape)}, "
        hint = "the file is truncated" if claimed > held else "it must hold just one array"
        raise UserError(cause + f"but {held:,} follow", place=place, hint=hint)
    return shape, "F" if fortran else "C", dtype


def _mapped(
    path: Path, dtype: np.dtype[Any], offset: int, shape: Shape, order: Literal["C", "F"] = "C"
) -> Array:
    """Mapped anew for each read, so that only the pages being copied are ever resident."""
    with reading(path) as file:
        return np.memmap(file, dtype, "r", offset, shape, order)


def _open_npy(path: Path) -> dict[str, Stored]:
    with _intact(path) as file:
        shape, order, dtype = _npy_header(file, path.stat().st_size, str(path))
        offset = file.tell()
    _exact_type(dtype, str(path))
    return {"": Stored(str(path), shape, lambda: _mapped(path, dtype, offset, shape, order))}


def _open_npz(path: Path) -> dict[str, Stored]:
    def member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, place: str) -> Stored:
        with archive.open(info) as content:
            shape, _, dtype = _npy_header(content, info.file_size, place)

        @cache
        def load() -> Array:
            _exact_type(dtype, place)
            if info.file_size > MAX_LOADED_BYTES:
                cause = f"{info.file_size:,} bytes are past the limit of {MAX_LOADED_BYTES:,}"
                raise UserError(cause, place=place, hint="an .npy file may have any size")
            with _intact(path) as file, zipfile.ZipFile(file).open(info) as content:
                return npy.read_array(content, allow_pickle=False)

        return Stored(place, shape, load)

    with _intact(path) as file, zipfile.ZipFile(file) as archive:
        return {
            (name := info.filename[:-4]): member(archive, info, f"{path}: '{name}'")
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }


def _open_safetensors(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    # The library checks the header. Its NumPy loader lacks fp8, so the values are mapped here.
    with reading(path) as file:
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
            place, shape, lambda: _mapped(path, _named_type(entry["dtype"], place), offset, shape)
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
