"""Holding BLAS to one thread while any call runs, and giving the host its own settings back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController


class _SharedLimit:
    """Where the process has one setting, the first call in sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _libraries(per_thread=False).limit(limits=1)
                OpenBLASController.clear_controlling_thread()  # or no other thread could restore
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()
                OpenBLASController.clear_controlling_thread()


_SHARED_LIMIT = _SharedLimit()


@contextmanager
def single_threaded() -> Iterator[None]:
    """BLAS's own threads would change the reference's last bits, and fight ours for the cores."""
    with _SHARED_LIMIT, limit_this_thread():
        yield


def limit_this_thread() -> Any:
    return _libraries(per_thread=True).limit(limits=1)


@cache
def _libraries(per_thread: bool) -> Any:
    """MKL, and OpenBLAS built on OpenMP, have a setting for each thread."""
    found = ThreadpoolController().select(user_api="blas")
    paths = [library["filepath"] for library in found.info() if _is_local(library) == per_thread]
    return found.select(filepath=paths)


def _is_local(library: dict[str, Any]) -> bool:
    kind = library["internal_api"]
    return bool(kind == "mkl" or (kind == "openblas" and library["threading_layer"] == "openmp"))
