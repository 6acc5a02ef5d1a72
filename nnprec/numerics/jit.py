"""How kernels are compiled: strict IEEE arithmetic, no lock held, cached between runs.

The cache is numba's, made safe: whatever is wrong with it costs only a compile.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
_NEON = binding.get_process_triple().startswith(("aarch64", "arm64"))
VECTOR_BYTES = 64 if _AVX512 else 16 if _NEON else 32
VECTOR_REGISTERS = 32 if _AVX512 or _NEON else 16

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class KernelCache(FunctionCache):  # type: ignore[misc]
    """`target` is whatever else the machine code depends on, which numba cannot see."""

    def __init__(self, function: Any, target: object) -> None:
        super().__init__(function)
        self._target = target
        stamp = (self._impl.locator.get_source_stamp(), _inlined_sources())
        self._cache_file = _SealedFiles(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), self._target

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Without loading numba's compiler first, which takes 0.2 s. Kernels need no runtime."""
        return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # as on a full disk
            super().save_overload(signature, compiled)


class _SealedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Code runs only if it is whole, and was compiled for this key from these sources.

    numba writes its index first. After a failed write, or a race between two processes, the index
    can name a file that holds another kernel.
    """

    def save(self, key: Any, compiled: Any) -> None:
        code = dumps(compiled)
        super().save(key, (code, self._seal(key, code)))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            code, seal = super().load(key)
            if seal == self._seal(key, code):
                return pickle.loads(code)
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}

    def _seal(self, key: Any, code: bytes) -> bytes:
        return sha256(repr((numba.__version__, self._source_stamp, key)).encode() + code).digest()


@cache
def _inlined_sources() -> bytes:
    """numba watches only a kernel's own file, but kernels inline from all of this folder."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return sha256(b"".join(source.read_bytes() for source in sources)).digest()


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
