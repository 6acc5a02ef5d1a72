"""The report, as plain data. Its fields are those of the JSON; None is a figure not computed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MOST_LISTED_FEATURES = 4096
MOST_TABLED_FEATURES = 64  # of an output, that have a typical and a mean error each
NOT_IN_JSON = {"exclude": True}  # the metadata of a field that only the wording reads

Source = Literal[
    "noise",
    "input",
    "weights",
    "storage",
    "operands",
    "compute",
    "accumulate",
    "result",
    "codes",
    "cache",
]
Omission = Literal["masked", "padding", "improbable", "infinite"]  # why a value is left out
Breakdown = Literal["range", "decision", "under_a_digit"]  # where first order ends
# Of logits or an embedding, from best to worst. "degraded" is a loss that the samples share.
Health = Literal["works", "degraded", "ruined"]
# Why an output's digits say nothing. A gradient's terms may cancel exactly, as those of a bias
# before a batch norm do. A random projection is near zero by chance, and is nobody's loss.
Exemption = Literal["zero", "projection"]
# The model's own, that of a language model's text, `train.loss`, or a seeded projection.
LossKind = Literal["own", "text", "mse", "cross_entropy", "projection"]
Obstacle = Literal["noise", "range", "arithmetic", "effort"]  # why no converter's bits were found
Severity = Literal["error", "warning", "info"]
Code = Literal[
    "overflow",
    "underflow",
    "invalid",
    "constant_out_of_range",
    "cancellation",
    "stagnation",
    "saturation",
    "wraparound",
    "decision_flip",
    "amplification",
    "low_headroom",
    "feature_lost",
    "input_error",
    "conversion",
    "coarse_weights",
    "outlier_channels",
    "cannot_run",
    "kernel_differs",
    "model_mismatch",
    "vanishing_gradient",
    "exploding_gradient",
    "biased_gradient",
    "lost_updates",
    "lost_decay",
    "stuck_average",
]


@dataclass(frozen=True, kw_only=True)
class Magnitudes:
    """The reference's nonzero magnitudes in a layer, beside the limits of its storage format."""

    low: float  # 1st percentile of the result, in the first samples
    median: float
    high: float  # the largest in the result, over all samples
    format_smallest: float
    format_smallest_normal: float
    format_largest: float


@dataclass(frozen=True, kw_only=True)
class LayerResult:
    name: str
    type: str
    module: str = ""  # the user's dotted module name, where the model has one
    moves_only: bool = False  # pure data movement
    backward: bool = False  # its results are gradients
    line: str = field(default="", metadata=NOT_IN_JSON)  # of the user's code, as FILE:NUMBER
    storage: str = ""
    digits: float | None = None
    digits_interval: tuple[float, float] | None = None
    digits_stderr: float | None = None
    worst_sample_digits: float | None = None
    max_abs_error: float | None = None
    rms_error: float | None = None
    mean_error: float | None = None  # the bias: simulated less reference
    lost_digits: float | None = None
    added_lost_digits: float | None = None  # lost_digits less that of the layer's worst input
    predicted_digits: float | None = None
    predicted_interval: tuple[float, float] | None = None  # for 95% of measurements
    beyond_first_order: Breakdown | None = None  # why there is no prediction
    noise_gain: float | None = None  # predicted
    measured_noise_gain: float | None = None
    error_share: float | None = None
    nonfinite_samples: int | None = None
    left_out: dict[Omission, int] = field(default_factory=dict)  # values, over all samples
    magnitudes: Magnitudes | None = None
    proved_range: tuple[float, float] | None = None  # before its rounding, in all of `input.range`


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """For numpy.allclose(actual, reference, atol=atol, rtol=rtol)."""

    atol: float
    rtol: float


@dataclass(frozen=True, kw_only=True)
class LostFeature:
    """A feature that keeps a digit fewer than its output."""

    name: str
    digits: float


@dataclass(frozen=True, kw_only=True)
class Band:
    """A run of positions in a causal language model's context, counted from 0."""

    first: int
    last: int
    tokens: int  # there, in all the samples, without padding
    kl_divergence: float | None


