"""Finds everything in a network that cannot be simulated, before any work is done on it."""

from collections import defaultdict

import numpy as np
from onnx import NodeProto

from nnprec.data.stored import Stored
from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.shared.dtypes import Constant

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_DATA_DEPENDENT = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
_ONE_MACHINE = "com.microsoft.nchwc."
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def check_support(network: OnnxNetwork) -> None:
    if any(step.operator.startswith(_ONE_MACHINE) for step in network.steps):
        cause = "ONNX Runtime saved this model in a layout for one kind of processor (NCHWc)"
        hint = "optimise the original again, with graph_optimization_level = ORT_ENABLE_EXTENDED"
        raise network.mistake(cause, hint=hint)
    varying, refused = network.varying(), defaultdict(list)
    for step in network.steps:
        if objection := _objection(step, varying, network):
            refused[objection].append(step.name)
    if refused:
        each = "; ".join(
            f"{what} at '{names[0]}'" + f" and {len(names) - 1} more" * (len(names) > 1)
            for what, names in sorted(refused.items())
        )
        hint = "docs/onnx-operators.md lists the supported ones"
        raise network.mistake(f"unsupported operators: {each}", hint=hint)


def fold(step: OnnxStep, inputs: list[Constant | None], network: OnnxNetwork) -> list[Constant]:
    """The outputs of an operator that we lack, from ONNX's reference implementation."""
    node = NodeProto.FromString(step.serialized)
    feeds = {
        name: x.read().astype(x.dtype) for name, x in zip(node.input, inputs, strict=True) if x
    }
    try:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        results = ReferenceEvaluator(node, opsets=dict(network.opsets)).run(None, feeds)
        return [Constant.of(Stored.holding(np.asarray(result), step.name)) for result in results]
    except Exception as error:  # it raises whatever its operators do
        raise ValueError(f"onnx.reference could not fold it: {error}") from error


def _objection(step: OnnxStep, varying: set[str], network: OnnxNetwork) -> str | None:
    operator = OPERATORS.get(step.operator)
    if operator:
        late = [
            operator.static[position].name
            for position, name in enumerate(step.inputs)
            if position in operator.static and name in varying
        ]
        return f"{step.operator} with data-dependent '{late[0]}'" if late else None
    if step.operator in _CONTROL_FLOW:
        return f"{step.operator} (control flow)"
    if varying.isdisjoint(step.inputs) and _foldable(step, network):
        return None
    return step.operator + " (data-dependent shape)" * (step.operator in _DATA_DEPENDENT)


def _foldable(step: OnnxStep, network: OnnxNetwork) -> bool:
    from onnx.reference import ReferenceEvaluator

    if step.operator.startswith(_RANDOM) or "Sequence" in step.operator:
        return False
    try:
        ReferenceEvaluator(NodeProto.FromString(step.serialized), opsets=dict(network.opsets))
    except Exception:  # as in `fold`
        return False
    return True
