"""`nnprec.assert_close` and `nnprec.assert_gradients_close`."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from nnprec.api.assertion import Assertion, Claim
from nnprec.config.overrides import Settings
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError, quoted, require

if TYPE_CHECKING:
    from nnprec.frontends.torch.real_run.both_passes import BothPasses, KernelRun

_NO_GRADIENT = "The kernel gives None for it. If it needs none, let only the others require one."
_UNJUDGED = (
    "The kernel reads other tensors that require a gradient, with the shapes {}. Their gradients "
    "are not judged. Pass them as inputs, or give their module itself."
)
_ONLY_IF_STRIDED = (
    "This happens only if the upstream gradient is not contiguous, as after a sum or a transpose. "
    "Follow its strides, or call .contiguous() on it."
)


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
    hint = "give what the kernel computes, as in assert_close(c, torch.matmul, a, b)"
    _require_callable(function, "function", hint)
    require("torch", "assert_close", "function")
    assertion = Assertion.of("assert_close", dtype, device, order, set)
    if failures := assertion.failures(Claim("actual", actual, function, inputs)):
        raise AssertionError("\n\n".join(failures))


@tidying_up
def assert_gradients_close(
    kernel: Callable[..., Any],
    function: Callable[..., Any],
    *inputs: object,
    dtype: object = None,
    device: object = None,
    order: str | None = None,
    set: Settings | None = None,
) -> None:
    """Runs `kernel(*inputs)` and its backward pass, and judges both as `assert_close` does.

    It judges the gradients of the inputs that require one or, if none does, of all floating-point
    inputs; and those of a module's parameters. The upstream gradient is seeded.
    """
    __tracebackhide__ = True
    hint = "as in assert_gradients_close(MyProduct.apply, torch.matmul, a, b)"
    _require_callable(kernel, "kernel", hint)
    _require_callable(function, "function", hint)
    require("torch", "assert_gradients_close", "function")
    from nnprec.frontends.torch.real_run.both_passes import BothPasses

    assertion = Assertion.of("assert_gradients_close", dtype, device, order, set)
    passes = BothPasses(kernel, function, inputs)
    run = passes.run()
    if run.unjudged:
        shapes = ", ".join(str([*shape]) for shape in dict.fromkeys(run.unjudged))
        warnings.warn(_UNJUDGED.format(shapes), stacklevel=3)
    forward = Claim("result", run.results, passes.results(), passes.tensors, may_mix=True)
    failures = assertion.failures(forward) + assertion.failures(_of_gradients(passes, run))
    if failures and (unlike := passes.unlike_parameters()):
        failures.append(f"The two modules have different values for {quoted(unlike)}.")
    if failures := failures or _strided_failures(assertion, passes, run):
        raise AssertionError("\n\n".join(failures))


def _require_callable(given: object, place: str, hint: str) -> None:
    if not callable(given) or isinstance(given, type):
        cause = f"expected a function or a module, not {type(given).__name__}"
        raise UserError(cause, place=place, hint=hint)


def _of_gradients(passes: "BothPasses", run: "KernelRun") -> Claim:
    return Claim(
        "",
        run.gradients,
        passes.gradients(run),
        [*passes.tensors, *run.upstream.values()],
        remarks=dict.fromkeys(run.absent, _NO_GRADIENT),
        may_mix=True,
        upstream=len(run.upstream),
        saving=passes.gradients(run, saves_narrow=True),
        operators=cache(passes.operators),
    )


def _strided_failures(assertion: Assertion, passes: "BothPasses", run: "KernelRun") -> list[str]:
    """Autograd hands a kernel its upstream gradient in any layout."""
    try:
        again = passes.run(strided=True)
    except AssertionError as error:
        raise AssertionError(f"{error}\n\n{_ONLY_IF_STRIDED}") from error.__cause__
    if again.has_gradients_of(run):
        return []
    failures = assertion.failures(_of_gradients(passes, again))
    return [*failures, _ONLY_IF_STRIDED] if failures else []