@dataclass(frozen=True, kw_only=True)
class OutputResult(LayerResult):
    """`name` is the layer's; `tensor` is what the model calls this output."""

    tensor: str = ""
    worst_sample: int | None = None  # counted from 0
    worst_feature_digits: float | None = None
    lost_feature: LostFeature | None = None  # the worst
    spread: float | None = None  # the reference's standard deviation from sample to sample
    feature_max_abs_errors: list[float] | None = None  # along the last axis, unless that is long
    feature_rms_errors: list[float] | None = None  # likewise, if it is short
    feature_mean_errors: list[float] | None = None
    worst_error: float | None = None  # that a search of `input.range` found
    proved_error: float | None = None  # that no input there exceeds; infinite if nothing is proved
    feature_worst_errors: list[float] | None = None
    feature_proved_errors: list[float] | None = None
    classifies: bool = False  # it is known to pick a class, so its agreement means something
    agreement: float | None = None
    agreement_interval: tuple[float, float] | None = None
    agreement_stderr: float | None = None
    tolerance: Tolerance | None = None
    kl_divergence: float | None = None  # of logits, in nats
    kl_divergence_interval: tuple[float, float] | None = None
    perplexity: float | None = None  # of a causal language model
    reference_perplexity: float | None = None
    perplexity_ratio: float | None = None
    logprob_error: float | None = None  # the mean |change| in the next token's log-probability
    kl_by_position: list[Band] | None = None
    cosine: float | None = None  # of an embedding or a gradient: the least
    gain: float | None = None  # of a gradient, along the reference: 1 if its error has no bias
    underflow: float | None = None  # the part of a gradient's nonzero values that became 0
    exempt: Exemption | None = None  # from every limit, though it must still be finite
    health: Health | None = None


@dataclass(frozen=True, kw_only=True)
class IntegerOutput:
    name: str  # of the layer
    tensor: str
    agreement: float  # the part of its values that equal the reference's
    digits: float | None = None  # of a quantity, such as pixels; labels and indices have none
    max_abs_error: float | None = None  # likewise, and less the one level that a cast may tip


@dataclass(frozen=True, kw_only=True)
class SourceShare:
    layer: str
    source: Source
    share: float


@dataclass(frozen=True, kw_only=True)
class TensorFault:
    """How a tensor departs from the original's, other than by rounding."""

    kind: Literal[
        "permuted", "transposed", "shifted", "scaled", "swapped", "not_finite", "missing", "differs"
    ]
    axis: Literal["rows", "columns"] | None = None  # that are permuted; a row gives one output
    by: float | None = None  # the shift or the factor
    other: str | None = None  # the tensor whose values it holds


@dataclass(frozen=True, kw_only=True)
class TensorResult:
    """A checkpoint's tensor, beside the original's."""

    name: str  # in the file, or in the original if it is missing
    parameter: str  # in the module
    type: str
    values: int
    bytes: int  # with its scales
    bits: float  # for each value
    layers: list[str]  # that use it
    error: float  # relative, in root mean square
    fault: TensorFault | None = None  # None if its loss is ordinary for its type
    share: float | None = None  # of the outputs' error, which for logits is their KL divergence


@dataclass(frozen=True, kw_only=True)
class ChangedSetting:
    """One in which a checkpoint differs from its original. A rotary scaling has no one value."""

    name: str
    value: float | None
    original: float | None


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A remedy that was run: the values to give `--set`, and the output digits that they gave."""

    settings: tuple[str, ...]
    loss_scale: float | None = None  # the value to give `--train loss_scale=`, if it took another
    digits: float


@dataclass(frozen=True, kw_only=True)
class BudgetRemedy(Trial):
    """Settings with which a run that missed its budget was measured to meet all of it."""

    advice: str  # what they do, in words
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Harm:
    """The worst that a finding does to the outputs."""

    part: Literal["output", "sample", "feature", "labels"]
    digits: float | None  # that the part keeps; labels have none
    health: Health | None = None  # where only logits or embeddings are harmed
    outputs: Sequence[str] = field(default=(), metadata=NOT_IN_JSON)  # of a training step, by layer


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: Code
    severity: Severity
    layer: str
    message: str
    remedy: str
    trial: Trial | None = None
    harm: Harm | None = None
    blamed: list[str] = field(default_factory=list)  # layers whose widening was seen to cure it
    risks_gradients: bool = field(default=False, metadata=NOT_IN_JSON)  # though harmless forward


@dataclass(frozen=True, kw_only=True)
class InputLimit:
    """What the input's declared error leaves, whatever the arithmetic."""

    digits_in: float
    digits_out: float
    share: float  # its part of this run's error variance
    arithmetic_bits: int | None  # of significand, with which rounding would cost 0.05 digits


