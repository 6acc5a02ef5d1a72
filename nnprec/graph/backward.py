"""Reverse-mode differentiation. The backward pass is more nodes, so any arithmetic can run it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from nnprec.graph.builder import Builder
from nnprec.graph.flow import downstream
from nnprec.graph.nodes import Role
from nnprec.graph.primitives import Kind
from nnprec.graph.tensor import Tensor, dot
from nnprec.numerics.arrays import Shape


def backward(
    builder: Builder,
    seeds: Mapping[int, Tensor],
    wanted: Collection[int],
    steps_of: dict[int, range] | None = None,
) -> dict[int, Tensor]:
    """Gradients of the `wanted` nodes, given those of the seeds. Nodes with none are left out.

    Each step belongs to the layer that it differentiates, and so takes that layer's precision.
    `steps_of` gets the new nodes that differentiate each old one.
    """
    forward, current = builder.nodes[min(wanted, default=0) : max(seeds) + 1], builder.current
    reaches = downstream(forward, wanted)
    gradients = dict(seeds)
    for node in reversed(forward):
        if node.index not in gradients:
            continue
        builder.current, first = node.layer, len(builder.nodes)
        for position, arg in enumerate(node.args):
            if arg not in reaches or builder.nodes[arg].integer:
                continue
            part = _pull(builder.tensor(node.index), gradients[node.index], position)
            if part is not None:
                part = _sum_to(part, builder.nodes[arg].shape)
                gradients[arg] = gradients[arg] + part if arg in gradients else part
        if steps_of is not None:
            steps_of[node.index] = range(first, len(builder.nodes))
    builder.current = current
    return {index: gradients[index] for index in wanted if index in gradients}


def pull_back(
    function: Callable[..., Tensor], operands: Sequence[Tensor], gradient: Tensor
) -> list[Tensor]:
    """The operands' gradients, given that of the function's result, within the current layer."""
    builder = gradient.builder
    # Each gets a node of its own, since one operand may be another, or be made from it.
    own = [builder.move("reshape", (x,), x.shape) for x in operands]
    y = function(*own)
    seeds = {y.node.index: builder.load(gradient).reshape(*y.shape)}
    found = backward(builder, seeds, [x.node.index for x in own])
    return [found.get(x.node.index) or _zeros(builder, x.shape) for x in own]


def adjoint(function: Callable[[Tensor], Tensor], shape: Shape, gradient: Tensor) -> Tensor:
    """The transpose of a linear function of a tensor of this shape, applied to the gradient."""
    return pull_back(function, [_zeros(gradient.builder, shape)], gradient)[0]


def _zeros(builder: Builder, shape: Shape) -> Tensor:
    return builder.literal(0.0).broadcast_to(shape)


def _pull(y: Tensor, gradient: Tensor, position: int) -> Tensor | None:
    """The gradient of one operand, before its broadcast axes are summed."""
    builder, op, attrs = y.builder, y.node.op, y.node.attrs
    args = [builder.tensor(arg) for arg in y.node.args]
    x, primitive = args[position], y.node.primitive
    if primitive.kind is Kind.IDENTITY:
        return gradient if y.node.role != Role.READ else builder.cast(gradient, Role.RESULT)
    if primitive.elementwise:
        partial = primitive.slopes[position]
        if partial is None or isinstance(partial, float):
            return None if partial is None else gradient if partial > 0 else -gradient
        # As in PyTorch, a zero on either side of a branch stays zero, where 0 x inf would be NaN.
        slope: Tensor = partial(builder.elementwise, y, *args)
        if primitive.kind is Kind.CHOICE and slope.integer:
            return slope.select(gradient, 0.0)
        if op == "sqrt":  # the norm of a zero vector, under the maximum with an epsilon
            slope = gradient.apply("equal", 0.0).select(0.0, slope)
        return gradient.apply("mul", slope)
    match op:
        case "dot" if position == 0:
            return dot(builder.operand(gradient, -1), args[1].mT)
        case "dot" if position == 1:
            if math.prod(x.shape[:-2]) == 1 and x.ndim > 2:
                # A shared matrix has one long sum, as in real kernels, not a product per stack.
                rows, terms = (part.reshape(-1, part.shape[-1]) for part in (args[0], gradient))
                return dot(rows.mT, builder.operand(terms, -2)).reshape(*x.shape)
            return dot(args[0].mT, builder.operand(gradient, -2))
        case "dot" | "broadcast":
            return gradient
        case "sum":
            return gradient.broadcast_to(x.shape)
        case "cumsum":
            return gradient.flip().cumsum().flip()
        case "max":
            winners = x.apply("equal", y)
            return gradient * (winners / winners.sum())
        case "reshape":
            return gradient.reshape(*x.shape)
        case "transpose":
            return gradient.transpose(*map(attrs["axes"].index, range(x.ndim)))
        case "concat":
            axis = attrs["axis"]
            start = sum(part.shape[axis] for part in args[:position])
            return gradient[*(slice(None),) * axis, slice(start, start + x.shape[axis])]
    geometry = {key: value for key, value in attrs.items() if key != "rank"}
    return builder.move(primitive.adjoint, (gradient, *args[1:]), x.shape, **geometry)


def _sum_to(gradient: Tensor, shape: Shape) -> Tensor:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(padded) if length != gradient.shape[axis]]
    return (gradient.sum(axes) if axes else gradient).reshape(*shape)
