"""`nnprec.analyze`."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nnprec.api.options import File, ModelSource, Options, output_path
from nnprec.api.task import Task
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError
from nnprec.files import write_atomically
from nnprec.frontends.job import Job
from nnprec.frontends.shared.needs import Needs
from nnprec.precision.keys import Precision
from nnprec.report.analysis import Analysis
from nnprec.report.notes import worded
from nnprec.results import Report

YAML_DTYPES = ("float32", "float64")
IMPORTED_DTYPES = ("float32", "bfloat16", "float16")


@tidying_up
def analyze(
    model: ModelSource,
    *,
    measure: bool = True,
    dump: File | None = None,
    **options: Unpack[Options],
) -> Analysis:
    """How many digits each layer keeps and loses, and why."""
    dump = output_path(dump, "--dump", ".npz")
    task = Task.load(model, options, writes=[dump], needs=Needs(IMPORTED_DTYPES))
    precisions = task.job.precisions(default_dtypes(task.job))
    if dump is not None and len(precisions) > 1:
        raise UserError("a dump holds one dtype", place="--dump", hint="choose it with --dtype")
    report = task.analyze(precisions, simulate=measure)
    if dump is not None:
        _dump(task, precisions[0], report, dump)
    return task.finish(Analysis(**worded(report)))


def default_dtypes(job: Job) -> tuple[str, ...]:
    return IMPORTED_DTYPES if job.config.imported else YAML_DTYPES


def _dump(task: Task, precision: Precision, report: Report, path: Path) -> None:
    from nnprec.questions.analyze.dump import dump_arrays

    with replace(task, reference=report.reference.kind).setup() as setup:
        arrays: dict[str, Any] = dump_arrays(task.job.model, precision, setup)
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())