@dataclass(frozen=True)
class Limit:
    """One term of a budget."""

    key: str  # of `budget:`, or "max_drop" or "max_bits"
    value: float | tuple[float, ...]
    glob: str | None = None  # of the layers that it holds; None for every output
    baseline: str | None = None  # the name of the file that a drop counts from


@dataclass(frozen=True, kw_only=True)
class ConverterBits:
    """The fewest with which a run was measured to meet its budget. Lists are by input feature."""

    budget: list[Limit]
    shared: int | None = None  # one width for every feature
    by_feature: list[int] | None = None  # they suffice together; None if there are too many
    obstacle: Obstacle | None = None
    declared: list[int] | None = None
    ranges: list[tuple[float, float]] | None = None
    spans_samples: bool = False  # the ranges do, since no converter is declared


@dataclass(frozen=True, kw_only=True)
class RealRun:
    """The user's own module, run in the dtype or in a recipe's storage type."""

    device: str
    samples: int
    digits: float | None = None  # of the worst output
    simulated_digits: float | None = None  # on the same samples
    error: str | None = None  # that it raised, as it would on any device
    place: str | None = None  # the user's line that did


@dataclass(frozen=True, kw_only=True)
class WorstCase:
    """Over all the outputs, and all the inputs in `input.range`."""

    error: float  # the largest that a search found
    input: list[Any] | dict[str, Any]  # that gave it: one sample, or one for each input
    proved_error: float | None
    reason: str | None = None  # why nothing is proved
    overflowing: list[str] = field(default_factory=list)  # layers whose formats may be too short
    overflows_inside: bool = field(default=False, metadata=NOT_IN_JSON)  # before the first's result
    without_noise: bool = False  # the input's Gaussian noise was left out
    features: Sequence[str] = field(default=(), metadata=NOT_IN_JSON)


@dataclass(frozen=True, kw_only=True)
class Run:
    dtype: str
    label: str  # the dtype, with any other keys that were set
    qualifier: str = field(default="", metadata=NOT_IN_JSON)  # the label's words for those keys
    on_cpu: bool = field(default=False, metadata=NOT_IN_JSON)  # `device` is set to cpu
    planned: bool = False  # a mix that `plan` chose, of which `dtype` is only the commonest
    varied: dict[str, Any] = field(default_factory=dict)  # the values that `--vary` gave its keys
    precision: dict[str, str | bool]
    layer_precision: dict[str, dict[str, str | bool]] = field(default_factory=dict)  # by glob
    scaled: bool = False  # some products take scaled formats, such as int8
    format_digits: float
    start_digits: float = 0.0  # from which losses count
    # What one rounding to the coarsest format leaves, or the input's own error if that is less.
    ordinary_digits: float = 0.0
    bytes: int
    weight_bytes: int = 0
    cache_bytes: float | None = None  # for each token, if `kv_cache` is set
    input_shares: list[float] | None = None  # by feature, for one input after another
    input_features: list[str] | None = None  # their names, unless they only have numbers
    input_digits: list[float] | None = None  # that each keeps after its declared error
    input_rms_errors: list[float] | None = None
    input_limit: InputLimit | None = None
    converter_bits: ConverterBits | None = None  # from `analyze`, given a budget
    layers: list[LayerResult]
    output: OutputResult  # the worst of `outputs`
    outputs: list[OutputResult]
    integer_outputs: list[IntegerOutput] = field(default_factory=list)
    loss_scale_range: tuple[float, float] | None = None  # the powers of two that are safe
    real_run: RealRun | None = None
    worst_case: WorstCase | None = None
    sources: list[SourceShare]  # largest first; none if the error cannot be attributed
    tensors: list[TensorResult] = field(default_factory=list)  # of a checkpoint, given its original
    findings: list[Finding]  # root causes first
    remedy: BudgetRemedy | None = None  # from `check`, if the run misses and one was found


