"""Writes a model in a mix of dtypes: `rewriting` converts the nodes, and `draft` holds them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from onnx import TensorProto, defs
from onnx.version_converter import ConvertError

from nnprec.errors import UserError
from nnprec.files import check_writable
from nnprec.frontends.onnx.export.draft import TYPES, Draft, save
from nnprec.frontends.onnx.export.rewriting import rewritten
from nnprec.frontends.onnx.operators.registry import plain_domain
from nnprec.frontends.onnx.reading import guarded_squeeze, read_model
from nnprec.frontends.onnx.tensors import TensorReader

DTYPES = tuple(TYPES)

_FIRST_BFLOAT16_OPSET = 13
# Other operators can run in float32 and round their result, but these round at every step.
_BFLOAT16_FROM = dict.fromkeys(("GRU", "LSTM", "RNN"), 22)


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
        _check_nodes(original)
        original.check()
        opset = original.opsets[""]
        if TensorProto.BFLOAT16 in types.values():
            narrow = (x.op_type for x in original.nodes if dtypes.get(x.name) == "bfloat16")
            opset = max(opset, _FIRST_BFLOAT16_OPSET, *(_BFLOAT16_FROM.get(x, 0) for x in narrow))
        mixed = rewritten(original, types, opset, clamp_constants).at_opset(opset)
        mixed.check()
    except (ValueError, RuntimeError, ConvertError) as error:
        cause = f"cannot export the model: {str(error).strip()}"
        raise UserError(cause, place=str(source)) from error
    save(mixed, target, [*protected, *original.files])


def check_exportable(source: Path) -> None:
    """Refuses, before a plan is looked for, a model with nodes that cannot be converted."""
    _check_nodes(Draft.of(read_model(source), TensorReader(source)))


def _check_nodes(draft: Draft) -> None:
    for node in draft.nodes:
        if any(each.HasField("g") for each in node.attribute) and not guarded_squeeze(node):
            why = "it is unrolled into many layers, and a file has its body only once"
            hint = "--out writes the plan as YAML"
        elif not defs.has(node.op_type, plain_domain(node.domain)):
            why = "it is no standard operator, so ONNX cannot tell which types it takes"
            hint = "plan for the model as it was before optimising, and optimise the exported file"
        else:
            continue
        cause = f"cannot export the node '{node.name}' ({node.op_type}): {why}"
        raise UserError(cause, place=str(draft.files[0]), hint=hint)
