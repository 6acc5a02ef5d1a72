"""`nnprec.verify`."""

from os import PathLike
from typing import Unpack

from nnprec.api.options import File, Options, paths
from nnprec.api.task import Task
from nnprec.errors import UserError
from nnprec.io.inputs import is_table
from nnprec.io.observed import Outputs, load_observed
from nnprec.report.verification import Verification, hints


def verify(model: File, *, outputs: Outputs, **options: Unpack[Options]) -> Verification:
    """Whether a runtime's outputs are those of a correct implementation. A bug is a result."""
    files = paths(outputs) if isinstance(outputs, str | PathLike) else []
    task = Task.load(model, options, reads=files)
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
    text = any(map(is_table, files))
    return task.finish(Verification.of(report, arrays, not_judged, hints(report, arrays, text)))
