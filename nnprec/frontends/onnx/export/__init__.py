"""Writes a model in a mix of dtypes: `rewriting` converts the nodes, and `draft` holds them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from onnx import TensorProto
from onnx.version_converter import ConvertError

from nnprec.errors import UserError
from nnprec.files import check_writable
from nnprec.frontends.onnx.export.draft import Draft
from nnprec.frontends.onnx.export.rewriting import rewritten
from nnprec.frontends.onnx.export.saving import save
from nnprec.frontends.onnx.export.weights import TYPES
from nnprec.frontends.onnx.reading import read_model
from nnprec.frontends.onnx.tensors import TensorReader

DTYPES = tuple(TYPES)

_FIRST_BFLOAT16_OPSET = 13


def export_mixed(
    source: Path,
    dtypes: Mapping[str, str],
    target: Path,
    protected: Iterable[Path] = (),
    *,
    clamp_constants: bool = False,
) -> None:
    """`dtypes` names one of `DTYPES` for every layer. Nodes that are no layer stay as they are."""
    for dtype in sorted({*dtypes.values()} - TYPES.keys()):
        hint = f"use {', '.join(DTYPES)}"
        raise UserError(f"a model cannot be exported in {dtype}", place=str(target), hint=hint)
    types = {layer: TYPES[dtype] for layer, dtype in dtypes.items()}
    model, reader = read_model(source), TensorReader(source)
    protected = [*protected, source]
    check_writable(target, protected)
    try:
        original = Draft.of(model, reader)
        original.check()
        opset = original.opsets[""]
        if TensorProto.BFLOAT16 in types.values():
            opset = max(opset, _FIRST_BFLOAT16_OPSET)
        mixed = rewritten(original, types, opset, clamp_constants).at_opset(opset)
        mixed.check()
    except (ValueError, RuntimeError, ConvertError) as error:
        cause = f"cannot export the model: {str(error).strip()}"
        raise UserError(cause, place=str(source)) from error
    save(mixed, target, [*protected, *original.files])
