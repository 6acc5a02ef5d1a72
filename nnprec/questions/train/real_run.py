"""What one real step of a module shows, before any is simulated."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nnprec.engine import blas
from nnprec.engine.model import Model
from nnprec.precision.keys import Precision
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.analyze.real_run import cannot_run
from nnprec.questions.train.results import Advice
from nnprec.witness.real_runs import RealRuns


@dataclass(frozen=True)
class RealSteps:
    notes: Sequence[str] = ()  # on what could not be confirmed
    failures: dict[str, Advice] = field(default_factory=dict)  # by dtype, where PyTorch raises


def real_steps(model: Model, precisions: Sequence[Precision], setup: Setup) -> RealSteps:
    """Raises `UserError` if the traced step is not the module's."""
    with blas.single_threaded(), np.errstate(all="ignore"):
        real = RealRuns.of(setup.reference(model, precisions), simulate=False)
        failures = {}
        for precision in precisions:
            if raised := real.outcome(precision).failures:
                finding = cannot_run(raised, raised[0].module or model.name)
                failures[precision.dtype] = Advice(**vars(finding), part="forward")
        return RealSteps(real.notes(precisions), failures)
