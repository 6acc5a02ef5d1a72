"""How kernels are compiled: strict IEEE arithmetic, no lock held, cached between runs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.extending import intrinsic

from nnprec.numerics.kernel_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
_NEON = binding.get_process_triple().startswith(("aarch64", "arm64"))
VECTOR_BYTES = 64 if _AVX512 else 16 if _NEON else 32
VECTOR_REGISTERS = 32 if _AVX512 or _NEON else 16

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Function, **options: Any) -> Function:
    """A loop that Python calls. It may not allocate: the caller passes in the room it needs."""
    compiled = numba.njit(function, **{"nogil": True, **_OPTIONS, **options})
    with suppress(RuntimeError):  # no folder is writable, as in a read-only container
        # With NUMBA_CPU_NAME set, hosts with different vectors would otherwise share an entry.
        compiled._cache = KernelCache(function, target=(VECTOR_BYTES, VECTOR_REGISTERS))
    return cast(Function, compiled)


def statistic(function: Function) -> Function:
    """A kernel whose sums may be reordered, because no simulated bit depends on them."""
    return kernel(function, fastmath={"reassoc", "contract"})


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
