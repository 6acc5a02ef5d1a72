"""What may cure each trouble of training: in words, as options to try, and in PyTorch."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from nnprec.config.train import TrainConfig
from nnprec.diagnose.loss_scale import ScaleRange
from nnprec.diagnose.remedies.settings import Setting
from nnprec.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from nnprec.precision.keys import AUTOCAST

_OWN_OPTIONS = ("master_weights", "loss_scale", "learning_rate")  # which win over --train


@dataclass(frozen=True)
class Adjustment:
    """To a run. It is tried by way of the text that is printed, so pasting that gives the same."""

    train: tuple[str, str] | None = None  # a key of `train:`, and its value
    setting: str | None = None  # a value of --set
    dtype: str | None = None

    def __str__(self) -> str:
        if self.train:
            key, value = self.train
            own = key in _OWN_OPTIONS
            return f"--{key.replace('_', '-')} {value}" if own else f"--train {key}={value}"
        return f"--set {shlex.quote(self.setting)}" if self.setting else f"--dtype {self.dtype}"

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        if not self.train:
            return config
        key, value = self.train
        if key in _OWN_OPTIONS:
            return config.with_options(**{key: value})
        return config.with_key(str(self), key, value)


@dataclass(frozen=True)
class Cure:
    words: str
    adjustment: Adjustment | None = None
    pytorch: str = ""
    is_tried: bool = False  # already, and the words say how it went


def _wider(format: Format) -> str:
    return (FLOAT64 if format.holds(FLOAT32) else FLOAT32).name


def wider_master(words: str, format: Format) -> Cure:
    """`words` has a place for the option."""
    wider = _wider(format)
    change = Adjustment(("master_weights", wider))
    pytorch = (
        f"give the optimiser {wider} copies of the parameters, and their gradients in {wider}; "
        "copy them back after each step"
    )
    if wider == FLOAT32.name:
        pytorch += ". Leaving the module in float32 under torch.autocast has that effect too"
    return Cure(words.format(change), change, pytorch)


def wider_sum(format: Format) -> Cure:
    wider = _wider(format)
    change = Adjustment(("gradient_dtype", wider))
    pytorch = (
        f"after each backward(), add p.grad to a {wider} total and set it to None. Across ranks, "
        f"reduce in {wider}, as with MixedPrecisionPolicy(reduce_dtype=torch.{wider})"
    )
    return Cure(f"Add the gradients up in a wider format, with {change}", change, pytorch)


def wider_average(format: Format) -> Cure:
    wider = _wider(format)
    change = Adjustment(("ema.dtype", wider))
    pytorch = (
        f"start from p.detach().to(torch.{wider}, copy=True), and update with "
        f"average.lerp_(p.to(torch.{wider}), 1 - decay)"
    )
    return Cure(f"Keep the average in a wider format, with {change}", change, pytorch)


def with_scale(words: str, scale: float) -> Cure:
    text = f"{scale:.0f}" if scale >= 1 else repr(scale)
    change = Adjustment(("loss_scale", text))
    pytorch = (
        f"call (loss * {text}).backward(), and divide each gradient by it in float32. "
        "With float32 parameters, torch.amp.GradScaler finds such a scale by itself"
    )
    return Cure(words.format(change), change, "leave the loss unscaled" if scale == 1 else pytorch)


def safest_scale(safe: ScaleRange) -> float:
    """The power of two in the middle, but not under 1 without need."""
    low, high = safe
    return min(max(2.0 ** round(math.log2(low * high) / 2), 1.0), high)


def lower_rate(words: str, rate: float) -> Cure:
    change = Adjustment(("learning_rate", f"{rate:g}"))
    return Cure(
        words.format(change),
        change,
        f"give the optimiser lr={rate:g}, and lower its groups' rates by the same factor",
    )


def with_setting(words: str, setting: Setting, pytorch: str = "") -> Cure:
    change = Adjustment(setting=str(setting))
    return Cure(words.format(change), change, pytorch)


def with_dtype(words: str, dtype: str) -> Cure:
    change = Adjustment(dtype=dtype)
    pytorch = f"module.to(torch.{dtype})"
    if dtype in AUTOCAST:
        pytorch = f"give torch.autocast dtype=torch.{AUTOCAST[dtype]}"
    return Cure(words.format(change), change, pytorch)


def in_float32(module: str) -> Cure:
    pytorch = (
        f"keep the module '{module}' in float32, call it on float32 inputs with autocast disabled, "
        "and cast its result back"
    )
    return with_setting("Run it in float32, with {}", Setting("dtype", "float32", module), pytorch)


def more_range(dtype: str) -> Iterator[Cure]:
    """For a module: the same way of running it, in bfloat16."""
    if AUTOCAST.get(dtype, dtype) == FLOAT16.name:
        roomy = f"autocast-{BFLOAT16.name}" if dtype in AUTOCAST else BFLOAT16.name
        yield with_dtype("Use a format with more range, with {}", roomy)
