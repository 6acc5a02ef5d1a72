"""`--export NAME.c`, which `check` and `plan` share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from nnprec.api.task import Task
from nnprec.errors import UserError, listed
from nnprec.files import check_writable, reading, uninterrupted, write_atomically
from nnprec.numerics.arrays import Array
from nnprec.precision.keys import Precision
from nnprec.report.comparison import largest_error
from nnprec.report.output_errors import rounded_up
from nnprec.results import Firmware, Report, Run

if TYPE_CHECKING:
    from nnprec.firmware.routine import Routine

_HEADERS = ("stdint", "stdio")  # that the C includes
_MARK = "/* Written by nnprec. Export it again rather than edit it. */"


@dataclass(frozen=True)
class CExport:
    name: str
    paths: tuple[Path, Path, Path]  # the source, the header and the test

    @classmethod
    def at(cls, path: Path) -> Self:
        name = path.stem
        is_taken = name.lower() in _HEADERS or re.match(r"layer\d+(_|$)", name)  # by the C itself
        if is_taken or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            cause = "the file's name starts the names in C, so it must be a new identifier"
            raise UserError(
                cause, place=str(path), hint="use letters, digits and _, as in my_net.c"
            )
        return cls(name, (path, path.with_suffix(".h"), path.with_name(f"{name}_test.c")))

    def refuse_other_files(self) -> None:
        """A project may well have a motor.h of its own, which the command did not even name."""
        for path in filter(Path.is_file, self.paths):
            with reading(path) as file:
                content = file.read()
            if content and _MARK.encode() not in content:
                cause = "cannot write here: nnprec did not write this file, and it would be lost"
                raise UserError(cause, place=str(path), hint="remove it, or export another name")

    def write(self, task: Task, precision: Precision, report: Report) -> Firmware:
        """All three files, or none if one is refused."""
        from nnprec.firmware.export import c_files

        (run,) = report.runs
        routine = routine_for(replace(task, reference=report.reference.kind), precision)
        about = _about_error(run)
        texts = c_files(routine, task.job.model, self.name, _worst_input(task, run), about)
        for path in self.paths:
            check_writable(path, task.job.files)
        with uninterrupted():
            for path, text in zip(self.paths, texts, strict=True):
                write_atomically(path, f"{_MARK}\n{text}")
        return replace(routine.figures(), files=[*map(str, self.paths)])


def routine_for(task: Task, precision: Precision) -> "Routine":
    """Refuses a network that cannot be written as C."""
    with task.setup() as setup:
        from nnprec.firmware.translation import translate
        from nnprec.measure.readings import simulations_of

        reference = setup.reference(task.job.model, [precision])
        routine = translate(*simulations_of(reference, [precision]))
    if routine.flaws:
        raise routine.flaws[0]
    return routine


def _about_error(run: Run) -> str:
    worst, in_range = run.worst_case, "For readings in input.range, which is in brackets below,"
    if not worst:
        about = f"Nothing is proved. On the samples it is off by up to {largest_error(run)}."
    elif worst.proved_error is None:
        about = f"Nothing is proved. {in_range} a search found an error of {worst.error:.3g}."
    else:
        about = f"{in_range} it is proved to be off by at most {rounded_up(worst.proved_error)}."
    if names := [output.tensor for output in run.integer_outputs]:
        about += f" That leaves out the integers in {listed(names)}: a label can change near a tie."
    return about


def _worst_input(task: Task, run: Run) -> Mapping[str, Array]:
    model = task.job.model
    if run.worst_case:
        given = run.worst_case.input
        by_name = given if isinstance(given, dict) else dict.fromkeys(model.graph.inputs, given)
        return {name: np.asarray(x, float) for name, x in by_name.items()}
    if run.output.worst_sample is None:
        return {}
    evaluation = run.output.worst_sample // model.graph.rows
    feed = model.feed(range(evaluation, evaluation + 1))
    return {name: feed[index] for name, index in model.graph.inputs.items()}
