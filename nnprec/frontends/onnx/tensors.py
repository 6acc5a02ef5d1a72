"""The tensors and attributes of a file, external data included."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError

from nnprec.errors import UserError
from nnprec.frontends.onnx.types import Constant, element_type
from nnprec.numerics.arrays import Array

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class TensorReader:
    def __init__(self, model: Path) -> None:
        self.files = [model]

    def tensor(self, tensor: TensorProto) -> Constant:
        return Constant.of(self.array(tensor))

    def array(self, tensor: TensorProto) -> Array:
        model = self.files[0]
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            self._note_file(entries.get("location", ""))
        try:
            element_type(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"{list(tensor.dims)} is not a shape")
            return numpy_helper.to_array(tensor, str(model.parent))
        except (ValueError, OSError, ValidationError) as error:
            cause = f"cannot read the tensor '{tensor.name}': {error}"
            raise UserError(cause, place=str(model)) from error

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self.tensor(attribute.t)
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _note_file(self, location: str) -> None:
        folder = self.files[0].parent
        file = folder / location
        if file in self.files:
            return
        if Path(location).is_absolute() or ".." in Path(location).parts:
            cause, hint = "is outside the model's folder", "ONNX allows only paths inside it"
        elif file.is_symlink() or (file.is_file() and file.stat().st_nlink > 1):
            cause = "is a link, and ONNX follows none"
            hint = "model caches use links: copy the model and its data to one folder, with cp -L"
        elif not file.is_file():
            cause, hint = "is missing", f"the weights are kept in it, and it belongs in {folder}"
        else:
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
