"""The layer types and their keys. Axes count as in PyTorch: 0 is the batch, and -1 the last."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    TypeAdapter,
    model_validator,
)

from nnprec.config.document import Block, place_of
from nnprec.config.foreign import KEY_SPELLINGS, Meaning, meaning_of
from nnprec.config.input import ByFeature, DistributionKeys
from nnprec.config.section import (
    Count,
    Counts,
    Magnitude,
    Name,
    Names,
    Number,
    Numbers,
    Positive,
    Section,
    Word,
    numbers,
    one_or_more,
    shown,
    spelled,
)
from nnprec.errors import UserError, nearest
from nnprec.graph.nodes import Lookup
from nnprec.limits import MAX_AXES, MAX_VALUES_PER_SAMPLE
from nnprec.numerics.arrays import Shape


def _layer(given: Any) -> "LayerConfig":
    """Picks the class by `type`, so that a mistake is explained for that type alone."""
    if isinstance(given, LayerConfig):
        return given
    place = place_of(given)
    keys = given if isinstance(given, Mapping) else {"type": given}
    key = next((key for key in keys if spelled(key) == "type"), "type")
    if not isinstance(written := keys.get(key), str):
        hint = "write a layer as `relu` or as `{type: dense, units: 8}`"
        raise UserError("a layer needs a `type`", place=place, hint=hint)
    if (meaning := meaning_of(written, keys, TYPES)) is None:
        hint = nearest(written, TYPES) or f"the types are {', '.join(TYPES)}"
        raise UserError(f"unknown layer type {shown(written)}", place=place_of(written), hint=hint)
    layer = TYPES[meaning.type].model_validate(Block({**keys, key: meaning.type}).at(place))
    unset = {k: x for k, x in meaning.defaults.items() if k not in layer.model_fields_set}
    layer = layer.model_copy(update=unset)
    layer._written = written, meaning
    return layer


def _activation(given: Any) -> "LayerConfig | None":
    if given is None or spelled(str(given)) in ("none", "linear", "identity"):
        return None
    layer, hint = _layer(given), "write it as a layer of its own"
    if not isinstance(layer, Activation):
        raise UserError(f"'{layer.type}' is not an activation", hint=hint)
    if own := layer.model_fields_set & {"name", "inputs", "activation"}:
        raise UserError(f"an `activation` has no `{min(own)}`", hint=hint)
    return layer


def _padding(given: Any) -> Any:
    word = spelled(given) if isinstance(given, str) else ""
    if word.isalpha() and word not in ("same", "valid"):
        raise ValueError("a number, a list, same or valid")
    return 0 if word == "valid" else word if word == "same" else given


def _bias(given: Any) -> Any:
    return (
        numbers(given)
        if isinstance(given, list | np.ndarray)
        else TypeAdapter(bool).validate_python(given)
    )


Axis = Annotated[int, Field(ge=-MAX_AXES, le=MAX_AXES)]
Axes = Annotated[tuple[Axis, ...], Field(min_length=1), one_or_more(int)]
Pad = Annotated[int, Field(ge=0, le=MAX_VALUES_PER_SAMPLE)]
Padding = Annotated[
    Annotated[tuple[Pad, ...], one_or_more(int)] | Literal["same"],
    BeforeValidator(_padding, json_schema_input_type=int | list[int] | Literal["same", "valid"]),
]
Variant = Word[Literal["stable", "naive"]]


class Init(DistributionKeys):
    """How a layer's weights are drawn."""

    type: Word[Literal["lecun", "xavier", "he", "sign", "normal", "uniform"]] = Field(
        description="lecun, xavier, he, sign, normal or uniform"
    )
    mean: Number = Field(0.0, description="Of a normal distribution.")
    std: Magnitude = Field(1.0, description="Standard deviation of a normal distribution.")
    low: Number = Field(0.0, description="Lower end of a uniform distribution.")
    high: Number = Field(1.0, description="Upper end of a uniform distribution.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.low > self.high:
            raise self.mistake("low", f"`low` ({self.low:g}) is above `high` ({self.high:g})")
        return self


class LayerConfig(Section):
    shorthand = "type"
    arity: ClassVar[tuple[int, int | None]] = (1, 1)  # fewest and most inputs

    type: str
    name: Name | None = Field(None, description="Default: the type and a number.")
    inputs: Names | None = Field(None, description="Earlier layers. Default: the one before.")
    activation: Annotated["Activation | None", BeforeValidator(_activation)] = Field(
        None, description="Short for a following layer named NAME.TYPE."
    )

    _written: tuple[str, Meaning] = PrivateAttr(("", Meaning("")))

    def check_axes(self, shape: Shape) -> None:
        """Refuses samples on which the type, as it was written, means something else."""
        written, meaning = self._written
        if meaning.axes not in (None, len(shape)) and "axis" not in self.model_fields_set:
            cause = f"{shown(written)} is not {self.type} on samples of shape {list(shape)}"
            raise self.mistake(None, cause, meaning.otherwise)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        cls.spellings = {
            other: key for key in cls.model_fields for other in KEY_SPELLINGS.get(key, "").split()
        }


class Plain(LayerConfig):
    """An activation with no keys of its own."""

    type: Literal["relu", "identity"]


class Tabulable(LayerConfig):
    """An activation that firmware may read from a table."""

    variant: Word[Literal["stable", "naive", "table"]] = "stable"
    entries: Annotated[int, Field(ge=2, le=2**24)] = Field(1024, description="Of the table.")
    range: Number | tuple[Number, Number] | None = Field(
        None, description="The table's [low, high], or R for [-R, R]. Default: 4 for tanh, else 8."
    )

    @property
    def lookup(self) -> Lookup | None:
        ends = (4.0 if self.type == "tanh" else 8.0) if self.range is None else self.range
        low, high = ends if isinstance(ends, tuple) else (-ends, ends)
        return Lookup(self.entries, low, high) if self.variant == "table" else None

    @model_validator(mode="after")
    def _fits_table(self) -> Self:
        if (table := self.lookup) is None:
            if stray := self.model_fields_set & {"entries", "range"}:
                key = min(stray)
                raise self.mistake(key, f"only a table has `{key}`", "add `variant: table`")
        elif not table.step > 0:
            raise self.mistake("range", "the table's range is empty")
        elif not math.isclose(first := table.low / table.step, round(first), abs_tol=1e-9):
            cause = f"the table's range must start at a multiple of its step, {table.step:g}"
            raise self.mistake("range" if self.range else "entries", cause)
        return self


TableVariant = Annotated[
    Word[Literal["stable", "table"]], Field(description="table reads a lookup table.")
]


class Smooth(Tabulable):
    type: Literal["sigmoid", "tanh", "gelu_tanh", "silu"]
    variant: TableVariant = "stable"


class Collapse(LayerConfig):
    """Leaves a sample with one axis."""

    type: Literal["flatten", "global_avg_pool", "global_max_pool"]


class LeakyRelu(LayerConfig):
    type: Literal["leaky_relu"]
    slope: Number = Field(0.01, description="The slope below zero.")


class Elu(Tabulable):
    type: Literal["elu"]
    variant: TableVariant = "stable"
    alpha: Number = Field(1.0, description="Minus the limit far below zero.")


class Gelu(Tabulable):
    type: Literal["gelu"]
    variant: TableVariant = "stable"
    approximate: Word[Literal["none", "tanh"]] = Field("none", description="tanh is gelu_tanh.")


class Softplus(Tabulable):
    type: Literal["softplus"]
    variant: Word[Literal["stable", "naive", "table"]] = Field(
        "stable", description="naive is log(1 + exp(x)) as written, and table reads a table."
    )


class Softmax(LayerConfig):
    type: Literal["softmax", "log_softmax", "logsumexp"]
    variant: Variant = Field("stable", description="naive does not subtract the largest value.")
    axis: Axis = Field(-1, description="The axis to sum over.")


class Weighted(LayerConfig):
    init: Init | None = Field(None, description="How weights are drawn, without a weights file.")


class Linear(Weighted):
    """Weights that multiply the input's features."""

    in_features: Count | None = Field(None, description="Checked against the input, if given.")


class Dense(Linear):
    type: Literal["dense"]
    units: Count = Field(description="the number of outputs")
    weight: Numbers | None = Field(None, description="The weights themselves, as [out, in].")
    bias: Annotated[
        bool | Numbers, PlainValidator(_bias, json_schema_input_type=bool | list[float])
    ] = Field(True, description="Whether the layer has bias units, or the biases themselves.")


class Conv(Linear):
    type: Literal["conv1d", "conv2d"]
    channels: Count = Field(description="the number of output channels")
    kernel: Counts = Field(description="the window's size: one number, or one per axis")
    stride: Counts = Field((1,), description="The step between windows.")
    padding: Padding = Field((0,), description="Zeros on each side, or same, or valid.")
    dilation: Counts = Field((1,), description="The step within a window.")
    groups: Count = Field(1, description="Separate groups of channels.")
    bias: bool = Field(True, description="Whether each output channel has a bias.")


class Attention(Linear):
    """Multi-head attention. Inputs: one; or queries and keys; or queries, keys and values."""

    arity = (1, 3)

    type: Literal["attention"]
    heads: Count = Field(1, description="The number of heads.")
    causal: bool = Field(False, description="Whether a position sees no later ones.")
    bias: bool = Field(True, description="Whether the projections have biases.")


class Embedding(Weighted):
    type: Literal["embedding"]
    vocabulary: Count = Field(description="the number of rows in the table")
    width: Count = Field(description="the length of each row")


class Pool(LayerConfig):
    type: Literal["max_pool", "avg_pool"]
    kernel: Counts = Field(description="the window's size: one number, or one per axis")
    stride: Counts | None = Field(None, description="Default: the kernel.")
    padding: Padding = Field((0,), description="Padding on each side, or same, or valid.")


class Norm(LayerConfig):
    eps: Magnitude = Field(1e-5, description="Added to the variance.")
    affine: bool = Field(True, description="Whether there is a learned scale and shift.")


class BatchNorm(Norm):
    """At inference, with running statistics for each channel (axis 1)."""

    type: Literal["batch_norm"]
    in_features: Count | None = Field(None, description="Checked against the input, if given.")


class RmsNorm(Norm):
    type: Literal["rms_norm"]
    eps: Magnitude = Field(1e-6, description="Added to the mean square.")
    normalized_shape: Counts | None = Field(None, description="Default: the last axis.")


class LayerNorm(Norm):
    type: Literal["layer_norm"]
    bias: bool = Field(True, description="Whether an affine norm has a shift.")
    variant: Word[Literal["two_pass", "one_pass"]] = Field(
        "two_pass", description="one_pass takes the variance as mean(x^2) - mean(x)^2."
    )
    normalized_shape: Counts | None = Field(None, description="Default: the last axis.")


class Standardize(LayerConfig):
    """(x - mean) / std for each feature (axis 1), with fixed statistics."""

    type: Literal["standardize"]
    mean: ByFeature[Number] | None = Field(None, description="Default: from the weights file.")
    std: ByFeature[Positive] | None = Field(None, description="Default: from the weights file.")


class L2Normalize(LayerConfig):
    type: Literal["l2_normalize"]
    eps: Magnitude = Field(1e-12, description="The least norm to divide by.")
    axis: Axis = Field(-1, description="The axis to normalise.")


class AddOrMul(LayerConfig):
    arity = (1, None)

    type: Literal["add", "mul"]
    constant: Numbers | None = Field(None, description="One more operand: a number or a list.")


class Concat(LayerConfig):
    arity = (2, None)

    type: Literal["concat"]
    axis: Axis = Field(-1, description="The axis to join on.")


class Mean(LayerConfig):
    type: Literal["mean"]
    axis: Axes = Field((-1,), description="The axis or axes to average over.")
    keepdims: bool = Field(False, description="Whether those axes stay, with length 1.")


class Reshape(LayerConfig):
    type: Literal["reshape"]
    shape: Annotated[
        tuple[Annotated[int, Field(ge=-1, le=MAX_VALUES_PER_SAMPLE)], ...],
        Field(min_length=1, max_length=MAX_AXES),
        one_or_more(int),
    ] = Field(description="one sample's new shape, where -1 takes what is left")


class Transpose(LayerConfig):
    type: Literal["transpose"]
    axis: tuple[Axis, Axis] = Field((-2, -1), description="The two axes to swap.")


class Dropout(LayerConfig):
    """The identity, as at inference."""

    type: Literal["dropout"]
    rate: Annotated[float, Field(ge=0, le=1)] = Field(0.5, description="Has no effect.")


class Repeat(LayerConfig):
    """Copies of a block, each with its own weights, named NAME.0.LAYER, NAME.1.LAYER and so on."""

    type: Literal["repeat"]
    times: Count = Field(description="the number of copies")
    layers: "Layers" = Field(description="the block's layers")


Activation = Plain | Smooth | LeakyRelu | Elu | Gelu | Softplus | Softmax
AnyLayer = (
    Activation | Dense | Conv | Attention | Embedding | Pool | BatchNorm | RmsNorm | LayerNorm
    | Standardize | L2Normalize | AddOrMul | Concat | Mean | Reshape | Transpose | Collapse
    | Dropout | Repeat
)  # fmt: skip
Layers = Annotated[tuple[Annotated[AnyLayer, BeforeValidator(_layer)], ...], Field(min_length=1)]

TYPES: dict[str, type[LayerConfig]] = {
    name: kind
    for kind in get_args(AnyLayer)
    for name in get_args(kind.model_fields["type"].annotation)
}
