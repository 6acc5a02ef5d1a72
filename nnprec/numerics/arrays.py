"""The arrays that hold values: their kinds, their layouts for kernels, and their extremes.

Values are float64, or double-double, or mpmath numbers in an object array. A double-double is kept
as a complex number (high part real, low part imaginary), so NumPy can move all three alike.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnprec.numerics.formats import FORMATS, Format

Array = NDArray[Any]
Shape = tuple[int, ...]

# A stack of (rows, terms) by a stack of (terms, columns), where the shorter stack repeats.
# The flag says that the two were swapped.
StackProduct = Callable[[Array, Array, bool], Array]

_LINE_BYTES = 64  # of the CPU's cache
_VECTOR = 16  # float32 values in the widest register
_FAR_BYTES = 512  # between neighbours, from which a transposing copy goes by slabs
_SLAB, _SLAB_VALUES = 32, 2**14  # a slab's fewest columns, and the values that the cache holds
_LARGE = 2**17  # values, or 1 MB in float64


def pair(high: Array | float, low: Array | float = 0.0) -> Array:
    """The double-double high + low, where low is at most half a unit in high's last place."""
    value = np.empty(np.broadcast(high, low).shape, np.complex128)
    value.real, value.imag = high, low
    return value


def aligned(
    shape: Shape, new: Callable[..., Array] = np.empty, dtype: DTypeLike = np.float64
) -> Array:
    """An array that starts on a cache line, so that no vector of a kernel straddles two."""
    size = math.prod(shape)
    if size < _LINE_BYTES:
        return new(shape, dtype)
    room = new(size + _LINE_BYTES, dtype)
    skip = -room.ctypes.data % _LINE_BYTES // room.itemsize
    return room[skip : skip + size].reshape(shape)


def contiguous(value: Array, dtype: DTypeLike = np.float64) -> Array:
    """The C-ordered, writable array that kernels take, so that each is compiled only once."""
    if value.flags.carray and value.dtype == dtype:
        return value
    if value.ndim < 2 or value.strides[-1] < _FAR_BYTES or value.size < _SLAB * value.shape[-1]:
        return np.array(value, dtype, order="C")
    # NumPy would transpose a whole row at a time, and miss the cache at every value.
    copy = np.empty(value.shape, dtype)
    slab = max(_SLAB, _SLAB_VALUES * value.shape[-1] // (value.size + 1))
    for left in range(0, value.shape[-1], slab):
        copy[..., left : left + slab] = value[..., left : left + slab]
    return copy


def is_large(value: Array) -> bool:
    """Sparing such an array a copy is worth compiling another kernel."""
    return value.size >= _LARGE


def is_large_float32(value: Array) -> bool:
    return value.dtype == np.float32 and is_large(value)


def laid_out(weights: Array) -> Array:
    """As the kernels read them, unless copying would cost more."""
    return weights if is_large_float32(weights) else contiguous(weights, weights.dtype)


def spread(x: Array, shape: Shape) -> Array:
    """Broadcast only if it must be, since such a view is read-only, and kernels would copy it."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def memory_order(value: Array, keep: int = 0) -> list[int]:
    """The axes by their strides, so that a transposed view needs no copy. `keep` stay first."""
    return [*range(keep), *sorted(range(keep, value.ndim), key=lambda x: -abs(value.strides[x]))]


def flat(value: Array, dtype: DTypeLike = np.float64) -> Array:
    return contiguous(np.asarray(value), dtype).reshape(-1)


def where(condition: Array, a: Array, b: Array) -> Array:
    """As NumPy's, whose branch is mispredicted half the time. This one masks the values' bits."""
    if condition.size < _SLAB_VALUES or a.dtype != b.dtype or a.dtype.kind != "f":
        return np.where(condition, a, b)
    first, second = (x.view(f"i{x.itemsize}") for x in (a, b))
    chosen = np.empty(np.broadcast_shapes(condition.shape, a.shape, b.shape), first.dtype)
    np.bitwise_xor(first, second, out=chosen)
    chosen *= condition
    chosen ^= second
    return chosen.view(a.dtype)


def deviation(value: Array, reference: Array) -> Array:
    """value - reference in float64, and 0 for equal infinities. Either may be a double-double."""
    error = np.subtract(value.real, reference.real, dtype=np.float64)
    if np.iscomplexobj(reference):
        error = error - reference.imag
    if np.iscomplexobj(value):
        error = error + value.imag
    if math.isnan(error.sum()):
        return np.where(value.real == reference.real, 0.0, error)
    return np.asarray(error)


def significant_bits(values: Array) -> int:
    """The most that any of the values has."""
    wide = values if values.dtype == np.float32 else np.asarray(values, np.float64)
    stored = np.finfo(wide.dtype).nmant
    used = int(np.bitwise_or.reduce(wide.view(f"i{wide.itemsize}"), axis=None)) | 1 << stored
    return stored + 2 - (used & -used).bit_length()


def squeezed(shape: Iterable[int | None]) -> list[int | None]:
    """Without the axes of length 1."""
    return [length for length in shape if length != 1]


def stacked_product(
    product: StackProduct, a: Array, b: Array, columns_wanted: int = _VECTOR
) -> Array:
    """a @ b with NumPy's broadcasting. `product` may add leading axes of its own.

    Kernels vectorise across columns, so a product with too few of them is transposed.
    """
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2], b.shape[-1]
    a, b = stacked_pair(a, b)
    if columns < columns_wanted and columns < a.shape[1]:
        result = product(b.mT, a.mT, True).mT
    else:
        result = product(a, b, False)
    return result.reshape(*result.shape[:-3], *stack, rows, columns)


def stacked_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Each with three axes. Where b is one matrix, so is a."""
    stack, (rows, terms) = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:]
    if math.prod(b.shape[:-2]) == 1:
        return a.reshape(1, math.prod(stack) * rows, terms), b.reshape(1, *b.shape[-2:])
    return _stacked(a, stack), _stacked(b, stack)


