"""What a checkpoint's own tensors and settings cost, and which of them were converted wrongly."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.diagnose.wording import Words
from nnprec.engine.model import Model
from nnprec.errors import listed
from nnprec.results import (
    ChangedSetting,
    Finding,
    Harm,
    SourceShare,
    TensorFault,
    TensorResult,
)

_MOST = 0.5
_AGAIN = "Convert the model again. A wider type will not help."


def with_tensor_shares(model: Model, sources: Sequence[SourceShare]) -> list[TensorResult]:
    """A layer's share goes to a tensor that is at fault, and otherwise to its largest."""
    if not sources:
        return [*model.tensors]
    ranked = sorted(model.tensors, key=lambda x: (x.fault is not None, x.values))
    owners = {layer: tensor.name for tensor in ranked for layer in tensor.layers}
    shares = Counter[str]()
    for each in sources:
        if each.source == "weights" and each.layer in owners:
            shares.update({owners[each.layer]: each.share})
    # What a tensor that equals the original's seems to lose is a changed setting's doing.
    return [replace(x, share=float(shares[x.name] if x.error else 0)) for x in model.tensors]


def checkpoint_findings(
    model: Model, sources: Sequence[SourceShare] = (), harm: Harm | None = None
) -> list[Finding]:
    """The `harm` goes to the mistakes, unless ordinary rounding makes most of the error."""
    tensors = with_tensor_shares(model, sources)
    ordinary = [x for x in tensors if not x.fault]
    mistakes = [*_of_faults(tensors), *(_of_setting(model, x) for x in model.changed_settings)]
    rounded = sum(x.share or 0.0 for x in ordinary) >= _MOST or not mistakes
    found = [
        words.finding("conversion", "error", layer, harm)
        if harm and not rounded
        else words.finding("conversion", "warning", layer)
        for layer, words in mistakes
    ]
    return [_of_rounding(ordinary, harm), *found] if harm and rounded and ordinary else found


def _of_faults(tensors: Sequence[TensorResult]) -> Iterator[tuple[str, Words]]:
    """One for each kind of fault, the costliest first."""
    kinds = defaultdict[str, list[TensorResult]](list)
    for tensor in sorted(tensors, key=lambda x: -(x.share or 0.0)):
        if tensor.fault:
            kinds[tensor.fault.kind].append(tensor)
    for kind, (first, *others) in kinds.items():
        assert first.fault
        message, remedy = f"'{first.name}' {_said(first, first.fault)}.", _AGAIN
        if others:
            names = listed([f"'{x.name}'" for x in others], 2)
            message += f" The same goes for {names}."
        if kind == "differs" and len(kinds[kind]) > _MOST * len(tensors):
            remedy = (
                "Most tensors are. So the model was trained further, pruned or quantised twice, "
                "or was made from another original."
            )
        yield first.layers[0], Words(message, remedy)


def _said(tensor: TensorResult, fault: TensorFault) -> str:
    match fault.kind:
        case "permuted":
            return f"has the original's {fault.axis or 'values'} in another order"
        case "transposed":
            return "is the original's, transposed"
        case "shifted":
            return f"is the original's, shifted by {fault.by:+.3g}"
        case "scaled":
            return f"is the original's, multiplied by {fault.by:.3g}"
        case "swapped":
            return f"holds the values of '{fault.other}'"
        case "not_finite":
            return "holds NaN or infinite values"
        case "differs":
            return f"is further from the original's than rounding to {tensor.type} explains"


def _of_setting(model: Model, setting: ChangedSetting) -> tuple[str, Words]:
    said = "differs from the original's"
    if setting.value is not None:
        said = f"is {setting.value:.6g}, where the original has {setting.original:.6g}"
    output = model.graph.nodes[next(iter(model.graph.outputs.values()))]
    words = Words(
        f"The setting '{setting.name}' {said}.", "Correct it, or convert the model again."
    )
    return model.graph.layers[output.layer].name, words


def _of_rounding(tensors: Sequence[TensorResult], harm: Harm) -> Finding:
    costliest = sorted(tensors, key=lambda x: -(x.share or 0.0))[:3]
    names = listed([f"'{x.name}' ({x.type})" for x in costliest])
    words = Words(
        "The weights lose what is ordinary for their types, and that is too much for this model.",
        f"Use wider types, first for {names}.",
    )
    return words.finding("coarse_weights", "error", costliest[0].layers[0], harm)
