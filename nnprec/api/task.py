"""What every command does first and last: load the job, and write the reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from nnprec.analysis.budget import Budget
from nnprec.analysis.results import Report
from nnprec.api.options import (
    File,
    Options,
    checked_digits,
    checked_dps,
    checked_reference,
    paths,
    several,
)
from nnprec.engine.precision import Precision
from nnprec.engine.progress import Progress
from nnprec.errors import UserError
from nnprec.io.config import BudgetConfig
from nnprec.io.files import check_writable
from nnprec.io.job import Job, load_job
from nnprec.report.presentable import Presentable, writer_for

R = TypeVar("R", bound=Presentable)


@dataclass(frozen=True)
class Task:
    """A job, with the shared options checked."""

    job: Job
    reference: str
    dps: int
    reports: Sequence[Path]
    progress: Progress | None

    @classmethod
    def load(
        cls, model: File, options: Options, reads: Sequence[Path] = (), writes: Sequence[Path] = ()
    ) -> Self:
        """`reads` and `writes` are the files of a command's own options."""
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
        reference, dps = (
            checked_reference(options.get("reference")),
            checked_dps(options.get("dps")),
        )
        reports = paths(options.get("report"))
        for path in reports:
            writer_for(path)
        settings = options.get("set")
        if isinstance(settings, Mapping):
            settings = [f"{key}={value}" for key, value in settings.items()]
        job = load_job(
            Path(model),
            dtypes=several(options.get("dtype")),
            settings=several(settings),
            precision=next(iter(paths(options.get("precision"))), None),
            data=options.get("data"),
            weights=next(iter(paths(options.get("weights"))), None),
            samples=options.get("samples"),
            seed=options.get("seed"),
            exclude_columns=several(options.get("exclude_columns")),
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
            config = config.model_copy(
                update={"min_digits": checked_digits(min_digits, "--min-digits")}
            )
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
