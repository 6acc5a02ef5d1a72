"""A handle on a node, with NumPy's operators and methods, so that layers read like NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nnprec.graph.nodes import Node, Role
from nnprec.numerics.arrays import Shape

if TYPE_CHECKING:
    from nnprec.graph.builder import Builder

Operand: TypeAlias = Union["Tensor", float, Fraction]
Axes: TypeAlias = int | Sequence[int]

# A graph has few shapes and many nodes, and NumPy is slow to work a shape out.
broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)


@lru_cache(maxsize=1024)
def _reshaped(shape: Shape, wanted: Shape) -> Shape:
    return np.broadcast_to(False, shape).reshape(wanted).shape


@dataclass(frozen=True, eq=False)
class Tensor:
    """Operands whose shapes do not fit raise ValueError, as they do in NumPy."""

    builder: Builder
    node: Node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def integer(self) -> bool:
        return self.node.integer

    @property
    def constant(self) -> bool:
        return self.node.constant

    def apply(self, op: str, *others: Operand) -> Tensor:
        """An elementwise primitive by name, such as x.apply("exp")."""
        return self.builder.elementwise(op, self, *others)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("div", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("sub", other, self)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("div", other, self)

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def __lt__(self, other: Operand) -> Tensor:
        return self.apply("less", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("less", other, self)

    def select(self, if_true: Operand, if_false: Operand) -> Tensor:
        return self.apply("select", if_true, if_false)

    def to_float(self) -> Tensor:
        """Integers that feed floating-point arithmetic are rounded like any input."""
        return self.builder.cast(self, Role.READ) if self.integer else self

    def to_integer(self) -> Tensor:
        """Rounds down."""
        if self.integer:
            return self
        return self.builder.emit("floor", (self.builder.load(self),), self.shape, integer=True)

    def reshape(self, *shape: int) -> Tensor:
        shape = _reshaped(self.shape, shape)
        return self if shape == self.shape else self.builder.move("reshape", (self,), shape)

    def with_rank(self, rank: int) -> Tensor:
        return self if rank <= self.ndim else self.reshape(*(1,) * (rank - self.ndim), *self.shape)

    def transpose(self, *axes: int) -> Tensor:
        shape = np.broadcast_to(False, self.shape).transpose(axes).shape
        axes = normalize_axis_tuple(axes, self.ndim)
        if axes == tuple(range(self.ndim)):
            return self
        return self.builder.move("transpose", (self,), shape, axes=axes)

    def moveaxis(self, source: int, destination: int) -> Tensor:
        source, destination = normalize_axis_tuple(
            (source, destination), self.ndim, allow_duplicate=True
        )
        axes = [axis for axis in range(self.ndim) if axis != source]
        return self.transpose(*axes[:destination], source, *axes[destination:])

    @property
    def mT(self) -> Tensor:
        return self.moveaxis(-1, -2)

    def broadcast_to(self, shape: Shape) -> Tensor:
        np.broadcast_to(np.broadcast_to(False, self.shape), shape)
        x = self.with_rank(len(shape))
        return x if x.shape == tuple(shape) else self.builder.move("broadcast", (x,), shape)

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> Tensor:
        slices = slices if isinstance(slices, tuple) else (slices,)
        slices += (slice(None),) * (self.ndim - len(slices))
        shape = tuple([len(range(n)[part]) for n, part in zip(self.shape, slices, strict=True)])
        return self.builder.move("slice", (self,), shape, slices=slices)

    def take(self, indices: Tensor, axis: int = 0) -> Tensor:
        """As numpy.take. Negative indices count from the end."""
        (axis,) = normalize_axis_tuple(axis, self.ndim)
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        table = self.moveaxis(axis, 0).reshape(self.shape[axis], math.prod(before + after))
        flat = indices.reshape(indices.node.size)
        place = self.builder.layers[self.builder.current].name
        rows = self.builder.move("take", (table, flat), (*flat.shape, table.shape[1]), place=place)
        picked = rows.reshape(*flat.shape, *before, *after).moveaxis(0, axis)
        return picked.reshape(*before, *indices.shape, *after)

    def windows(self, kernel: Shape, strides: Shape, dilations: Shape) -> Tensor:
        """(..., *space, channels) to (..., *positions, channels, *kernel)."""
        space = self.shape[-len(kernel) - 1 : -1]
        positions = tuple(
            (length - (size - 1) * dilation - 1) // stride + 1
            for length, size, stride, dilation in zip(
                space, kernel, strides, dilations, strict=True
            )
        )
        if min(positions) < 1:
            raise ValueError(f"a window of {list(kernel)} does not fit in {list(space)}")
        shape = (*self.shape[: -len(kernel) - 1], *positions, self.shape[-1], *kernel)
        geometry = {"kernel": kernel, "strides": strides, "dilations": dilations}
        return self.builder.move("windows", (self,), shape, **geometry)

    def sum(self, axes: Axes = -1, *, keepdims: bool = True) -> Tensor:
        return self._reduce("sum", axes, keepdims)

    def cumsum(self) -> Tensor:
        """Along the last axis."""
        return self.builder.emit(
            "cumsum", (self.builder.load(self),), self.shape, integer=self.integer
        )

    def flip(self) -> Tensor:
        """Reverses the last axis."""
        return self[*(slice(None),) * (self.ndim - 1), ::-1]

    def max(self, axes: Axes = -1, *, keepdims: bool = True) -> Tensor:
        return self._reduce("max", axes, keepdims)

    def mean(self, axes: Axes = -1, *, keepdims: bool = True) -> Tensor:
        count = math.prod(self.shape[axis] for axis in normalize_axis_tuple(axes, self.ndim))
        if count == 0:
            raise ValueError("a mean of no values")
        inverse = self.builder.scalar(Fraction(1, count), f"1/{count}")
        return self.sum(axes, keepdims=keepdims).apply("per", inverse, self.builder.literal(count))

    def _reduce(self, op: str, axes: Axes, keepdims: bool) -> Tensor:
        axes = sorted(normalize_axis_tuple(axes, self.ndim))
        others = [axis for axis in range(self.ndim) if axis not in axes]
        kept = [self.shape[axis] for axis in others]
        count = math.prod(self.shape[axis] for axis in axes)
        rows = kept or [1]  # sums run as matrix products, and a constant has no leading axis
        terms = self.builder.load(self.transpose(*others, *axes).reshape(*rows, count))
        total = self.builder.emit(op, (terms,), (*rows, 1), integer=self.integer)
        ones = [1 if axis in axes else length for axis, length in enumerate(self.shape)]
        return total.reshape(*(ones if keepdims else kept))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    (axis,) = normalize_axis_tuple(axis, first.ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ValueError(f"cannot join the shapes {[list(x.shape) for x in parts]} on axis {axis}")
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    return first if len(parts) == 1 else first.builder.move("concat", parts, shape, axis=axis)


def dot(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bare product of matrices, or stacks of them, that `Builder.operand` has prepared."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    args = [a, b]
    if bias is not None:
        if broadcast_shapes(bias.shape, shape) != shape:
            raise ValueError(f"a bias of shape {list(bias.shape)} does not fit {list(shape)}")
        args.append(a.builder.load(bias))
    args = [x.with_rank(len(shape)) for x in args]
    return a.builder.emit("dot", args, shape, integer=a.integer and b.integer)
