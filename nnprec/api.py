"""What the commands call. Bad input raises UserError, and does so before any long work."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar, Unpack

import numpy as np

from nnprec.analysis.budget import MAX_DROP, Budget, cheapest, output_layers
from nnprec.analysis.results import Report
from nnprec.engine.precision import DECLARED, Precision
from nnprec.errors import UserError, nearest
from nnprec.io.baseline import read_baseline
from nnprec.io.config import BudgetConfig
from nnprec.io.config.input import Data
from nnprec.io.files import check_writable, write_atomically
from nnprec.io.inputs import TABLE_ENDINGS
from nnprec.io.job import Job, load_job
from nnprec.io.observed import Outputs, load_observed
from nnprec.io.plan_file import precision_yaml
from nnprec.report.analysis import Analysis
from nnprec.report.comparison import Comparison
from nnprec.report.planning import Planning
from nnprec.report.presentable import Presentable, writer_for
from nnprec.report.training import Training
from nnprec.report.verdict import Verdict
from nnprec.report.verification import Verification, hints

__all__ = [
    "Analysis",
    "Comparison",
    "Options",
    "Planning",
    "Training",
    "Verdict",
    "Verification",
    "analyze",
    "check",
    "compare",
    "plan",
    "train",
    "verify",
]

File = str | PathLike[str]
R = TypeVar("R", bound=Presentable)

YAML_DTYPES = ("float32", "float64")
ONNX_DTYPES = ("float32", "bfloat16", "float16")
LADDER = ("float64", "float32", "tf32", "float16", "bfloat16", "int8", "fp8", "mxfp8", "nvfp4")
PLAN_DTYPES = ("float16", "float32")
EXPORT_DTYPES = ("float32", "float16", "bfloat16")
REFERENCES = ("auto", "float64", "double-double", "mpmath")
DPS = 50
DPS_RANGE = range(20, 1001)


class Options(TypedDict, total=False):
    """The options that the commands share, under the same names. None is the default."""

    dtype: str | Sequence[str] | None
    set: Mapping[str, object] | str | Sequence[str] | None  # {key: value}, or "key=value"
    precision: File | None
    data: Data | str | None  # a file, an array, or arrays by input name
    exclude_columns: str | Sequence[str] | None
    weights: File | None
    samples: int | None
    seed: int | None
    reference: str | None
    dps: int | None
    report: File | Sequence[File] | None
    progress: Callable[[str, int, int], None] | None  # (stage, done, total)


def analyze(
    model: File, *, measure: bool = True, dump: File | None = None, **options: Unpack[Options]
) -> Analysis:
    """How many digits each layer keeps and loses, and why."""
    _require_ending(dump, ".npz")
    task = _Task.load(model, options, writes=_paths(dump))
    precisions = task.job.precisions(ONNX_DTYPES if task.job.onnx else YAML_DTYPES)
    if dump is not None and len(precisions) > 1:
        raise UserError("a dump holds one dtype", place="--dump", hint="choose it with --dtype")
    report = task.study(precisions, measure=measure)
    if dump is not None:
        _dump(task, precisions[0], report, Path(dump))
    return task.finish(Analysis(**vars(report)))


def compare(
    model: File, *, min_digits: float | None = None, **options: Unpack[Options]
) -> Comparison:
    """What each dtype keeps and costs and, given a budget, the cheapest that meets it."""
    task = _Task.load(model, options)
    budget = task.budget(min_digits)
    # float64 needs a double-double reference, which is slow on a model of real size.
    ladder = LADDER[1:] if task.job.onnx else LADDER
    precisions = task.job.precisions(ladder)
    if len(precisions) == 1 and not options.get("dtype"):  # the file's dtype is one candidate
        [own] = precisions
        dtypes = dict.fromkeys([*ladder, own.dtype])
        precisions = [replace(own, keys={**own.keys, "dtype": dtype}) for dtype in dtypes]
    report = task.study(precisions)
    if not budget:
        return task.finish(Comparison(**vars(report)))
    misses = [miss for run in report.runs for miss in budget.violations(report, run)]
    best = cheapest(report.runs, misses)
    return task.finish(
        Comparison(
            **vars(report),
            budget=budget.terms(),
            cheapest=best.dtype if best else None,
            misses=misses,
        )
    )


def check(
    model: File,
    *,
    min_digits: float | None = None,
    baseline: File | None = None,
    max_drop: float | None = None,
    **options: Unpack[Options],
) -> Verdict:
    """Whether every dtype meets the budget. A miss is a result, not an exception."""
    if max_drop is not None and baseline is None:
        raise UserError("there is no --baseline to drop from", place="--max-drop")
    drop = MAX_DROP if max_drop is None else _digits(max_drop, "--max-drop")
    task = _Task.load(model, options, reads=_paths(baseline))
    precisions = task.chosen_precisions()
    budget = task.budget(min_digits)
    if baseline is not None:
        dtypes = [precision.dtype for precision in precisions]
        earlier = read_baseline(Path(baseline), dtypes, output_layers(budget.graph))
        budget = replace(budget, baseline=earlier, max_drop=drop)
    if not budget:
        hint = "give --min-digits or --baseline, or add a `budget:` block"
        raise UserError("there is no budget to check", place=str(model), hint=hint)
    report = task.study(precisions)
    violations = [each for run in report.runs for each in budget.violations(report, run)]
    return task.finish(
        Verdict(**vars(report), passed=not violations, violations=violations, budget=budget.terms())
    )


def plan(
    model: File,
    *,
    min_digits: float | None = None,
    out: File | None = None,
    export: File | None = None,
    **options: Unpack[Options],
) -> Planning:
    """The mix of dtypes with the fewest bytes that meets the budget. `.plan` is None if none."""
    _require_ending(out, ".yaml", ".yml")
    _require_ending(export, ".onnx")
    task = _Task.load(model, options, writes=[*_paths(out), *_paths(export)])
    budget = task.budget(min_digits)
    if budget.config.min_digits is None:
        raise UserError("there is no budget to plan for", hint="give --min-digits")
    candidates = _candidates(task, bool(options.get("dtype")), export is not None)
    from nnprec.analysis.planning.plan import find_plan

    found = find_plan(
        task.job.model,
        candidates,
        budget,
        reference=task.reference,
        dps=task.dps,
        progress=task.progress,
    )
    if found.plan and export is not None and task.job.onnx:
        from nnprec.io.onnx.export import export_mixed

        clamp = found.precision.keys.get("clamp_constants", False)
        export_mixed(
            task.job.onnx, found.plan.layers, Path(export), task.job.files, clamp_constants=clamp
        )
    if found.plan and out is not None:
        comment = f"From `nnprec plan`, for min_digits {budget.config.min_digits:g}."
        write_atomically(Path(out), precision_yaml(found.precision, comment))
    extras: dict[str, Any] = {"plan": found.plan, "violations": found.violations}
    return task.finish(Planning(**vars(found.report), **extras, budget=budget.terms()))


def _candidates(task: "_Task", chosen: bool, exporting: bool) -> list[Precision]:
    """A plan takes the place of the file's layer rules, and of its dtype if it has only one."""
    precisions = task.job.precisions(PLAN_DTYPES)
    if len(precisions) == 1 and not chosen:
        dtypes = dict.fromkeys([precisions[0].dtype, *PLAN_DTYPES])
        precisions = [Precision({**precisions[0].keys, "dtype": dtype}) for dtype in dtypes]
    if "storage" in precisions[0].keys or any(p.dtype == DECLARED for p in precisions):
        raise UserError(
            "a plan chooses the formats, so `storage` and `declared` have no place in it"
        )
    if exporting and not task.job.onnx:
        raise UserError("only an ONNX model can be exported", place="--export")
    if exporting and (own := precisions[0].keys.keys() & {"weights", "operands"}):
        cause = f"an exported layer has one dtype, so `{min(own)}` cannot be set apart"
        raise UserError(cause, place="--export")
    for precision in precisions if exporting else ():
        if precision.dtype not in EXPORT_DTYPES:
            hint = f"choose among {', '.join(EXPORT_DTYPES)}"
            raise UserError(f"cannot export {precision.dtype}", place="--export", hint=hint)
    return [Precision(precision.keys) for precision in precisions]


