"""What a report's figures rest on, and the words for typed notes and for a budget's limits.

Settings are spelt out only where they are not the defaults.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy import format_float_positional

from nnprec.errors import counted, first_few, listed
from nnprec.numerics.formats import EXACT, FLOAT32, parse_format
from nnprec.precision.devices import tf32_ties
from nnprec.precision.keys import AUTOCAST, DECLARED, FORMAT_KEYS, RECIPES, resolve
from nnprec.questions.train.results import TrainingReport, TrainingRun
from nnprec.report.document import Abridged, Bullets, Document, Heading, grouped
from nnprec.report.gradients import parameter
from nnprec.report.phrases import sentence
from nnprec.results import (
    InputOrigin,
    Limit,
    Note,
    Omission,
    QuantizeNote,
    Report,
    Run,
    TrainingStep,
    WeightsOrigin,
)
from nnprec.verdict.limits import shown

Keys = Mapping[str, str | bool]
Runs = Sequence[Run | TrainingRun]
_FEW_GLOBS = 4
_FEW_RULES = 2  # more, as in a plan, are only counted
_OMISSIONS: dict[Omission, str] = {
    "masked": "masked so that an exponential makes them 0",
    "padding": "at output positions that only pad a sequence",
    "improbable": "that are logits whose probability is 0",
    "infinite": "that are infinite in the reference too",
}
_LOSSES = {
    "own": "the model's own",
    "text": "the language model's, on its text",
    "mse": "the mean squared error against the targets",
    "cross_entropy": "the cross-entropy against the targets",
    "projection": "a seeded random projection of the outputs. A real loss may give smaller "
    "gradients, which underflow sooner. For one, give --train targets=FILE, or let a module return "
    "its loss",
}


def assumptions(lines: Sequence[str], everything: bool) -> Document:
    """How every report ends."""
    document: Document = [Heading("Assumptions"), Bullets(lines)]
    return document if everything else [*document, Abridged()]


def assumption_lines(
    report: Report | TrainingReport, everything: bool, beside: Runs = ()
) -> list[str]:
    """Settings are called the defaults only if those of the runs `beside` it are too."""
    settings = [*_settings(report.runs, everything)]
    defaults = "" if everything else f"{_defaults([*report.runs, *beside])}; "
    if isinstance(report, Report):
        setup = [*_analysis(report, defaults, everything)]
    else:
        length = counted(report.epochs, "epoch")
        if report.is_module or report.steps % report.epochs:
            length = counted(report.steps, "step")
        samples = _samples(report.samples, report.batch_size)
        setup = [f"{samples}; {defaults}{length} of {report.optimizer}."]
    return [*settings, *setup, *(sentence(in_words(x)) for x in report.assumptions)]


def _settings(runs: Runs, everything: bool) -> Iterator[str]:
    """The keys of each run. Those that all runs share are given once."""
    own = [run.precision if everything else _unusual(run) for run in runs]
    shared = {
        key: value
        for key, value in own[0].items()
        if len(own) > 1 and key not in FORMAT_KEYS and all(x.get(key) == value for x in own)
    }
    spelt = [(_name(x), _spell(_changes(keys, shared))) for x, keys in zip(runs, own, strict=True)]
    yield from _once_each(spelt)
    if shared:
        yield f"Every dtype: {_spell(shared)}."
    for run in runs:
        yield from _layer_rules(run, everything)
    yield from _once_each((run.dtype, _own_casts(run)) for run in runs if isinstance(run, Run))
    every = [keys for run in runs for keys in (run.precision, *run.layer_precision.values())]
    if everything and any(map(_reads_as_written, every)):
        yield "In fixed point, operands=exact means that inputs are read as they were written."
    if any(map(_ties_away, every)):
        yield "tf32 weights and operands round ties away from zero, not to even."


def _once_each(texts: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each comes after its run's name. Runs with the same text share a line."""
    for text, alike in grouped((x for x in texts if x[1]), lambda x: x[1]).items():
        yield f"{listed([name for name, _ in alike])}: {text}."


def _name(run: Run | TrainingRun) -> str:
    return "The plan" if isinstance(run, Run) and run.planned else run.dtype


def _unusual(run: Run | TrainingRun) -> Keys:
    """The keys that differ from those of the dtype alone."""
    return _changes(run.precision, resolve({"dtype": run.dtype}, declared=FLOAT32).keys())


def _defaults(runs: Runs) -> str:
    """Names the one default that surprises: a narrow dtype's sums are wider than it is."""
    if any(_unusual(run) or run.layer_precision for run in runs):
        return "otherwise default settings"
    first, *others = {run.precision["accumulate"] for run in runs}
    wider = not others and any(run.precision["storage"] != first for run in runs)
    return f"default settings ({first} sums)" if wider else "default settings"


def _analysis(report: Report, defaults: str, everything: bool) -> Iterator[str]:
    check = report.reference
    reference = f"reference good to {int(check.verified_digits)} digits"
    if everything:
        reference = f"{check.kind} reference, good to {check.verified_digits:.1f} digits"
        if check.method:
            reference += f" ({check.method})"
    samples = _samples(report.samples, report.step.batch_size if report.step else None)
    yield f"{samples}; {defaults}{reference}."
    yield from _real_runs(report.runs)
    if zeros := [parameter(x) for x in report.runs[0].outputs if x.exempt == "zero"]:
        which = listed(zeros, None if everything else 2)
        yield f"Gradients that are exactly 0 need only be finite: {which}."
    layers = report.runs[0].layers  # the reference decides what is left out, so runs agree
    omitted = []
    for reason, why in _OMISSIONS.items():
        if counts := [layer.left_out[reason] for layer in layers if reason in layer.left_out]:
            where = f", in {counted(len(counts), 'layer')}" if everything else ""
            omitted.append(f"{counted(sum(counts), 'value')} {why}{where}")
    if omitted:
        yield f"Left out of the figures: {'; '.join(omitted)}."
    if report.shortcuts:
        yield f"To save time, {'; '.join(report.shortcuts)}."


