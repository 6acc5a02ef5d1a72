"""Complex tensors, as a real and an imaginary part. In the graph the two lie along a last axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from nnprec.graph.tensor import Operand, Tensor
from nnprec.numerics.arrays import Shape
from nnprec.ops.elementwise import atan2, hypot
from nnprec.ops.indexing import along, stack


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def from_pairs(cls, x: Tensor) -> Complex:
        return cls(*(along(x, -1, slice(i, i + 1)).reshape(*x.shape[:-1]) for i in (0, 1)))

    @classmethod
    def of(cls, x: Complex | Tensor) -> Complex:
        if isinstance(x, Complex):
            return x
        return cls(x.to_float(), x.builder.literal(0.0).broadcast_to(x.shape))

    @classmethod
    def polar(cls, size: Tensor, angle: Tensor) -> Complex:
        return cls(size * angle.apply("cos"), size * angle.apply("sin"))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def pairs(self) -> Tensor:
        return stack([self.real, self.imag], -1)

    def each(self, change: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(change(self.real), change(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __abs__(self) -> Tensor:
        return hypot(self.real, self.imag)

    def angle(self) -> Tensor:
        return atan2(self.imag, self.real)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Both are first scaled by the divisor's larger part, so that no square overflows."""
        scale = abs(other.real).apply("maximum", abs(other.imag))
        unit = other.each(lambda x: x / scale)
        size = unit.real * other.real + unit.imag * other.imag
        return (self * unit.conjugate()).each(lambda x: x / size)

    def exp(self) -> Complex:
        return Complex.polar(self.real.apply("exp"), self.imag)

    def log(self) -> Complex:
        return Complex(abs(self).apply("log"), self.angle())

    def power(self, exponent: float) -> Complex:
        return Complex.polar(abs(self).apply("pow", exponent), self.angle() * exponent)


Number = Complex | Operand | complex


def parts(x: Number) -> tuple[Operand | None, Operand | None]:
    """The real and the imaginary one, or None for one that is known to be 0."""
    if isinstance(x, Complex):
        return x.real, x.imag
    if isinstance(x, Tensor):
        return x.to_float(), None
    return (None if x.imag and not x.real else float(x.real)), float(x.imag) or None


def multilinear(function: Callable[..., Tensor], operands: Sequence[Number]) -> Complex:
    """A function that is linear in each operand, such as a product, from its real form.

    A term with k imaginary parts has the factor i^k.
    """
    totals: dict[int, Tensor] = {}
    for choice in product((0, 1), repeat=len(operands)):
        factors = [parts(x)[i] for x, i in zip(operands, choice, strict=True)]
        if any(x is None for x in factors):
            continue
        negative, part = divmod(sum(choice) % 4, 2)
        term = -function(*factors) if negative else function(*factors)
        totals[part] = totals[part] + term if part in totals else term
    some = next(iter(totals.values()))
    zeros = some.builder.literal(0.0).broadcast_to(some.shape)
    return Complex(totals.get(0, zeros), totals.get(1, zeros))
