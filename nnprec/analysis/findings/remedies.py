"""What to do about a hazard: in words and, where it is only a setting, tried out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnprec.analysis.digits import digits_of
from nnprec.analysis.findings.experiment import Cause, Experiment, Laboratory
from nnprec.analysis.findings.hazards import Hazard, format_at
from nnprec.analysis.findings.ranges import layers_out_of_range
from nnprec.analysis.globs import GlobWriter
from nnprec.analysis.results import Trial
from nnprec.analysis.subject import Subject
from nnprec.analysis.sweep import sweep
from nnprec.engine.calibration import build_tables
from nnprec.engine.precision import Precision
from nnprec.engine.progress import Progress
from nnprec.engine.simulation import Simulation
from nnprec.engine.table import Table
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import ACCUMULATIONS
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format

_SOFTMAXES = frozenset({"softmax", "log_softmax", "logsumexp", "softplus"})
_ROUNDS = 3  # a cure may uncover the next cause
_CURED = 30  # roundings' worth of error


@dataclass(frozen=True)
class Setting:
    key: str
    value: str | bool
    glob: str | None = None

    def __str__(self) -> str:
        scope = "" if self.glob is None else f"layers.{self.glob}."
        return f"{scope}{self.key}".removesuffix(".dtype") + f"={str(self.value).lower()}"


def _wider(table: Table, hazard: Hazard) -> Format | None:
    format = format_at(table, hazard.node)
    if format.holds(FLOAT64):
        return None
    ranged = hazard.code not in ("cancellation", "stagnation", "invalid")
    fits = not ranged or FLOAT32.smallest_normal < hazard.size < FLOAT32.largest
    return FLOAT32 if fits and FLOAT32.holds(format) and not format.holds(FLOAT32) else FLOAT64


def advice(table: Table, hazard: Hazard) -> str:
    node, layer = hazard.node, table.graph.layers[hazard.node.layer]
    wider = _wider(table, hazard)
    inner = _is_inner(node)
    where = f"{'compute' if inner else 'keep'} this layer in {wider.name}" if wider else ""
    where = f"accumulate in {wider.name}" if wider and node.op in ACCUMULATIONS else where
    match hazard.code:
        case "invalid" if hazard.size:
            options = [
                "mask with a large finite constant, or leave a position of each row unmasked"
            ]
        case "stagnation":
            options = [f"accumulate in {(wider or FLOAT64).name}", "sum pairwise"]
        case "cancellation" if layer.type == "layer_norm" and node.shape[-1] == 1:
            options = ["use the two-pass variance (variant: two_pass)"]
        case "cancellation":
            options = ["centre or scale the values first", "keep them in a wider format up to here"]
        case "invalid":
            options = ["keep its operands in its domain, as with an epsilon or a clamp"]
        case "constant_out_of_range" if hazard.too_large:
            options = ["clamp constants to the format's range, as converters do", where]
        case "constant_out_of_range":
            options = [where, "use a larger constant"]
        case _ if layer.type in _SOFTMAXES and inner and _is_naive(table, node.layer):
            options = ["use the stable form (variant: stable)"]
        case _:
            up = "down" if hazard.too_large or hazard.code == "low_headroom" else "up"
            options = [where, f"scale {'the data' if node.layer == 0 else 'its values'} {up}"]
    text = ", or ".join(filter(None, options))
    return f"{text[0].upper()}{text[1:]}."


def _is_inner(node: Node) -> bool:
    """A step or a constant inside a layer, and not a value that it loads or stores."""
    return node.op != "cast" or node.attrs["role"] == "constant"


def _is_naive(table: Table, layer: int) -> bool:
    return not any(n.op in ("max", "log1p") and n.layer == layer for n in table.graph.nodes)


def _settings(
    subject: Subject, table: Table, peaks: Mapping[int, float], hazard: Hazard
) -> list[Setting]:
    node, keys = hazard.node, table.layers[hazard.node.layer]
    format = format_at(table, node)
    wider = _wider(table, hazard)
    # A layer's own rule overrides the keys that are set for all.
    own = subject.graph.layers[node.layer]
    rule = table.precision.rule_for(own.name, own.module)
    is_mask = hazard.too_large and node.constant and node.index in subject.maskable
    if is_mask and not keys.clamp_constants:
        return [Setting("clamp_constants", True, rule)]
    if wider is None or hazard.code == "invalid":
        return []
    own_accumulator = node.op in ACCUMULATIONS and format != keys.compute
    if hazard.code == "stagnation" or (own_accumulator and hazard.code != "cancellation"):
        return [Setting("accumulate", wider.name, rule)]
    inner = _is_inner(node)
    if inner and wider == FLOAT32:
        return [Setting("compute", wider.name, rule)]
    graph = subject.graph
    layers = {node.layer}
    if hazard.code == "cancellation":  # the errors that it lays bare were made before it
        layers |= {before.layer for before in graph.ancestors([node.index])}
    elif hazard.too_large:
        layers |= set(layers_out_of_range(subject, table, peaks))
    if not hazard.too_large and not inner:  # a value that is too small is so for its readers too
        results = set(graph.layers[node.layer].results)
        layers |= {reader.layer for reader in graph.nodes if not results.isdisjoint(reader.args)}
    names = [graph.layers[index].name for index in sorted(layers)]
    globs = GlobWriter(graph.modules).cover(names, slack=1.0)
    return [Setting("dtype", wider.name, glob) for glob in globs]


def _applied(precision: Precision, settings: Sequence[Setting]) -> Precision:
    keys = {s.key: s.value for s in settings if s.glob is None}
    rules = dict(precision.layers)
    for setting in settings:
        if setting.glob is not None:  # as `--set` does: merged into the rule, which moves last
            rules[setting.glob] = {**rules.pop(setting.glob, {}), setting.key: setting.value}
    return Precision({**precision.keys, **keys}, rules)


def try_remedies(
    subject: Subject,
    table: Table,
    peaks: Mapping[int, float],
    causes: Sequence[Cause],
    progress: Progress | None,
) -> Trial | None:
    """Applies the causes' settings, then those of any that this uncovers, and measures again.

    Settings that do not help are not offered.
    """
    model, original = subject.model, table.precision
    settings: list[Setting] = []
    trial, before = None, max(cause.error for cause in causes)
    for _ in range(_ROUNDS):
        more = [s for cause in causes for s in _settings(subject, table, peaks, cause.hazard)]
        if not (more := [s for s in dict.fromkeys(more) if s not in settings]):
            break
        settings += more
        (table,) = build_tables(model, subject.program, [_applied(original, settings)])
        simulation = Simulation(subject.program, table, model.seed)
        found = sweep(
            subject, [simulation], predict=False, progress=progress, stage="Trying a remedy"
        )
        tally, count = found.readings[0].tally, len(subject.layers)
        kept = digits_of(
            tally.relative_errors()[count:].max(), 1.0, subject.reference.arithmetic.digits
        )
        laboratory = Laboratory(subject, simulation, tally.medians[count:])
        errors, samples = (x[count:, 0] for x in tally.worst_samples)
        if errors.max() < min(before / 2, 1):
            trial = Trial(settings=tuple(map(str, settings)), digits=float(kept))
        if errors.max() < _CURED * laboratory.unit:
            break
        experiment = Experiment(laboratory, int(samples[errors.argmax()]))
        causes = [cause for cause in experiment.causes() if cause.severity == "error"]
    return trial
