"""Lowers one kernel, real or complex. Importing a file here registers its operators."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnprec.frontends.shared.registry import Operator
from nnprec.frontends.torch.kernels import Kernel
from nnprec.frontends.torch.operators import (  # noqa: F401
    backward,
    elementwise,
    fourier,
    indexing,
    linear,
    losses,
    movement,
    norms,
    recurrent,
    reductions,
    windows,
)
from nnprec.frontends.torch.operators.complex import PART_BY_PART, VALUES, part_of
from nnprec.frontends.torch.operators.registry import COMPLEX_OPERATORS, OPERATORS, registered
from nnprec.graph.tensor import Tensor
from nnprec.ops.complex import Complex


def has_lowering(overload: str) -> bool:
    return any(registered(overload, each) for each in (OPERATORS, COMPLEX_OPERATORS))


def lowered(
    kernel: Kernel, arguments: Mapping[str, Any], offered: Mapping[str, Any], on_complex: bool
) -> Sequence[Tensor | None]:
    """The function takes what it names of the `offered`. Complex results come as pairs."""
    real, own = (registered(kernel.operator, each) for each in (OPERATORS, COMPLEX_OPERATORS))
    if real and not on_complex:
        return _called(real, kernel, arguments, offered)
    if own:
        made = _called(own, kernel, arguments, offered)
    elif real and kernel.kind in PART_BY_PART:
        parts = [_called(real, kernel, _part(arguments, i), offered) for i in (False, True)]
        is_complex = all(x and x.is_complex for x in kernel.results)
        made = [*map(Complex, *parts)] if is_complex else parts[0]
    else:
        raise ValueError("it is not supported on complex numbers")
    return [y.pairs() if isinstance(y, Complex) else y for y in made]


def _part(arguments: Mapping[str, Any], imaginary: bool) -> dict[str, Any]:
    return {name: part_of(x, imaginary) if name in VALUES else x for name, x in arguments.items()}


def _called(
    operator: Operator, kernel: Kernel, arguments: Mapping[str, Any], offered: Mapping[str, Any]
) -> list[Any]:
    positional = [x for name, x in arguments.items() if name not in kernel.keywords]
    given = {each.name for each in operator.inputs[: len(positional)]}
    named = {**{name: arguments[name] for name in kernel.keywords}, **offered}
    wanted = {name: x for name, x in named.items() if name in operator.parameters.keys() - given}
    made = operator.function(*positional, **wanted)
    return [made] if isinstance(made, Tensor | Complex) else [*made]
