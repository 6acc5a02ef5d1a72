"""`nnprec.analyze`, and `check` and `compare`, which hold the same runs to a budget."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nnprec.api.firmware import CExport, routine_for
from nnprec.api.options import (
    File,
    ModelSource,
    Options,
    checked_digits,
    file_or_mapping,
    has_train_keys,
    output_path,
    several,
    wants_gradients,
)
from nnprec.api.task import IMPORTED_DTYPES, Task, default_dtypes, missed
from nnprec.api.varied import VariedRequest
from nnprec.config.overrides import Settings
from nnprec.config.vary import Vary, parse_vary
from nnprec.diagnose.severity import is_costly
from nnprec.engine.batches import with_loss_scale
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError
from nnprec.files import write_atomically
from nnprec.frontends.recipes import is_idle
from nnprec.frontends.shared.needs import ANY_DTYPE, Needs
from nnprec.graph.nodes import Graph
from nnprec.graph.noise import is_noisy
from nnprec.graph.products import heads, vocabularies, weighted_layers
from nnprec.numerics.formats import fixed_point
from nnprec.precision.keys import Precision
from nnprec.report.analysis import Analysis
from nnprec.report.assumptions import budget_terms, worded
from nnprec.report.comparison import Comparison, Remedied
from nnprec.report.presentable import Presentable
from nnprec.report.verdict import Verdict
from nnprec.results import Report, Run, Violation
from nnprec.verdict.baseline import read_baseline
from nnprec.verdict.budget import MAX_DROP, Budget, output_layers
from nnprec.verdict.rules import cheapest

# The dtypes that `compare` tries unless it is told, by the kind of model.
_USUAL = ("float32", "tf32", "float16", "bfloat16", "int8", "fp8", "mxfp8", "nvfp4")
_LANGUAGE = ("float16", "bfloat16", "fp8-dynamic", "int8-dynamic", "q8_0", "nvfp4", "nf4", "q4_0")
_FIRMWARE = ("float32", "float16", "bfloat16", "int8", "fp8")  # and fixed point
_TRAINING = ("float32", "tf32", "float16", "bfloat16", "fp8", "fp8-dynamic", "mxfp8")
_SMALL_MODEL = 100_000  # parameters, which at 16 bits fit in a microcontroller's flash
_WORDS = (16, 32)


@tidying_up
def analyze(
    model: ModelSource,
    *,
    measure: bool = True,
    dump: File | None = None,
    min_digits: float | None = None,
    budget: Settings | None = None,
    **options: Unpack[Options],
) -> Analysis:
    """How many digits each layer keeps and loses, and why.

    With a budget and a declared input error, it also finds the fewest converter bits that meet it.
    """
    _refuse_idle_train(options)
    dump = output_path(dump, "--dump", ".npz")
    task = Task.load(model, options, writes=[dump], budget=budget, needs=Needs(IMPORTED_DTYPES))
    precisions = task.job.precisions(default_dtypes(task.job))
    if dump is not None and len(precisions) > 1:
        raise UserError("a dump holds one dtype", place="--dump", hint="choose it with --dtype")
    gate = _converter_budget(task, measure, min_digits, bool(budget))
    report = task.analyze(precisions, measure, gate)
    if dump is not None:
        _dump(task, precisions[0], report, dump)
    return task.finish(Analysis(**worded(report)))


def _refuse_idle_train(options: Options) -> None:
    if not wants_gradients(options) and has_train_keys(options):
        raise UserError(
            "these keys are for a training step", place="--train", hint="add --gradients"
        )


def _converter_budget(
    task: Task, measure: bool, min_digits: float | None, has_keys: bool
) -> Budget | None:
    """A file's budget may be meant for `check` alone, but an option must not go unheeded."""
    model, is_option = task.job.model, has_keys or min_digits is not None
    if measure and is_noisy(model.graph) and (is_option or not model.quantised):
        gate = task.budget(min_digits)
        # Losses count from the input's own digits, so a coarser converter loses no more of them.
        if any(limit.key != "max_lost_digits" for limit in gate.limits()):
            return gate
    if is_option:
        cause = "analyze takes a budget only to find the fewest converter bits"
        hint = (
            "that needs input.noise or input.quantize, a limit other than max_lost_digits, "
            "and no --no-measure; for a verdict, use check"
        )
        raise UserError(cause, place="--budget" if has_keys else "--min-digits", hint=hint)
    return None


def _dump(task: Task, precision: Precision, report: Report, path: Path) -> None:
    from nnprec.questions.analyze.dump import dump_arrays

    model = task.job.model
    model = with_loss_scale(model, report.step.loss_scale) if report.step else model
    with replace(task, reference=report.reference.kind).setup() as setup:
        arrays: dict[str, Any] = dump_arrays(model, precision, setup)
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())


