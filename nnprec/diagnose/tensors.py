"""What a checkpoint's own tensors and settings cost, and which of them were converted wrongly."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.wording import Words
from nnprec.engine.model import Model
from nnprec.errors import listed
from nnprec.graph.nodes import Role
from nnprec.harm import MOST, SMALL
from nnprec.results import (
    ChangedSetting,
    Finding,
    Harm,
    Run,
    SourceShare,
    TensorFault,
    TensorResult,
)

_CONVERT_AGAIN = "Convert the model again. A wider type will not help."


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
    # One that equals the original's loses only what the run's own dtype rounds off.
    return [
        replace(x, share=float(shares[x.name] if x.error else 0)) if x.layers else x
        for x in model.tensors
    ]


def checkpoint_findings(figures: RunFigures, sources: Sequence[SourceShare]) -> list[Finding]:
    """One warning of all its mistakes, at the costliest tensor."""
    model = figures.reference.model
    tensors = sorted(with_tensor_shares(model, sources), key=lambda x: -(x.share or 0.0))
    faulty = [x for x in tensors if x.fault]
    if not (said := [*_of_faults(faulty), *map(_of_setting, model.changed_settings)]):
        return _of_other_steps(figures) if tensors else []
    remedy, kinds = _CONVERT_AGAIN, [x.fault.kind for x in tensors if x.fault]
    own = len(tensors) - kinds.count("missing")
    if {*kinds} == {"differs"} or kinds.count("differs") > MOST * own:
        remedy = (
            "Check that --original is the very model that this one was made from: one that was "
            "tuned, pruned or quantised in between differs so. If it is, get the file again."
        )
    output = model.graph.nodes[next(iter(model.graph.outputs.values()))]
    layer = next((x.layers[0] for x in faulty if x.layers), model.graph.layers[output.layer].name)
    return [Words(" ".join(said), remedy).finding("conversion", "warning", layer)]


def _of_other_steps(figures: RunFigures) -> list[Finding]:
    """Both models should run the same code, so a twin errs only if a tensor of its own does."""
    graph = figures.reference.graph
    twins = (x for x in graph.nodes if x.role == Role.TWIN and x.attrs["source"] == "compute")
    own = {twin.index: figures.variances.get(twin.index, 0.0) for twin in twins}
    if not sum(own.values()) > SMALL * sum(figures.variances.values()):
        return []
    layer = graph.layers[graph.nodes[max(own, key=own.__getitem__)].layer].name
    message = (
        "This layer computes something other than the original's, and no tensor is the cause. "
        "The file may lack one of the original's settings, such as its activation or its window."
    )
    return [Words(message, _CONVERT_AGAIN).finding("conversion", "warning", layer)]


def causes_of_harm(
    figures: RunFigures, run: Run, sources: Sequence[SourceShare], harm: Harm
) -> list[Finding]:
    """The mistakes become an error, unless ordinary rounding makes most of the loss."""
    mistakes = checkpoint_findings(figures, sources)
    ordinary = [x for x in with_tensor_shares(figures.reference.model, sources) if not x.fault]
    if sum(x.share or 0.0 for x in ordinary) >= MOST:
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
            yield f"That kind of fault is also in {listed(names, 2)}."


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
        case "missing":
            return "is in the original, and not in this model"
        case "differs" if not tensor.error < 1:
            return "does not resemble the original's"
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
        "Most of the loss is ordinary: these types lose so much when they round these weights.",
        f"Use wider types, first for {names}.",
    )
    # People choose a narrow type for what it saves, so a loss that leaves a model is no error.
    ruined = any(output.health in ("ruined", None) for output in run.outputs)
    layer = costliest[0].layers[0]
    return words.finding("coarse_weights", "error" if ruined else "warning", layer, harm)