def _samples(count: int, batch_size: int | None) -> str:
    samples = counted(count, "sample")
    if batch_size is None or count == 1:
        return samples
    return f"{samples} in {'one batch' if batch_size == count else f'batches of {batch_size:,}'}"


def _real_runs(runs: Sequence[Run]) -> Iterator[str]:
    """One sentence for all. A recipe's is of its storage type."""
    reals = {
        run.precision["storage"] if run.dtype in RECIPES else run.dtype: run.real_run
        for run in runs
    }
    ran = {dtype: x for dtype, x in reals.items() if x and x.digits is not None}
    if ran:
        first = next(iter(ran.values()))
        kept = listed([f"{x.digits:.1f} digits in {dtype}" for dtype, x in ran.items()])
        samples = counted(min(x.samples for x in ran.values()), "sample")
        device = "CPU" if first.device == "cpu" else "GPU"
        yield f"A real run of {samples} on the {device} keeps {kept}."


def _own_casts(run: Run) -> str:
    """Where a PyTorch model, or autocast, chooses a layer's type."""
    others = grouped(run.layers, lambda layer: layer.storage)
    others.pop(str(run.precision["storage"]), None)
    if others and not run.layer_precision and run.dtype != DECLARED:
        kept = listed([f"{counted(len(x), 'layer')} in {name}" for name, x in others.items()])
        policy = "the CPU's autocast" if run.on_cpu else "CUDA's autocast"
        who = f"{policy} and the model's casts" if run.dtype in AUTOCAST else "the model's casts"
        who += " and the loss" if run.output.backward and run.dtype not in AUTOCAST else ""
        return f"{who} keep {kept}"
    return ""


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


def _layer_rules(run: Run | TrainingRun, everything: bool) -> Iterator[str]:
    rules = {glob: _changes(keys, run.precision) for glob, keys in run.layer_precision.items()}
    alike = grouped((x for x in rules if everything or rules[x]), lambda x: _spell(rules[x]))
    if len(alike) > _FEW_RULES and not everything:
        keys = listed([*dict.fromkeys(key for rule in rules.values() for key in rule)])
        yield f"{_name(run)}: {counted(len(rules), 'layer rule')} set {keys}."
        return
    for text, globs in alike.items():
        where = listed(globs, None if everything else _FEW_GLOBS)
        yield f"{_name(run)}, in {where}: {text or 'the same'}."


def worded(report: Report | TrainingReport) -> dict[str, Any]:
    """Its fields as users get them, with every assumption a sentence."""
    training = isinstance(report, TrainingReport)
    notes = [in_words(x, training) for x in report.assumptions]
    if isinstance(report, Report) and report.step:
        notes = [*_about_loss(report.step), *notes]
    if isinstance(report, TrainingReport) and report.is_module:
        notes = [f"The loss is {_LOSSES[report.loss]}.", *notes]
    return vars(report) | {"assumptions": notes}


def _about_loss(step: TrainingStep) -> Iterator[str]:
    yield f"The loss is {_LOSSES[step.loss]}."
    if step.dynamic:
        yield f"A dynamic loss scale settles at {step.loss_scale:g}, which the gradients include."
    elif step.loss_scale != 1:
        yield f"The gradients are those of the loss times {step.loss_scale:g}."


def in_words(note: Note, training: bool = False) -> str:
    weights = "The first weights" if training else "Weights"
    match note:
        case str():
            return note
        case InputOrigin(how, what, input, part):
            subject = "Inputs" if input is None else f"The values of '{input}'"
            if part:
                what = f"the first {part[0]:,} of the {part[1]:,} samples in {what}"
            return f"{subject} were {how} {what}."
        case WeightsOrigin(None):
            return f"{weights} were drawn at random{'' if training else ', not trained'}."
        case WeightsOrigin(source, unused):
            left = f", where no layer uses {first_few(unused)}" if unused else ""
            return f"{weights} were read from {source}{left}."
        case QuantizeNote():
            return _about_quantize(note)


def _about_quantize(note: QuantizeNote) -> str:
    where = "the input" if note.input is None else f"'{note.input}'"
    if note.features:
        where = f"{listed(note.features, 4)} in {where}"
    if note.clipped is None:
        return (
            f"The values of {where} already lie on the grid of `input.quantize`, "
            "so the true values were taken to be uniform within half a step of them."
        )
    part = format_float_positional(100 * note.clipped, 2, unique=False, fractional=False, trim="-")
    return f"{part}% of the values of {where} are clipped by the range of `input.quantize`."


def budget_terms(limits: Iterable[Limit]) -> list[str]:
    """Each limit in words. A key of `budget:` needs none of its own."""
    return [*map(_term, limits)]


def _term(limit: Limit) -> str:
    if limit.baseline is not None:
        return f"a drop of at most {limit.value:g} from {limit.baseline}"
    if limit.key == "max_bits":
        return f"max_bits {limit.value:g}"
    scope = "every output" if limit.glob is None else limit.glob
    return f"{limit.key} {shown(limit.value)} for {scope}"
