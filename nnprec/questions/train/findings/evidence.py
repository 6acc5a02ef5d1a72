"""What the findings of training start from, and what they give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnprec.diagnose.loss_scale import ScaleRange
from nnprec.numerics.formats import Format
from nnprec.precision.keys import Precision
from nnprec.questions.train.loop import TakenStep
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import TrainingProblem
from nnprec.questions.train.remedies import Cure
from nnprec.questions.train.results import TrainingOutcome, TrainingPart
from nnprec.questions.train.stats import TrainingStats
from nnprec.questions.train.tallies import LayerStats
from nnprec.results import Code, Severity

_EXPLOSION = 100.0  # a gradient has exploded at this many times the first step's


@dataclass(frozen=True)
class Trouble:
    """A finding, before its cures have been tried."""

    code: Code
    part: TrainingPart
    severity: Severity
    layer: str
    message: str
    cures: Sequence[Cure]  # the mildest first


@dataclass(frozen=True)
class ScaleTrial:
    """The same run again, with another loss scale."""

    scale: float
    digits: dict[str, float]  # of each layer's gradient
    final_loss: float | None


@dataclass(frozen=True)
class Evidence:
    """Of one finished run."""

    stats: TrainingStats
    last: TakenStep
    outcome: TrainingOutcome
    behind: bool  # whether it falls behind float64, even if the outcome is a worse one
    reference_outcome: TrainingOutcome
    scale_range: ScaleRange | None = None
    trial: ScaleTrial | None = None

    @property
    def problem(self) -> TrainingProblem:
        return self.stats.problem

    @property
    def objective(self) -> Objective:
        return self.stats.objective

    @property
    def precision(self) -> Precision:
        assert self.objective.precision
        return self.objective.precision

    @property
    def exploded(self) -> bool:
        sizes = self.stats.sizes
        return self.outcome == "diverges" and not max(sizes) <= _EXPLOSION * sizes[0]

    @property
    def severity(self) -> Severity:
        """Of a trouble that matters only if the run as a whole suffers."""
        return "error" if self.behind or self.outcome == "diverges" else "warning"

    def layers(self) -> Iterator[tuple[str, str, LayerStats]]:
        """Each with the name of its first parameter, which stands for its formats."""
        first = {layer: name for name, layer in reversed(self.problem.layer_of.items())}
        return ((layer, first[layer], stats) for layer, stats in self.stats.layers.items())

    def master(self, parameter: str) -> Format:
        return self.objective.master[parameter].format
