"""Finds everything in a network that cannot be simulated, and says what to try instead."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from nnprec.data.stored import Stored
from nnprec.errors import UserError
from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep, nested_steps
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import MICROSOFT
from nnprec.frontends.shared.dtypes import Constant

_DECIDING_INPUTS = {"If": ["condition"], "Loop": ["count", "condition"], "Scan": []}
_DATA_DEPENDENT = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
_ONE_MACHINE = f"{MICROSOFT}.nchwc."
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_CONTAINERS = re.compile("Sequence(?!$)|(To|From)Sequence|^Optional")
_QUANTISED = re.compile("Quantize|^Q[A-Z]|Integer|NBits")

_CUT = "cut the model before that node, with onnx.utils.extract_model"
_ADVICE = {
    "control": "for a loop or a branch that the data decides, export one step or one branch as a "
    "model of its own, or fix the number of steps",
    "merged": "for a merged decoder, use the decoder_model.onnx that was exported with it",
    "shape": f"where the data decides a shape or an index, {_CUT}, at a floating-point value",
    "container": "for sequences and optionals, export by tracing, which turns lists into tensors",
    "random": "for random operators, export in eval mode, or make the noise an input",
    "runtime": "for ONNX Runtime's other operators, use the model as it was before optimising",
    "custom": f"for a custom operator, export it as standard ones or as a function, or {_CUT}",
    "inside": "for a quantised loop or branch, export its body as a model of its own",
    "other": "docs/onnx-operators.md lists the supported operators: for others, analyse the "
    f"PyTorch module itself if there is one, or {_CUT}",
}


@dataclass(frozen=True, order=True)
class Objection:
    what: str
    kind: str  # a key of `_ADVICE`


def check_support(network: OnnxNetwork) -> None:
    """Before any work is done. `check_step` finds what shows only once loops are unrolled."""
    if any(step.operator.startswith(_ONE_MACHINE) for step in network.steps):
        cause = "ONNX Runtime saved this model in a layout for one kind of processor (NCHWc)"
        hint = "optimise the original again, with graph_optimization_level = ORT_ENABLE_EXTENDED"
        raise network.mistake(cause, hint=hint)
    varying = network.varying(surely=True)
    found = [(why, step) for step in network.steps if (why := _objection(step, varying, network))]
    if found:
        raise refusal(network, found)


def check_step(step: OnnxStep, varying: set[str], network: OnnxNetwork) -> None:
    if objection := _objection(step, varying, network):
        raise refusal(network, [(objection, step)])


def refusal(network: OnnxNetwork, found: Iterable[tuple[Objection, OnnxStep]]) -> UserError:
    places = defaultdict(list)
    for objection, step in found:
        places[objection].append(step.name)
    each = []
    for objection, (first, *others) in sorted(places.items()):
        more = f" and {len(others)} more" if others else ""
        each.append(f"{objection.what} at '{first}'{more}")
    hint = "; ".join(dict.fromkeys(_ADVICE[objection.kind] for objection in sorted(places)))
    return network.mistake(f"unsupported operators: {'; '.join(each)}", hint=hint)


def undecided(step: OnnxStep, role: str) -> Objection:
    merged = step.inputs[0] == "use_cache_branch"  # Optimum's name
    return Objection(
        f"{step.operator} with data-dependent {role}", "merged" if merged else "control"
    )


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


def _objection(step: OnnxStep, varying: set[str], network: OnnxNetwork) -> Objection | None:
    if step.bodies:
        for role, name in zip(_DECIDING_INPUTS[step.operator], step.own_inputs, strict=False):
            if name in varying:
                return undecided(step, role)
        quantised = any(_QUANTISED.search(inner.type) for inner in nested_steps([step]))
        return Objection(f"{step.operator} with quantised nodes", "inside") if quantised else None
    if operator := OPERATORS.get(step.operator):
        for position, name in enumerate(step.inputs):
            if position in operator.static and name in varying:
                what = f"{step.operator} with data-dependent '{operator.static[position].name}'"
                return Objection(what, "shape")
        return None
    if step.operator.startswith(_RANDOM):
        return Objection(step.operator, "random")
    if _CONTAINERS.search(step.operator):
        return Objection(step.operator, "container")
    if varying.isdisjoint(step.inputs) and _foldable(step, network):
        return None
    if step.operator in _DATA_DEPENDENT:
        return Objection(f"{step.operator} (data-dependent shape)", "shape")
    domain = step.operator.rpartition(".")[0]
    kinds = {"": "other", "ai.onnx.ml": "other", MICROSOFT: "runtime"}
    return Objection(step.operator, kinds.get(domain, "custom"))


def _foldable(step: OnnxStep, network: OnnxNetwork) -> bool:
    from onnx.reference import ReferenceEvaluator

    try:
        ReferenceEvaluator(NodeProto.FromString(step.serialized), opsets=dict(network.opsets))
    except Exception:  # as in `fold`
        return False
    return True
