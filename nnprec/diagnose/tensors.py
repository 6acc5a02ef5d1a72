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
    Run,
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


def checkpoint_findings(model: Model, sources: Sequence[SourceShare]) -> list[Finding]:
    """Its mistakes, as warnings."""
    faults = _of_faults(with_tensor_shares(model, sources))
    mistakes = (*faults, *(_of_setting(model, each) for each in model.changed_settings))
    return [words.finding("conversion", "warning", layer) for layer, words in mistakes]


def causes_of_harm(
    model: Model, run: Run, sources: Sequence[SourceShare], harm: Harm
) -> list[Finding]:
    """The mistakes become errors, unless ordinary rounding makes most of the loss."""
    mistakes = checkpoint_findings(model, sources)
    ordinary = [x for x in with_tensor_shares(model, sources) if not x.fault]
    if sum(x.share or 0.0 for x in ordinary) >= _MOST:
        return [_of_rounding(ordinary, run, harm), *mistakes]
    return [replace(each, severity="error", harm=harm) for each in mistakes]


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


def _of_rounding(tensors: Sequence[TensorResult], run: Run, harm: Harm) -> Finding:
    costliest = sorted(tensors, key=lambda x: -(x.share or 0.0))[:3]
    names = listed([f"'{x.name}' ({x.type})" for x in costliest])
    words = Words(
        "No mistake is the cause: these types lose this much when they round this model's weights.",
        f"Use wider types, first for {names}.",
    )
    # People choose a narrow type for what it saves, so a loss that leaves a model is no error.
    ruined = any(output.health in ("ruined", None) for output in run.outputs)
    layer = costliest[0].layers[0]
    return words.finding("coarse_weights", "error" if ruined else "warning", layer, harm)
