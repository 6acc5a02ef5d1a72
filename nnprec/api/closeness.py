"""`nnprec.assert_close`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nnprec.api.options import settings, several
from nnprec.api.task import Task, with_device
from nnprec.config.document import from_option
from nnprec.config.overrides import Settings, after_set
from nnprec.config.precision import PrecisionConfig
from nnprec.data.stored import exact_type
from nnprec.engine.heap import tidying_up
from nnprec.errors import DtypeError, UserError, require
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FORMATS
from nnprec.precision.keys import Precision
from nnprec.precision.modes import CUDA, mode_of
from nnprec.report.verification import explanation, mismatch_message

if TYPE_CHECKING:
    from nnprec.engine.model import Model
    from nnprec.frontends.torch.tracing.one_call import TracedCall

_ON_CPU = {"device": "cpu"}


@tidying_up
def assert_close(
    actual: object,
    function: Callable[..., Any],
    *inputs: object,
    dtype: object = None,
    device: object = None,
    order: str | None = None,
    set: Settings | None = None,
) -> None:
    """Raises AssertionError unless `actual` is `function(*inputs)`, but for ordinary rounding.

    `dtype` is the one that the kernel computes in: by default, that of each tensor in `actual`.
    `device` names the GPU, such as "h100", whose matrix unit added the kernel's dot products.
    `order` is the precision key, such as "sequential" for an fp8 kernel that never promotes.
    `set` has any other precision keys, such as "compute=tf32" for approximate functions.
    """
    __tracebackhide__ = True
    if not callable(function) or isinstance(function, type):
        cause = f"expected a function or a module, not {type(function).__name__}"
        hint = "give what the kernel computes, as in assert_close(c, torch.matmul, a, b)"
        raise UserError(cause, place="function", hint=hint)
    require("torch", "assert_close", "function")
    keys = [settings(set), with_device(None if order is None else {"order": order}, device)]
    if failures := [*_failures(actual, function, inputs, dtype, keys)]:
        raise AssertionError("\n\n".join(failures))


def _failures(
    actual: object,
    function: Callable[..., Any],
    inputs: Sequence[object],
    dtype: object,
    keys: Sequence[Settings],
) -> Iterator[str]:
    from nnprec.frontends.shared.dtypes import is_float
    from nnprec.frontends.torch.tracing.one_call import TracedCall, arrays_in, paired
    from nnprec.questions.verify.kernel import KernelCheck

    arrays = arrays_in(actual, "actual")
    for x in arrays.values():
        exact_type(x.dtype, "actual")  # refuses what is not real numbers
    types = {name: x.dtype for name, x in arrays.items()}
    floats = sorted(filter(is_float, types.values()), key=lambda each: each.itemsize)
    if not floats:
        hint = "integers have no rounding error: compare them with torch.equal"
        raise UserError("there is no floating-point tensor", place="actual", hint=hint)
    # Indices come from the coarsest values.
    own = {name: str(x if is_float(x) else floats[0]) for name, x in types.items()}

    def traced(dtype: object, *more: Settings) -> tuple[TracedCall, Precision]:
        precision = _precision(dtype, [*keys, *more])
        try:
            return TracedCall(function, inputs, mode_of(precision.keys), types), precision
        except DtypeError as error:
            error.hint = None  # a kernel has only the one dtype
            raise

    def checking(call: TracedCall, precision: Precision) -> KernelCheck:
        model = _model(call, dtype and precision.dtype)
        on_gpu = any(getattr(x, "is_cuda", False) for x in (actual, *inputs))
        careful = not on_gpu and "device" not in precision.keys
        return KernelCheck.of(_with_wide_sums(model) if careful else model, precision)

    for chosen in dict.fromkeys(own.values()) if dtype is None else [dtype]:
        call, precision = traced(chosen)
        names = paired([*call.shapes], {name: name for name in arrays})
        if misfit := _misfit(call, names, arrays):
            yield misfit
            return
        due = {ours: x for ours, x in names.items() if dtype is not None or own[x] == chosen}
        given = {ours: arrays[x] for ours, x in due.items() if arrays[x].size}
        if not given:
            continue
        check = checking(call, precision)
        if dtype is None and np.dtype(str(chosen)).itemsize < 4 and check.is_hopeless(given):
            # A kernel whose inputs or steps do not fit its result's type cannot have used that.
            wide_call, wide = traced("float32")
            wide_check = checking(wide_call, wide)
            narrow_inputs = any(str(getattr(x, "dtype", "")).endswith(str(chosen)) for x in inputs)
            failed_wide = narrow_inputs and wide_check.mismatches(given)
            if not failed_wide or (check.is_ruined(given) and not check.mismatches(given)):
                call, precision, check = wide_call, wide, wide_check
        mismatches = check.mismatches(given)
        if mismatches and "device" not in precision.keys:
            # PyTorch's CPU kernels are correct too, though some round their scalars or sums.
            on_cpu = _precision(precision.dtype, [*keys, _ON_CPU])
            same_trace = mode_of(on_cpu.keys) == mode_of(precision.keys)
            cpu_call = call if same_trace else traced(precision.dtype, _ON_CPU)[0]
            excused = check.excused_by(checking(cpu_call, on_cpu), given, mismatches)
            mismatches = {name: x for name, x in mismatches.items() if name not in excused}
        for ours, mismatch in mismatches.items():
            message = mismatch_message(_spelt(due[ours]), call.name, precision.label, mismatch)
            yield message + (_narrower(given[ours]) if dtype is None else "")
        if devices := check.explained_by(given, mismatches):
            yield explanation(devices, 'device="{}"')


def _model(call: "TracedCall", dtype: object) -> "Model":
    """A matrix unit takes the inputs in their own types, unless `dtype` names another."""
    from nnprec.precision.sums import with_given_formats

    model = call.model()
    types = {name: x.name for name, x in call.input_types.items()}
    formats = {name: FORMATS[x] for name, x in types.items() if x in FORMATS and dtype in (None, x)}
    return replace(model, graph=with_given_formats(model.graph, formats))


def _with_wide_sums(model: "Model") -> "Model":
    """PyTorch's CUDA kernels keep a few sums in 16 bits, which excuses no kernel elsewhere."""
    layers = (
        replace(x, kernels={name: k for name, k in x.kernels.items() if name != CUDA or not k.sums})
        for x in model.graph.layers
    )
    return replace(model, graph=replace(model.graph, layers=tuple(layers)))


