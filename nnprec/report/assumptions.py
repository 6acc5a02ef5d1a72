"""What a report's figures rest on: the resolved keys, the reference, and whatever was drawn."""

from collections.abc import Iterator, Mapping, Sequence

from nnprec.errors import listed
from nnprec.numerics.formats import EXACT, parse_format
from nnprec.precision.devices import tf32_ties
from nnprec.precision.keys import AUTOCAST, DECLARED, FORMAT_KEYS
from nnprec.questions.train.results import TrainingReport, TrainingRun
from nnprec.report.document import Bullets, Document, Heading
from nnprec.report.grouping import grouped
from nnprec.report.phrases import counted, sentence
from nnprec.results import Omission, Report, Run

Keys = Mapping[str, str | bool]
_FEW_RULES = 4
_OMISSIONS: dict[Omission, str] = {
    "masked": "masked so that an exponential makes them 0",
    "padding": "at output positions where attention_mask is 0",
    "improbable": "logits whose probability is 0",
    "infinite": "infinite in the reference too",
}


def assumptions(report: Report | TrainingReport, everything: bool) -> Document:
    return [Heading("Assumptions"), Bullets(assumption_lines(report, everything))]


def assumption_lines(report: Report | TrainingReport, everything: bool) -> list[str]:
    setup = _analysis(report) if isinstance(report, Report) else _training(report)
    return [*_precisions(report.runs, everything), *setup, *map(sentence, report.assumptions)]


def _precisions(runs: Sequence[Run | TrainingRun], everything: bool) -> list[str]:
    """The resolved keys of each run. Those that all runs share are given once."""
    first, *others = runs
    shared = {
        key: value
        for key, value in first.precision.items()
        if others and key not in FORMAT_KEYS and all(r.precision.get(key) == value for r in others)
    }
    items = []
    for run in runs:
        if any(run.precision[key] != EXACT.name for key in FORMAT_KEYS) or run.layer_precision:
            items.append(f"{run.dtype}: {_spell(_changes(run.precision, shared))}.")
        items.extend(_layer_rules(run, everything))
        items.extend(_own_casts(run) if isinstance(run, Run) else ())
    if shared:
        items.append(f"Every dtype: {_spell(shared)}.")
    if any(
        _reads_as_written(keys) for r in runs for keys in (r.precision, *r.layer_precision.values())
    ):
        items.append(
            "In fixed point, operands=exact means that inputs are read as they were written."
        )
    if any(_ties_away(keys) for r in runs for keys in (r.precision, *r.layer_precision.values())):
        items.append("tf32 weights and operands round ties away from zero, not to even.")
    return items


def _analysis(report: Report) -> Iterator[str]:
    reference = report.reference
    method = f" ({reference.method})" if reference.method else ""
    yield (
        f"{counted(report.samples, 'sample')}; {reference.kind} reference, "
        f"good to {reference.verified_digits:.1f} digits{method}."
    )
    layers = report.runs[0].layers  # the reference decides what is left out, so runs agree
    for reason, why in _OMISSIONS.items():
        if counts := [layer.left_out[reason] for layer in layers if reason in layer.left_out]:
            where = f"{counted(sum(counts), 'value')} in {counted(len(counts), 'layer')}"
            yield f"Left out of the figures: {where}, {why}."
    if report.shortcuts:
        yield f"To save time, {'; '.join(report.shortcuts)}."


def _training(report: TrainingReport) -> Iterator[str]:
    yield (
        f"{counted(report.samples, 'sample')} in batches of {report.batch_size:,}; "
        f"{counted(report.epochs, 'epoch')} of {report.optimizer}."
    )


def _own_casts(run: Run) -> Iterator[str]:
    """Where a PyTorch model, or autocast, chooses a layer's type."""
    others = grouped(run.layers, lambda layer: layer.storage)
    others.pop(str(run.precision["storage"]), None)
    if others and not run.layer_precision and run.dtype != DECLARED:
        kept = listed([f"{counted(len(x), 'layer')} in {name}" for name, x in others.items()])
        policy = "the CPU's autocast" if "device=cpu" in run.label else "CUDA's autocast"
        who = f"{policy} and the model's casts" if run.dtype in AUTOCAST else "the model's casts"
        yield f"{run.dtype}: {who} keep {kept}."


def _spell(keys: Keys) -> str:
    """Keys that share a format are joined: `storage/weights=float16, fma=true`."""
    formats = grouped((key for key in FORMAT_KEYS if key in keys), keys.__getitem__)
    parts = [f"{'/'.join(names)}={value}" for value, names in formats.items()]
    parts += [f"{k}={str(v).lower()}" for k, v in keys.items() if k not in FORMAT_KEYS]
    return ", ".join(parts)


def _reads_as_written(keys: Keys) -> bool:
    return keys["operands"] == EXACT.name and parse_format(str(keys["storage"])).fixed


def _ties_away(keys: Keys) -> bool:
    """Conversion to tf32 rounds ties away from zero, although `rounding` is nearest_even."""
    converted = "tf32" in (keys["weights"], keys["operands"]) and keys["storage"] != "tf32"
    away = tf32_ties(str(keys.get("device"))) == "nearest_away"
    return converted and away and keys["rounding"] == "nearest_even"


def _changes(keys: Keys, base: Keys) -> Keys:
    return {key: value for key, value in keys.items() if base.get(key) != value}


def _layer_rules(run: Run | TrainingRun, everything: bool) -> Sequence[str]:
    rules = run.layer_precision
    globs = grouped(rules, lambda glob: _spell(_changes(rules[glob], run.precision)) or "the same")
    return [
        f"{run.dtype}, in {listed(names, None if everything else _FEW_RULES)}: {keys}."
        for keys, names in globs.items()
    ]
