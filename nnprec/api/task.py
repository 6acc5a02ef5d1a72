"""What every command does first and last: load the job, and write the reports."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from nnprec.api.options import (
    ModelSource,
    Options,
    checked_digits,
    checked_dps,
    checked_reference,
    checked_reports,
    file_or_arrays,
    file_or_lines,
    file_or_mapping,
    model_source,
    refuse_options,
    settings,
    several,
    wants_gradients,
)
from nnprec.config.budget import BudgetConfig
from nnprec.config.overrides import Settings, after_set
from nnprec.config.vary import Edit
from nnprec.data.text import needs_text
from nnprec.diagnose.violations import violations
from nnprec.engine.batches import with_loss_scale
from nnprec.engine.executor import Progress
from nnprec.errors import UserError, require
from nnprec.files import check_writable
from nnprec.frontends.job import Job, load_job
from nnprec.frontends.shared.needs import ANY_DTYPE, Needs
from nnprec.numerics.formats import EXACT
from nnprec.precision.keys import Precision
from nnprec.report.planning import Planning
from nnprec.report.presentable import Presentable
from nnprec.results import Report, Violation
from nnprec.verdict.budget import Budget

if TYPE_CHECKING:
    from nnprec.engine.executor import Executor
    from nnprec.questions.analyze.analysis import Setup

_YAML_DTYPES = ("float32", "float64")
IMPORTED_DTYPES = ("float32", "bfloat16", "float16")

R = TypeVar("R", bound=Presentable)


@dataclass(frozen=True)
class Task:
    """A job, with the shared options checked."""

    job: Job
    reference: str
    dps: int
    reports: Sequence[Path]
    progress: Progress | None
    scheduler: object  # an address or a Dask client, or None for this machine's threads
    dtype_given: bool  # as an option, rather than in a file

    @classmethod
    def load(
        cls,
        model: ModelSource,
        options: Options,
        *,
        reads: Sequence[object] = (),
        writes: Sequence[Path | None] = (),
        budget: Settings | None = None,
        targets: object = None,
        edits: Sequence[Edit] = (),
        like: Job | None = None,
        needs: Needs = ANY_DTYPE,
    ) -> Self:
        """`reads` and `writes` are the values of a command's own options, which may be files."""
        reports, progress = checked_reports(options), options.get("progress")
        reference = checked_reference(options.get("reference"))
        dps = checked_dps(options.get("dps"))
        if wants_gradients(options):
            needs = replace(needs, step=True)
            refuse_options(options, "--gradients", "calibration", "output_kind")
        dtypes, original = several(options.get("dtype")), options.get("original")
        job = load_job(
            model_source(model),
            dtypes=dtypes,
            settings=with_device(options.get("set"), options.get("device")),
            precision=_precision(options.get("precision")),
            budget=settings(budget),
            output_kind=settings(options.get("output_kind")),
            original=None if original is None else model_source(original, "original"),
            data=file_or_arrays(options.get("data"), "data"),
            text=file_or_lines(options.get("text")),
            tokens=options.get("tokens"),
            calibration=file_or_arrays(options.get("calibration"), "calibration"),
            weights=file_or_arrays(options.get("weights"), "weights"),
            samples=options.get("samples"),
            seed=options.get("seed"),
            exclude_columns=several(options.get("exclude_columns")),
            targets=targets,
            train=settings(options.get("train")),
            edits=edits,
            like=like,
            needs=needs,
        )
        if wants_gradients(options) and job.config.train:
            job.config.train.refuse_beyond_gradients()
        protected = [*job.files, *(path for path in reads if isinstance(path, Path))]
        for path in filter(None, (*reports, *writes)):
            check_writable(path, protected)
        return cls(job, reference, dps, reports, progress, options.get("scheduler"), bool(dtypes))

    def chosen_precisions(self) -> list[Precision]:
        """For a verdict, which no default dtype may stand in for."""
        if precisions := self.job.precisions(()):
            return precisions
        raise UserError("no dtype is chosen", hint="give --dtype, or `dtype` under `precision:`")

    def refuse_unfit_for_verdict(self) -> None:
        """One would say nothing of the user's text, or leave out all that the weights have lost."""
        if self.job.model.text == "own":
            raise needs_text(self.job.place)
        if self.job.model.quantised:
            cause = "this model is quantised, so a verdict needs the original that it was made from"
            hint = (
                "give check or compare the floating-point model as --original, or plan for that one"
            )
            raise UserError(cause, place=self.job.place, hint=hint)

    def refuse_undeployable(self, precisions: Sequence[Precision], command: str) -> None:
        """For the commands that are about one model, as a machine runs it."""
        self.refuse_exact(precisions, command)
        if self.job.model.graph.original:
            cause = f"{command} takes one model, and no original"
            raise UserError(cause, place=self.job.place, hint="analyze, compare and check take one")

    @staticmethod
    def refuse_exact(precisions: Sequence[Precision], command: str) -> None:
        if any(precision.dtype == EXACT.name for precision in precisions):
            cause = f"{command} needs a format that a machine can run, and `exact` is none"
            raise UserError(cause, hint="float64 comes closest")

    def precision_with(self, dtype: str, settings: Sequence[str]) -> Precision:
        """What a user gets who adds these values of `--set`, and asks for this dtype alone.

        A remedy is tried by way of the text that is printed, so that pasting it gives the same.
        """
        block = after_set(self.job.config.precision, settings)
        job = replace(self.job, config=self.job.config.model_copy(update={"precision": block}))
        return job.precisions([dtype])[0].in_dtypes([dtype])[0]

    def at_loss_scale(self, scale: float | None) -> Self:
        """As with `--train loss_scale=`, if there is one."""
        if scale is None:
            return self
        return replace(self, job=replace(self.job, model=with_loss_scale(self.job.model, scale)))

    def budget(self, min_digits: float | None) -> Budget:
        """False, as a condition, if there is none."""
        config = self.job.budget or BudgetConfig.empty()
        if min_digits is not None:
            config = config.model_copy(
                update={"min_digits": checked_digits(min_digits, "--min-digits")}
            )
        if budget := Budget(self.job.model, config):
            self.refuse_unfit_for_verdict()
        return budget

    @contextmanager
    def setup(self) -> Iterator["Setup"]:
        """numba loads only here, once the input is known to be good.

        It goes first: at the end of a long chain of imports, its own can take 0.1 s longer.
        """
        import_module("nnprec.numerics.jit")
        from nnprec.engine.executor import Executor
        from nnprec.questions.analyze.analysis import Setup

        with (
            nullcontext(Executor(self.progress))
            if self.scheduler is None
            else _cluster(self.scheduler, self.progress)
        ) as executor:
            yield Setup(self.reference, self.dps, executor)

    def analyze(
        self, precisions: Sequence[Precision], simulate: bool = True, budget: Budget | None = None
    ) -> Report:
        with self.setup() as setup:
            from nnprec.questions.analyze.analysis import analyze_model

            return self._marked(analyze_model(self.job.model, precisions, setup, simulate, budget))

    def judge(
        self, precisions: Sequence[Precision], gate: Budget, *, shares: bool, remedies: bool = False
    ) -> Report:
        """As `analyze`, but a large model's runs that meet the budget get no causes."""
        with self.setup() as setup:
            from nnprec.questions.analyze.analysis import judge_model

            with_settings = self.precision_with if remedies else None
            report = judge_model(
                self.job.model,
                precisions,
                setup,
                gate,
                shares=shares,
                with_settings=with_settings,
            )
        return self._marked(report)

    def _marked(self, report: Report) -> Report:
        """Among several runs, a plan's must go by its dtype to be told apart."""
        run, *others = report.runs
        if others or not (self.job.planned and run.layer_precision):
            return report
        return replace(report, runs=[replace(run, planned=True)])

    def finish(self, report: R) -> R:
        for path in self.reports:
            report.save(path)
        return report