@tidying_up
def check(
    model: ModelSource,
    *,
    min_digits: float | None = None,
    budget: Settings | None = None,
    baseline: File | Presentable | Mapping[str, Any] | None = None,
    max_drop: float | None = None,
    export: File | None = None,
    **options: Unpack[Options],
) -> Verdict:
    """Whether every dtype meets the budget. A miss is a result, not an exception.

    If it does, `export` names the C file to write for a network in fixed point.
    """
    _refuse_idle_train(options)
    if export is not None and wants_gradients(options):
        raise UserError("C is written for inference, and not with --gradients", place="--export")
    c_files = None if (path := output_path(export, "--export", ".c")) is None else CExport.at(path)
    if max_drop is not None and baseline is None:
        raise UserError("there is no --baseline to drop from", place="--max-drop")
    drop = MAX_DROP if max_drop is None else checked_digits(max_drop, "--max-drop")
    if isinstance(baseline, Presentable):
        baseline = baseline.to_dict()
    if baseline is not None:
        baseline = file_or_mapping(baseline, "baseline", "a report, or its JSON file")
    writes, needs = c_files.paths if c_files else (), Needs(verdict=True)
    task = Task.load(model, options, reads=[baseline], writes=writes, budget=budget, needs=needs)
    if c_files:
        c_files.refuse_other_files()
    task.refuse_unfit_for_verdict()
    precisions = task.chosen_precisions()
    gate = task.budget(min_digits)
    if baseline is not None:
        dtypes = [precision.dtype for precision in precisions]
        earlier = read_baseline(baseline, dtypes, output_layers(gate.graph), task.job.model)
        gate = replace(gate, baseline=earlier, max_drop=drop)
    if not gate:
        hint = "give --min-digits, --budget or --baseline, or add a `budget:` block"
        raise UserError("there is no budget to check", place=task.job.place, hint=hint)
    if c_files:
        if len(precisions) > 1:
            raise UserError("C is written for one dtype", place="--export", hint="give --dtype")
        routine_for(task, precisions[0])  # to refuse it before any long work
    report = task.judge(precisions, gate, shares=False, remedies=True)
    misses = missed(gate, report)
    firmware = c_files.write(task, precisions[0], report) if c_files and not misses else None
    return task.finish(
        Verdict(
            **worded(report),
            passed=not misses,
            violations=misses,
            budget=budget_terms(gate.limits()),
            limits=gate.limits(),
            firmware=firmware,
        )
    )


@tidying_up
def compare(
    model: ModelSource,
    *,
    min_digits: float | None = None,
    budget: Settings | None = None,
    vary: Vary | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """What each dtype keeps and costs and, given a budget, the cheapest that meets it.

    With `vary`, there is a run for each value of some keys of the file, in each dtype.
    """
    _refuse_idle_train(options)
    if keys := parse_vary(several(vary)):
        return VariedRequest(model, options, budget, min_digits).compare(keys)
    needs = replace(ANY_DTYPE, verdict=min_digits is not None or bool(budget))
    task = Task.load(model, options, budget=budget, needs=needs)
    gate = task.budget(min_digits)
    precisions = task.job.precisions(())
    # A plan's layer rules would override the other dtypes, and leave only their names.
    chosen = task.dtype_given or task.job.model.original or task.job.planned
    if not precisions or (len(precisions) == 1 and not chosen):  # the file's is one candidate
        ladder = _ladder_for(task)
        own = precisions[0].in_dtypes([*ladder, precisions[0].dtype]) if precisions else None
        precisions = own or task.job.precisions(ladder)
    report = task.judge(precisions, gate, shares=True)
    misses = missed(gate, report)
    best = cheapest(report.runs, misses) if gate else None
    return task.finish(
        Comparison(
            **worded(report),
            budget=budget_terms(gate.limits()),
            limits=gate.limits(),
            cheapest=best.dtype if best else None,
            misses=misses,
            remedied=_remedied(task, report.runs, gate, misses),
        )
    )


def _remedied(
    task: Task, runs: Sequence[Run], gate: Budget, misses: Sequence[Violation]
) -> list[Remedied]:
    """Each dtype that breaks, run again with the settings of its remedy.

    Logits or embeddings that work need none, unless they miss the budget.
    """
    failed = {miss.dtype for miss in misses}
    cures = {
        run.dtype: trial
        for run in runs
        for cause in run.findings
        if (trial := cause.trial)
        and (cause.severity == "error" or (is_costly(cause) and run.dtype in failed))
    }
    found = []
    for scale in dict.fromkeys(trial.loss_scale for trial in cures.values()):
        alike = {dtype: x.settings for dtype, x in cures.items() if x.loss_scale == scale}
        precisions = [task.precision_with(dtype, settings) for dtype, settings in alike.items()]
        report = task.at_loss_scale(scale).judge(precisions, gate, shares=True)
        for settings, run in zip(alike.values(), report.runs, strict=True):
            left = missed(gate, replace(report, runs=[run]))
            found.append(Remedied(settings=settings, loss_scale=scale, run=run, misses=left))
    return found


def _ladder_for(task: Task) -> list[str]:
    model = task.job.model
    graph = model.graph
    small = _is_small(graph)
    if model.step:
        dtypes = [*_TRAINING]
    elif model.text or heads(graph) or (vocabularies(graph) and not small):
        dtypes = [*_LANGUAGE]
    else:
        dtypes = [*_FIRMWARE, *_fixed_point(task)] if small else [*_USUAL]
        if not task.job.config.imported:  # its double-double reference is slow at a real size
            dtypes.insert(0, "float64")
    return [dtype for dtype in dtypes if not is_idle(dtype, graph)]


def _is_small(graph: Graph) -> bool:
    count = sum(node.size for node in graph.nodes if node.is_parameter)
    return count <= _SMALL_MODEL and bool(weighted_layers(graph))


def _fixed_point(task: Task) -> list[str]:
    """The shortest word that holds the largest value with a bit to spare, and has a fraction."""
    from nnprec.diagnose.ranges import FIXED_HEADROOM, largest_stored  # loads numba

    with task.setup() as setup:
        reference = setup.reference(task.job.model, task.job.precisions(["float32"]))
        peak = largest_stored(reference)
    whole = max(math.frexp(peak * FIXED_HEADROOM)[1], 0) + 1
    return [fixed_point(whole, bits - whole).name for bits in _WORDS if whole < bits][:1]
