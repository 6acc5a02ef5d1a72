"""What a report's figures rest on: the resolved keys, the reference, and whatever was drawn."""

from collections.abc import Iterator, Mapping, Sequence

from nnprec.errors import listed
from nnprec.precision.keys import FORMAT_KEYS
from nnprec.questions.train.results import TrainingRun
from nnprec.report.document import Bullets, Document, Heading
from nnprec.report.findings import sentence
from nnprec.report.phrases import counted
from nnprec.results import Omission, Report, Run

Keys = Mapping[str, str | bool]
_FEW_RULES = 4
_OMISSIONS: dict[Omission, str] = {
    "masked": "masked so that an exponential makes them 0",
    "padding": "at output positions where attention_mask is 0",
    "improbable": "logits whose probability is 0",
    "infinite": "infinite in the reference too",
}


def precisions(runs: Sequence[Run | TrainingRun], everything: bool) -> list[str]:
    """The resolved keys of each run."""
    first, *others = runs
    shared = {
        key: value
        for key, value in first.precision.items()
        if others and key not in FORMAT_KEYS and all(r.precision[key] == value for r in others)
    }
    items = []
    for run in runs:
        items.append(f"{run.dtype}: {spell(_changes(run.precision, shared))}.")
        items.extend(_layer_rules(run, everything))
    if shared:
        items.append(f"Every dtype: {spell(shared)}.")
    if any(_ties_away(keys) for r in runs for keys in (r.precision, *r.layer_precision.values())):
        items.append("tf32 weights and operands round ties away from zero, not to even.")
    return items


def assumptions(report: Report, everything: bool) -> Document:
    items = precisions(report.runs, everything)
    reference = report.reference
    method = f" ({reference.method})" if reference.method else ""
    items.append(
        f"{counted(report.samples, 'sample')}; {reference.kind} reference, "
        f"good to {reference.verified_digits:.1f} digits{method}."
    )
    items += [*_left_out(report.runs[0]), *map(sentence, report.assumptions)]
    return [Heading("Assumptions"), Bullets(items)]


def _left_out(run: Run) -> Iterator[str]:
    """They follow from the reference, so every run has the same."""
    for reason, why in _OMISSIONS.items():
        if counts := [layer.left_out[reason] for layer in run.layers if reason in layer.left_out]:
            where = f"{counted(sum(counts), 'value')} in {counted(len(counts), 'layer')}"
            yield f"Left out of the figures: {where}, {why}."


def spell(keys: Keys) -> str:
    """Each key with its value. Formats that are the same are named once."""
    formats: dict[str | bool, list[str]] = {}
    for key in FORMAT_KEYS:
        if key in keys:
            formats.setdefault(keys[key], []).append(key)
    parts = [f"{'/'.join(names)}={value}" for value, names in formats.items()]
    parts += [f"{k}={str(v).lower()}" for k, v in keys.items() if k not in FORMAT_KEYS]
    return ", ".join(parts)


def _ties_away(keys: Keys) -> bool:
    """The one rounding that the `rounding` key does not describe."""
    converted = "tf32" in (keys["weights"], keys["operands"]) and keys["storage"] != "tf32"
    return converted and keys["rounding"] == "nearest_even"


def _changes(keys: Keys, base: Keys) -> Keys:
    return {key: value for key, value in keys.items() if base.get(key) != value}


def _layer_rules(run: Run | TrainingRun, everything: bool) -> Sequence[str]:
    globs: dict[str, list[str]] = {}
    for glob, keys in run.layer_precision.items():
        globs.setdefault(spell(_changes(keys, run.precision)) or "the same", []).append(glob)
    return [
        f"{run.dtype}, in {listed(names, None if everything else _FEW_RULES)}: {keys}."
        for keys, names in globs.items()
    ]