def _stacked(x: Array, stack: Shape) -> Array:
    """Weights are not copied along the leading axes, over which they only repeat."""
    own = (1,) * (len(stack) + 2 - x.ndim) + x.shape[:-2]
    leading = next((axis for axis, n in enumerate(own) if n != 1 or stack[axis] == 0), len(own))
    wanted = own[:leading] + stack[leading:]
    return np.broadcast_to(x, wanted + x.shape[-2:]).reshape(math.prod(wanted), *x.shape[-2:])


def result_shape(a: Array, b: Array) -> Shape:
    return max(len(a), len(b)) if len(a) and len(b) else 0, a.shape[1], b.shape[2]


def as_product(terms: Array) -> tuple[Array, Array]:
    """A sum over the last axis is a product with a column of ones."""
    return terms, np.ones((terms.shape[-1], 1), terms.dtype)


def extreme_in(values: Array, dtype: DTypeLike) -> float:
    """The floating-point type's largest value, if it or its negative is there, and otherwise 0.

    That is how exporters spell `finfo(dtype).min`. Types of 8 bits have none: their values are
    scaled to reach the largest.
    """
    if np.dtype(dtype).name not in FORMATS or np.dtype(dtype).itemsize < 2:
        return 0.0
    largest = FORMATS[np.dtype(dtype).name].largest
    if not values.size or -largest < values.min() <= values.max() < largest:
        return 0.0
    return largest if (values == largest).any() or (values == -largest).any() else 0.0


def with_extremes_of(format: Format, values: Array, extreme: float) -> Array:
    """`values`, with the format's own largest and lowest in the place of +extreme and -extreme."""
    if extreme <= format.largest:
        return values
    capped = np.where(values == extreme, format.largest, values)
    return np.where(values == -extreme, format.lowest, capped)
