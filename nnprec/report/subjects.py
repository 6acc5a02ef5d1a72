"""What a report calls the thing that it judges: a dtype, or a converted file."""

from nnprec.precision.keys import DECLARED
from nnprec.results import Report, Run

_PLAN = "the plan"
EXACT_WEIGHTS = " The quantised weights are taken as exact."


def is_converted(report: Report, run: Run) -> bool:
    """Whether it is a file as it was written, held against its original. No dtype was chosen."""
    return bool(report.original) and run.dtype == DECLARED


def name_of(run: Run) -> str:
    return _PLAN if run.planned else run.dtype


def title(report: Report, run: Run) -> str:
    """For a column or a legend. Among several dtypes, `declared` is one that the user named."""
    return report.name if is_converted(report, run) and len(report.runs) == 1 else name_of(run)


def subject(report: Report, run: Run) -> str:
    """For a sentence, with the keys that were set: `'model-int8' in float16 (fma=false)`."""
    if is_converted(report, run):
        return f"'{report.name}'{run.qualifier}"
    label = _PLAN if run.planned else run.label
    return f"'{report.name}' in {label}" if report.original else label


def opening(report: Report, run: Run) -> str:
    """The subject at the start of a sentence. A dtype's name keeps its case."""
    if run.planned and not report.original:
        return _PLAN.capitalize()
    return against(report) + subject(report, run)


def against(report: Report, lead: str = "Against") -> str:
    """Opens a sentence with the original, if there is one."""
    return f"{lead} the original '{report.original}', " * bool(report.original)
