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
    """One warning of all its mistakes, at the costliest tensor."""
    tensors = sorted(with_tensor_shares(model, sources), key=lambda x: -(x.share or 0.0))
    faulty = [x for x in tensors if x.fault]
    if not (said := [*_of_faults(faulty), *map(_of_setting, model.changed_settings)]):
        return []
    remedy = "Convert the model again. A wider type will not help."
    if sum(x.fault.kind == "differs" for x in tensors if x.fault) > _MOST * len(tensors):
        remedy = (
            "Most tensors differ. So the model was trained further, pruned or quantised twice, "
            "or was made from another original."
        )
    output = model.graph.nodes[next(iter(model.graph.outputs.values()))]
    layer = faulty[0].layers[0] if faulty else model.graph.layers[output.layer].name
    return [Words(" ".join(said), remedy).finding("conversion", "warning", layer)]


def causes_of_harm(
    model: Model, run: Run, sources: Sequence[SourceShare], harm: Harm
) -> list[Finding]:
    """The mistakes become an error, unless ordinary rounding makes most of the loss."""
    mistakes = checkpoint_findings(model, sources)
    ordinary = [x for x in with_tensor_shares(model, sources) if not x.fault]
    if sum(x.share or 0.0 for x in ordinary) >= _MOST:
        return [_of_rounding(ordinary, run, harm), *mistakes]
    return [replace(each, severity="error", harm=harm) for each in mistakes]


def _of_faults(tensors: Sequence[TensorResult]) -> Iterator[str]:
    """The first of each kind speaks for the others."""
    kinds = defaultdict[str, list[TensorResult]](list)
    for tensor in tensors:
        assert tensor.fault
        kinds[tensor.fault.kind].append(tensor)
    for first, *others in kinds.values():
        assert first.fault
        yield f"'{first.name}' {_said(first, first.fault)}."
        if names := [f"'{x.name}'" for x in others]:
            yield f"The same goes for {listed(names, 2)}."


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


def _of_setting(setting: ChangedSetting) -> str:
    if setting.value is None:
        return f"The setting '{setting.name}' differs from the original's."
    return f"The setting '{setting.name}' is {setting.value:g}, and not {setting.original:g}."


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