@dataclass(frozen=True, kw_only=True)
class Firmware:
    """What the C for a network in fixed point needs."""

    flash_bytes: int  # of its constants, without the code
    ram_bytes: int  # of its buffers, its input and its output
    widest_bits: int  # of any product or partial sum
    files: list[str] = field(default_factory=list)  # that were written


@dataclass(frozen=True, kw_only=True)
class FanInRule:
    variance_gain: float | None  # None past float64's range
    lost_digits: float


@dataclass(frozen=True, kw_only=True)
class ReferenceCheck:
    kind: str
    verified_digits: float  # at the outputs
    exact_digits: float = 0.0  # what a layer with no error is given, where that is more
    method: str = ""  # how mpmath checked it, as a phrase


@dataclass(frozen=True, kw_only=True)
class Violation:
    dtype: str
    layer: str
    rule: str  # the criterion or, where that is none of the user's limits, its cause's code
    criterion: str = ""  # what was missed: a `budget:` key, "max_drop", or a rule of the verdict
    value: float | None
    limit: float | None
    blame: str | None  # the layer to look at
    message: str  # the criterion, the figure and the limit in words, and then any cause
    statement: str = ""  # that without the cause, if it has one


@dataclass(frozen=True)
class InputOrigin:
    """Where samples came from. Baselines hold `how` and `what`, so neither may be reworded."""

    how: Literal["read from", "drawn from", "drawn as", "all set to"]
    what: str
    input: str | None = None  # if each of several has its own origin
    part: tuple[int, int] | None = None  # the samples taken and those held, if some were left

    @property
    def is_drawn(self) -> bool:
        return self.how in ("drawn from", "drawn as")


@dataclass(frozen=True)
class WeightsOrigin:
    source: str | None  # None if they were drawn
    unused: tuple[str, ...] = ()  # its tensors that no layer takes


@dataclass(frozen=True)
class QuantizeNote:
    """Values that lie on the grid of `input.quantize` already, or else outside its range."""

    features: tuple[str, ...]  # none if it goes for all
    input: str | None  # if several take the error
    clipped: float | None = None  # the part of the values; None for those on the grid


# An assumption is a sentence. One that code must recognise has a type, and is worded in report/.
Note = str | InputOrigin | WeightsOrigin | QuantizeNote


@dataclass(frozen=True, kw_only=True)
class TrainingStep:
    """What was differentiated. Each figure of a gradient is over whole batches."""

    loss: LossKind
    batch_size: int
    loss_scale: float = 1.0  # the gradients are those of the loss times this
    dynamic: bool = False  # that is where a dynamic scale settles


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: int = 1
    name: str = ""
    samples: int = 0
    seed: int = 0
    fingerprint: str = ""  # of the samples
    input_error: str = ""  # the fingerprint of their declared `noise` and `quantize`, if any
    input_origins: list[InputOrigin] = field(default_factory=list)  # the assumptions word them
    assumptions: Sequence[Note] = ()
    shortcuts: list[str] = field(default_factory=list)  # where the budget of effort bit
    quantised: bool = False  # the file is, so its weights count as exact
    original: str | None = None  # the name of the model that gave the reference, if another did
    changed_settings: list[ChangedSetting] = field(default_factory=list)  # from that original's
    step: TrainingStep | None = None  # with --gradients
    fan_in_rule: FanInRule | None
    reference: ReferenceCheck
    runs: list[Run]