def _precision(dtype: object, keys: Sequence[Settings]) -> Precision:
    block = PrecisionConfig.model_validate(from_option("dtype", "dtype", several(dtype)))
    for each in keys:
        block = after_set(block, each, "assert_close")
    if len(block.dtype or ()) != 1:
        raise UserError("a kernel's result comes from one dtype", place="dtype")
    (precision,) = block.precisions([])
    Task.refuse_exact([precision], "assert_close")
    return precision


def _misfit(
    call: "TracedCall", names: Mapping[str, str], arrays: Mapping[str, Array]
) -> str | None:
    outputs = call.shapes
    if len(outputs) != len(arrays):
        return f"actual has {len(arrays)} tensor(s), where {call.name} gives {len(outputs)}."
    for ours, name in names.items():
        shape, wanted = arrays[name].shape, outputs[ours]
        if shape != wanted:
            gives = f"{call.name} gives {list(wanted)}"
            return f"{_spelt(name)} has the shape {list(shape)}, where {gives}."
    return None


def _spelt(name: str) -> str:
    """`output.0` is `actual[0]`, and `scores` is `actual['scores']`."""
    keys = [] if name == "output" else name.removeprefix("output.").split(".")
    return "actual" + "".join(f"[{key if key.isdecimal() else repr(key)}]" for key in keys)


@np.errstate(all="ignore")
def _narrower(values: Array) -> str:
    """A hint, for a result that was computed in 16 bits and then widened."""
    wide = values.dtype.kind == "f" and values.itemsize > 2 and (values != np.rint(values)).any()
    for name in ("bfloat16", "float16"):
        if wide and (values.astype(name) == values).all():
            return f"\nAll its values fit {name}. If the kernel computes in that, give it as dtype."
    return ""
