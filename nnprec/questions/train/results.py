"""The report of training, as plain data. Its fields are those of the JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nnprec.results import Finding, LossKind, Note

# A module's run is `too_short` if it shows no learning, but keeps up with float64.
TrainingOutcome = Literal["learns", "falls_behind", "does_not_learn", "diverges", "too_short"]
# Where in training a finding has its cause.
TrainingPart = Literal[
    "first_weights",
    "forward",
    "backward",
    "loss_scale",
    "accumulation",
    "clipping",
    "eps",
    "second_moment",
    "optimizer_state",
    "update",
    "weight_decay",
    "average",
]


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Losses over the whole training set. None once the run has diverged."""

    losses: list[float | None]  # before each epoch
    final_loss: float | None
    accuracy: float | None = None  # at the end, where the targets are classes
    diverged_in_epoch: int | None = None  # counted from 1


@dataclass(frozen=True, kw_only=True)
class TrainedLayer:
    """A layer or module with parameters, or one of those, over the steps that were sampled."""

    name: str
    type: str
    gradient_rms: float | None  # of the float64 gradient at the run's own weights
    gradient_digits: float | None
    gradient_underflow: float
    lost_updates: float
    scaled_gradient_digits: float | None = None  # with the run's `tried_loss_scale`
    values: int = 0
    lost_distance: float = 0.0  # as `lost_updates`, with each update weighted by its size
    never_moved: float = 0.0  # in any step of the run
    lost_decay: float | None = None  # the part of weight decay that changes nothing
    accumulated_digits: float | None = None  # that the sum over batches keeps of its terms' own
    average_never_moved: float | None = None
    stuck_average: float | None = None  # the part that would not follow weights a tenth away


@dataclass(frozen=True, kw_only=True)
class Advice(Finding):
    options: tuple[str, ...] = ()  # to add to the command, to try the remedy
    part: TrainingPart = "update"
    tried: str = ""  # what came of training again with the options
    cured: bool | None = None  # whether the finding was then gone
    pytorch: str = ""  # how to write the remedy for a module


@dataclass(frozen=True, kw_only=True)
class ReplicateMean:
    """`stderr` is the bootstrap's: the standard deviation over the replicates."""

    mean: float
    stderr: float


@dataclass(frozen=True, kw_only=True)
class Resampling:
    """Over the replicates that did not diverge, each evaluated on the whole original set."""

    proportions: tuple[float, ...] | None  # None: the set as it is
    replicates: int
    diverged: int
    loss: ReplicateMean | None
    accuracy: ReplicateMean | None
    recall: list[ReplicateMean | None]  # by class; empty unless the targets are classes
    mean_recall: ReplicateMean | None


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One dtype's bootstrap mean less another's, beside the larger of their standard errors."""

    dtype: str
    against: str
    proportions: tuple[float, ...] | None
    figure: Literal["loss", "accuracy"]
    difference: float
    stderr: float
    exceeds_stderr: bool


@dataclass(frozen=True, kw_only=True)
class TrainingRun(Curve):
    dtype: str
    label: str
    precision: dict[str, str | bool]
    layer_precision: dict[str, dict[str, str | bool]]  # by glob
    master_weights: str
    loss_scale: float
    outcome: TrainingOutcome
    layers: list[TrainedLayer]
    tried_loss_scale: float | None
    findings: list[Advice]  # root causes first
    bootstrap: list[Resampling] = field(default_factory=list)
    parameters: list[TrainedLayer] = field(default_factory=list)
    loss_scale_range: tuple[float, float] | None = None  # the powers of two that are safe
    skipped_steps: int | None = None  # by a dynamic loss scale, which ended at `loss_scale`


@dataclass(frozen=True, kw_only=True)
class TrainingReport:
    schema: int = 1
    name: str
    samples: int
    seed: int
    loss: LossKind
    epochs: int
    steps: int = 0
    batch_size: int
    is_module: bool = False  # whose few steps stand for a long run
    optimizer: str
    assumptions: Sequence[Note]
    constant_loss: float | None = None  # of the best answer that ignores the input
    reference: Curve  # the float64 run
    runs: list[TrainingRun]
    differences: list[Difference]
