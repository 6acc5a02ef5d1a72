"""numba's cache of compiled kernels, made safe: whatever is wrong with it costs only a compile."""

import pickle
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps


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
