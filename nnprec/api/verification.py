"""`nnprec.verify`."""

from typing import Unpack

from nnprec.api.options import Arrays, ModelSource, Options, file_or_arrays
from nnprec.api.task import Task
from nnprec.data.inputs import is_table
from nnprec.errors import UserError
from nnprec.questions.verify.observed import load_observed
from nnprec.report.verification import Verification, hints


def verify(model: ModelSource, *, outputs: Arrays, **options: Unpack[Options]) -> Verification:
    """Whether a runtime's outputs are those of a correct implementation. A bug is a result."""
    if (given := file_or_arrays(outputs, "outputs")) is None:
        raise UserError("there is nothing to verify", place="outputs")
    if options.get("scheduler") is not None:
        raise UserError("verify has no such option", place="scheduler")
    task = Task.load(model, options, reads=[given])
    job, (precision, *others) = task.job, task.chosen_precisions()
    if others:
        raise UserError("outputs come from one dtype", hint="choose it with --dtype")
    task.refuse_exact([precision], "verify")
    from nnprec.questions.analyze.dump import named_values
    from nnprec.questions.verify.verify import verify

    observed, not_judged = load_observed(given, job, named_values(job.model.graph))
    with task.setup() as setup:
        report, arrays = verify(job.model, precision, observed, setup)
    text = is_table(given)
    return task.finish(Verification.of(report, arrays, not_judged, hints(report, arrays, text)))
