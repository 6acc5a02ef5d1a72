"""The tensors and attributes of a file, external data included."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.external_data_helper import ExternalDataInfo

from nnprec.data.stored import ArrayFile, Stored
from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import Constant, DType, real_type
from nnprec.numerics.arrays import Array

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def element_type(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ValueError(f"{code} is not an ONNX element type")
    return real_type(helper.tensor_dtype_to_np_dtype(code))


class TensorReader:
    def __init__(self, model: Path) -> None:
        self.files = [model]
        self._real: dict[str, Path] = {}  # of each external data file, by its name in the model

    def tensors(self, tensors: Sequence[TensorProto]) -> dict[str, Constant]:
        """Reading one takes two copies for a moment, so the largest go while memory is emptiest."""
        read = {x.name: self.tensor(x) for x in sorted(tensors, key=lambda x: -math.prod(x.dims))}
        return {x.name: read[x.name] for x in tensors}

    def tensor(self, tensor: TensorProto) -> Constant:
        """It refers to no part of the parsed file, which can then be freed."""
        place = f"{self.files[0]}: '{tensor.name}'"
        with self._checked(tensor):
            stored = self._mapped(tensor, place)
        if stored is None:  # kernels would copy a read-only array for every use
            stored = Stored.holding(np.require(self.array(tensor), requirements="W"), place)
        return Constant.of(stored)

    def array(self, tensor: TensorProto) -> Array:
        with self._checked(tensor):
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            # ONNX follows no link, so it is led to the file itself.
            real, direct = self._real[ExternalDataInfo(tensor).location], deepcopy(tensor)
            direct.external_data.add(key="location", value=real.name)  # the last one counts
            return numpy_helper.to_array(direct, str(real.parent))

    @contextmanager
    def _checked(self, tensor: TensorProto) -> Iterator[None]:
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            self._note_file(entries.get("location", ""))
        try:
            element_type(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"{list(tensor.dims)} is not a shape")
            yield
        except (ValueError, OSError, ValidationError) as error:
            cause = f"cannot read the tensor '{tensor.name}': {error}"
            raise UserError(cause, place=str(self.files[0])) from error

    def _mapped(self, tensor: TensorProto, place: str) -> Stored | None:
        """External data. Types of under 8 bits are packed, and left to onnx."""
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        whole_bytes = dtype.itemsize > 1 or "8" in dtype.name
        if tensor.data_location != TensorProto.EXTERNAL or not whole_bytes:
            return None
        info = ExternalDataInfo(tensor)
        file, offset = ArrayFile(self._real[info.location]), info.offset or 0
        size, rest = math.prod(shape) * dtype.itemsize, file.path.stat().st_size - offset
        held = rest if info.length is None else min(info.length, rest)
        if offset < 0 or held != size:
            cause = f"its shape takes {size:,} bytes, but '{info.location}' has {max(held, 0):,}"
            raise ValueError(f"{cause} for it")
        return Stored(place, shape, lambda: file.mapped(dtype, offset, shape))

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.tensor(attribute.t)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _note_file(self, location: str) -> None:
        folder = self.files[0].parent
        file = folder / location
        if location in self._real:
            return
        blob = _cached_beside(self.files[0], file)
        if Path(location).is_absolute() or ".." in Path(location).parts:
            cause, hint = "is outside the model's folder", "ONNX allows only paths inside it"
        elif (file.is_symlink() and not blob) or (file.is_file() and file.stat().st_nlink > 1):
            cause = "is a link, and only those within one model's Hugging Face cache are followed"
            hint = "if you trust it, copy the model and its data to one folder, with cp -L"
        elif not file.parent.resolve().is_relative_to(folder.resolve()):
            cause, hint = "is outside the model's folder", "a folder on its path is a link"
        elif not file.is_file():
            cause, hint = "is missing", f"the weights are kept in it, and it belongs in {folder}"
        else:
            self._real[location] = blob or file
            if file not in self.files:
                self.files.append(file)
            return
        raise UserError(
            f"the external data file '{location}' {cause}", place=str(self.files[0]), hint=hint
        )


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """The value of a Constant node, unless it is sparse or a list of strings."""
    match [(each.name, helper.get_attribute_value(each)) for each in node.attribute]:
        case [("value", TensorProto() as tensor)]:
            return tensor
        case [(name, value)] if name in _LITERALS:
            return numpy_helper.from_array(np.array(value, _LITERALS[name]))
    return None


def _cached_beside(model: Path, file: Path) -> Path | None:
    """The file's real path, if it and the model are blobs of one repository in the Hub's cache.

    REPOSITORY/snapshots/REVISION/FILE is a link to REPOSITORY/blobs/HASH. That may in turn lead to
    a store that all the repositories share, in the folder `blobs` beside them.
    """
    repository = _repository(model)
    if repository is None or _repository(file) != repository:
        return None
    real = Path(os.path.realpath(file))
    own = real.parent == repository / "blobs" or real.parent.parent == repository.parent / "blobs"
    return real if own else None


def _repository(link: Path) -> Path | None:
    if not link.is_symlink():
        return None
    folder = link.parent.resolve()
    blobs = Path(os.path.realpath((folder / link.readlink()).parent))
    inside = blobs.name == "blobs" and folder.is_relative_to(blobs.parent / "snapshots")
    return blobs.parent if inside else None
