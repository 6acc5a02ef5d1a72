"""Holds a kernel's tensors against its function: in which dtype, and with which excuses."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnprec.api.options import settings, several
from nnprec.api.task import Task, with_device
from nnprec.config.document import from_option
from nnprec.config.overrides import Settings, after_set
from nnprec.config.precision import PrecisionConfig
from nnprec.data.stored import exact_type
from nnprec.errors import DtypeError, UserError
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FORMATS
from nnprec.precision.keys import DECLARED, Precision
from nnprec.precision.modes import CPU, CUDA, mode_of
from nnprec.report.verification import explanation, mismatch_message

if TYPE_CHECKING:
    from nnprec.engine.model import Model
    from nnprec.frontends.torch.tracing.one_call import TracedCall
    from nnprec.questions.verify.kernel import KernelCheck, Mismatch


@dataclass(frozen=True)
class Claim:
    """That `actual` is `function(*inputs)`."""

    name: str  # what the messages call `actual`. With none, its tensors go by their keys
    actual: object
    function: Callable[..., Any]
    inputs: Sequence[Any]
    remarks: Mapping[str, str] = field(default_factory=dict)  # on a tensor, should it fail
    may_mix: bool = False  # the inputs, all tensors, may keep types that differ
    # The rest are for gradients.
    upstream: int = 0  # how many of the last inputs are upstream gradients
    saving: Callable[..., Any] | None = None  # the function, with its saved values in the dtype
    operators: Callable[[], Container[str]] | None = None  # of PyTorch's, that the kernel runs

    def spelt(self, key: str) -> str:
        """`output.0` is `actual[0]`, and `scores` is `actual['scores']`."""
        keys = [] if key == "output" else key.removeprefix("output.").split(".")
        path = "".join(f"[{x if x.isdecimal() else repr(x)}]" for x in keys)
        return self.name + path if self.name else key


@dataclass(frozen=True)
class Assertion:
    name: str
    dtype: object
    keys: Sequence[Settings]

    @classmethod
    def of(
        cls, name: str, dtype: object, device: object, order: str | None, set: Settings | None
    ) -> "Assertion":
        keys = [settings(set), with_device(None if order is None else {"order": order}, device)]
        return cls(name, dtype, keys)

    def failures(self, claim: Claim) -> list[str]:
        """Tensors of the wrong number or shape raise AssertionError at once.

        Where the types differ, a tensor fails only if it does so both ways: with the inputs as
        they are, and with all of them in its own type.
        """
        trial = _Trial(self, claim)
        mixed = trial.failures_in_own_types()
        if mixed == {}:
            return []
        try:
            found = dict(trial.failures(self.dtype))
        except UserError:  # the function may need its inputs' types to differ
            if mixed is None:
                raise
            found = mixed
        return [message for name, message in (mixed or found).items() if name in found]

    def precision(self, dtype: object, *more: Settings) -> Precision:
        block = PrecisionConfig.model_validate(from_option("dtype", "dtype", several(dtype)))
        for each in (*self.keys, *more):
            block = after_set(block, each, self.name)
        if len(block.dtype or ()) != 1:
            raise UserError("a kernel's result comes from one dtype", place="dtype")
        (precision,) = block.precisions([])
        Task.refuse_exact([precision], self.name)
        return precision


class _Reading(NamedTuple):
    """The function in one precision."""

    call: "TracedCall"
    precision: Precision
    check: "KernelCheck"


class _Trial:
    def __init__(self, assertion: Assertion, claim: Claim) -> None:
        from nnprec.frontends.torch.tracing.one_call import arrays_in

        self._assertion, self._claim = assertion, claim
        self._arrays = arrays_in(claim.actual, claim.name)
        for x in self._arrays.values():
            exact_type(x.dtype, claim.name)  # refuses what is not real numbers
        self._types = {name: x.dtype for name, x in self._arrays.items()}

    def failures_in_own_types(self) -> dict[str, str] | None:
        """With the inputs as they are, if types differ and the function then gives the kernel's.

        So a float32 loss, or a float32 weight's gradient, may come from 16-bit steps.
        """
        from nnprec.frontends.shared.dtypes import is_float

        claim, floats = self._claim, {n: x.name for n, x in self._types.items() if is_float(x)}
        if self._assertion.dtype is not None or not claim.may_mix:
            return None
        given = {str(x.dtype).removeprefix("torch.") for x in claim.inputs if x.is_floating_point()}
        if len(given.union(floats.values())) > 1:
            with suppress(UserError):
                call = self._traced(claim.function, self._assertion.precision(DECLARED))
                types = {theirs: call.types[ours] for ours, theirs in self._paired(call).items()}
                if floats.items() <= types.items():
                    return dict(self.failures(DECLARED))
        return None

    def failures(self, dtype: object) -> Iterator[tuple[str, str]]:
        """Each message, after the name of what it is about."""
        own, arrays = self._own_types(), self._arrays
        for chosen in dict.fromkeys(own.values()) if dtype is None else [dtype]:
            precision = self._assertion.precision(chosen)
            call = self._traced(self._claim.function, precision)
            names = self._paired(call)
            due = {ours: x for ours, x in names.items() if dtype is not None or own[x] == chosen}
            given = {ours: arrays[x] for ours, x in due.items() if arrays[x].size}
            if not given:
                continue
            reading = self._reading(call, precision)
            if dtype is None:
                reading = self._widened_if_need_be(reading, str(chosen), given)
            mismatches = self._mismatches(reading, given)
            for ours, mismatch in mismatches.items():
                name = self._claim.spelt(due[ours])
                message = mismatch_message(name, call.name, reading.precision.label, mismatch)
                remark = self._claim.remarks.get(name) or (dtype is None and _narrower(given[ours]))
                yield name, f"{message}\n{remark}" if remark else message
            if devices := reading.check.explained_by(given, mismatches):
                yield f"the devices of {[*given]}", explanation(devices, 'device="{}"')

    def _own_types(self) -> dict[str, str]:
        """Indices come from the coarsest values."""
        from nnprec.frontends.shared.dtypes import is_float

        floats = sorted(filter(is_float, self._types.values()), key=lambda each: each.itemsize)
        if not floats:
            hint = "integers have no rounding error: compare them with torch.equal"
            raise UserError("there is no floating-point tensor", place=self._claim.name, hint=hint)
        return {name: str(x if is_float(x) else floats[0]) for name, x in self._types.items()}

    def _paired(self, call: "TracedCall") -> dict[str, str]:
        """The kernel's name for each of the function's results."""
        from nnprec.frontends.torch.tracing.one_call import paired

        claim, arrays, shapes = self._claim, self._arrays, call.shapes
        if len(shapes) != len(arrays):
            has = f"{claim.name} has {len(arrays)} tensor(s)"
            raise AssertionError(f"{has}, where {call.name} gives {len(shapes)}.")
        names = paired([*shapes], {name: name for name in arrays})
        for ours, name in names.items():
            if arrays[name].shape != shapes[ours]:
                has = f"{claim.spelt(name)} has the shape {list(arrays[name].shape)}"
                raise AssertionError(f"{has}, where {call.name} gives {list(shapes[ours])}.")
        return names

    def _traced(self, function: Callable[..., Any], precision: Precision) -> "TracedCall":
        from nnprec.frontends.torch.tracing.one_call import TracedCall

        claim, mode = self._claim, mode_of(precision.keys)
        try:
            return TracedCall(function, claim.inputs, mode, self._types, claim.upstream)
        except DtypeError as error:
            error.hint = None  # a kernel has only the one dtype
            raise

    def _reading(
        self, call: "TracedCall", precision: Precision, model: "Model | None" = None
    ) -> _Reading:
        from nnprec.questions.verify.kernel import KernelCheck
        from nnprec.questions.verify.wide_sums import with_wide_sums

        model = model or _model(call, self._assertion.dtype and precision.dtype)
        tensors = self._claim.actual, *self._claim.inputs
        if "device" not in precision.keys and not any(getattr(x, "is_cuda", 0) for x in tensors):
            model = with_wide_sums(model, CUDA)
        return _Reading(call, precision, KernelCheck.of(model, precision))

    def _widened_if_need_be(
        self, narrow: _Reading, dtype: str, given: Mapping[str, Array]
    ) -> _Reading:
        """A kernel whose inputs or steps do not fit its result's type cannot have used that."""
        if np.dtype(dtype).itemsize >= 4 or not narrow.check.is_hopeless(given):
            return narrow
        precision = self._assertion.precision("float32")
        wide = self._reading(self._traced(self._claim.function, precision), precision)
        has_narrow = any(str(getattr(x, "dtype", "")).endswith(dtype) for x in self._claim.inputs)
        if not (has_narrow and wide.check.mismatches(given)):
            return wide
        is_vacuous = narrow.check.is_ruined(given) and not narrow.check.mismatches(given)
        return wide if is_vacuous else narrow

    def _mismatches(self, reading: _Reading, given: Mapping[str, Array]) -> dict[str, "Mismatch"]:
        _, precision, check = reading
        found = check.mismatches(given)
        if found and self._claim.saving:
            saving = self._reading(self._traced(self._claim.saving, precision), precision)
            found = check.relaxed_by(saving.check, given, found)
        if found and "device" not in precision.keys:
            excused = check.excused_by(self._on_cpu(reading).check, given, found)
            found = {name: x for name, x in found.items() if name not in excused}
        return found

    def _on_cpu(self, reading: _Reading) -> _Reading:
        """PyTorch's CPU kernels are correct too, though some round their scalars or sums."""
        from nnprec.questions.verify.wide_sums import with_wide_sums, with_wide_totals

        call, usual, _ = reading
        precision = self._assertion.precision(usual.dtype, {"device": CPU})
        if mode_of(precision.keys) != mode_of(usual.keys):
            call = self._traced(self._claim.function, precision)
        model = _model(call, self._assertion.dtype and precision.dtype)
        if self._claim.operators is None:
            return self._reading(call, precision, with_wide_totals(model))
        own = self._claim.operators()
        model = with_wide_totals(with_wide_sums(model, CPU, but=own), but=own)
        return self._reading(call, precision, model)


def _model(call: "TracedCall", dtype: object) -> "Model":
    """A matrix unit takes the inputs in their own types, unless `dtype` names another."""
    from nnprec.precision.sums import with_given_formats

    model = call.model()
    types = {name: x.name for name, x in call.input_types.items()}
    formats = {name: FORMATS[x] for name, x in types.items() if x in FORMATS and dtype in (None, x)}
    return replace(model, graph=with_given_formats(model.graph, formats))


@np.errstate(all="ignore")
def _narrower(values: Array) -> str:
    """A hint, for a result that was computed in 16 bits and then widened."""
    wide = values.dtype.kind == "f" and values.itemsize > 2 and (values != np.rint(values)).any()
    for name in ("bfloat16", "float16"):
        if wide and (values.astype(name) == values).all():
            return f"All its values fit {name}. If the kernel computes in that, give it as dtype."
    return ""