def _require_ending(path: File | None, *endings: str) -> None:
    if path is not None and Path(path).suffix.lower() not in endings:
        raise UserError(f"the file's name must end in {endings[0]}", place=str(path))


def verify(model: File, *, outputs: Outputs, **options: Unpack[Options]) -> Verification:
    """Whether a runtime's outputs are those of a correct implementation. A bug is a result."""
    files = _paths(outputs) if isinstance(outputs, str | PathLike) else []
    task = _Task.load(model, options, reads=files)
    job, (precision, *others) = task.job, task.chosen_precisions()
    if others:
        raise UserError("outputs come from one dtype", hint="choose it with --dtype")
    from nnprec.analysis.dump import named_values
    from nnprec.analysis.verification.verify import verify

    observed, not_judged = load_observed(outputs, job, named_values(job.model.graph))
    report, arrays = verify(
        job.model,
        precision,
        observed,
        reference=task.reference,
        dps=task.dps,
        progress=task.progress,
    )
    text = any(file.suffix.lower() in TABLE_ENDINGS for file in files)
    return task.finish(Verification.of(report, arrays, not_judged, hints(report, arrays, text)))


def train(
    model: File,
    *,
    epochs: int | None = None,
    learning_rate: float | None = None,
    master_weights: str | None = None,
    loss_scale: float | None = None,
    save: File | None = None,
    **options: Unpack[Options],
) -> Training:
    """Whether the network still learns in each dtype. Divergence is a result, not an exception."""
    from nnprec.training.problem import load_problem

    _require_ending(save, ".safetensors")
    task = _Task.load(model, options, writes=_paths(save))
    precisions = task.job.precisions(["float32"])
    if save is not None and len(precisions) > 1:
        raise UserError("a file holds one dtype", place="--save", hint="choose it with --dtype")
    problem = load_problem(
        task.job,
        epochs=epochs,
        learning_rate=learning_rate,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    from nnprec.training.experiment import experiment

    report = experiment(problem, precisions, task.progress, None if save is None else Path(save))
    return task.finish(Training(**vars(report)))


@dataclass(frozen=True)
class _Task:
    """A job, with the shared options checked."""

    job: Job
    reference: str
    dps: int
    reports: Sequence[Path]
    progress: Callable[[str, int, int], None] | None

    @classmethod
    def load(
        cls, model: File, options: Options, reads: Sequence[Path] = (), writes: Sequence[Path] = ()
    ) -> Self:
        """`reads` and `writes` are the files of a command's own options."""
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
        reference, dps = _reference(options.get("reference")), _dps(options.get("dps"))
        reports = _paths(options.get("report"))
        for path in reports:
            writer_for(path)
        settings = options.get("set")
        if isinstance(settings, Mapping):
            settings = [f"{key}={value}" for key, value in settings.items()]
        job = load_job(
            Path(model),
            dtypes=_several(options.get("dtype")),
            settings=_several(settings),
            precision=next(iter(_paths(options.get("precision"))), None),
            data=options.get("data"),
            weights=next(iter(_paths(options.get("weights"))), None),
            samples=options.get("samples"),
            seed=options.get("seed"),
            exclude_columns=_several(options.get("exclude_columns")),
        )
        for path in (*reports, *writes):
            check_writable(path, (*job.files, *reads))
        return cls(job, reference, dps, reports, options.get("progress"))

    def chosen_precisions(self) -> list[Precision]:
        """For a verdict, which no default dtype may stand in for."""
        if precisions := self.job.precisions(()):
            return precisions
        raise UserError("no dtype is chosen", hint="give --dtype, or `dtype` under `precision:`")

    def budget(self, min_digits: float | None) -> Budget:
        config = self.job.budget or BudgetConfig.model_validate({})
        if min_digits is not None:
            config = config.model_copy(update={"min_digits": _digits(min_digits, "--min-digits")})
        return Budget(self.job.model.graph, config)

    def study(self, precisions: Sequence[Precision], measure: bool = True) -> Report:
        from nnprec.analysis.study import study  # numba loads only once the input is known good

        return study(
            self.job.model,
            precisions,
            reference=self.reference,
            dps=self.dps,
            measure=measure,
            progress=self.progress,
        )

    def finish(self, report: R) -> R:
        for path in self.reports:
            report.save(path)
        return report


def _dump(task: _Task, precision: Precision, report: Report, path: Path) -> None:
    from nnprec.analysis.dump import dump_arrays

    arrays: dict[str, Any] = dump_arrays(task.job.model, precision, report.reference.kind, task.dps)
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())


def _several(given: Any) -> list[Any]:
    if isinstance(given, str | PathLike):
        return [given]
    return [] if given is None else list(given)


def _paths(given: File | Sequence[File] | None) -> list[Path]:
    return [Path(path) for path in _several(given)]


def _reference(given: str | None) -> str:
    name = "auto" if given is None else given.strip().lower().replace("_", "-")
    if name not in REFERENCES:
        hint = nearest(name, REFERENCES) or f"use {', '.join(REFERENCES)}"
        raise UserError(f"unknown reference '{given}'", place="--reference", hint=hint)
    return name


def _dps(given: int | None) -> int:
    if given is not None and given not in DPS_RANGE:
        cause = f"must be from {DPS_RANGE[0]} to {DPS_RANGE[-1]:,}, not {given}"
        raise UserError(cause, place="--dps")
    return int(given or DPS)


def _digits(given: float, option: str) -> float:
    if not 0 <= given < math.inf:
        raise UserError(f"must be a finite number, 0 or more, not {given}", place=option)
    return float(given)
