"""How kernels are compiled: strict IEEE arithmetic, no lock held, cached between runs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A loop that Python calls."""
    try:
        return cast(Function, numba.njit(function, cache=True, nogil=True, **_OPTIONS))
    except RuntimeError:  # no folder is writable, as in a read-only container
        return cast(Function, numba.njit(function, nogil=True, **_OPTIONS))


def inline(function: Function) -> Function:
    """A few operations that only kernels call."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(function, **options))


def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return numba.float64(numba.float64, numba.float64, numba.float64), generate


def _bits(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(64))

    return numba.int64(numba.float64), generate


def _from_bits(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.DoubleType())

    return numba.float64(numba.int64), generate


fma: Callable[[float, float, float], float] = intrinsic(_fma)
bits: Callable[[float], int] = intrinsic(_bits)
from_bits: Callable[[int], float] = intrinsic(_from_bits)