def missed(gate: Budget, report: Report) -> list[Violation]:
    """Without a budget, nothing is."""
    return [miss for run in report.runs for miss in violations(gate, report, run)] if gate else []


def default_dtypes(job: Job) -> tuple[str, ...]:
    return IMPORTED_DTYPES if job.config.imported else _YAML_DTYPES


def _cluster(scheduler: object, progress: Progress | None) -> AbstractContextManager["Executor"]:
    require("cluster", "a cluster", "--scheduler", "distributed")
    from nnprec.engine.cluster import connected

    return connected(scheduler, progress)


def with_device(given: object, device: object) -> Settings:
    """The `set` option, and then the `device` one."""
    keys = several(given)
    if device is not None:
        keys.append({"device": str(device).partition(":")[0]})  # PyTorch numbers its devices
    return keys


def _precision(given: object) -> Path | Mapping[str, Any] | Precision | None:
    if given is None:
        return None
    if isinstance(given, Planning):
        if given.plan is None:
            raise UserError("this report has no plan: no mix met its budget", place="precision")
        if given.plan.gguf:
            hint = "export it, and give that file as the model"
            raise UserError("this plan is of a GGUF file's types", place="precision", hint=hint)
        return given.precision
    return file_or_mapping(given, "precision", "a YAML file, a mapping, or the report of `plan`")
