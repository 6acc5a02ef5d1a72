"""Memory management. The command line tunes its own process; a call from Python only tidies up.

The settings hold for a whole process, and glibc's cannot be undone. A host that lives long would
pay in memory for what one command gains in time.
"""

import atexit
import ctypes
import gc
import os
import platform
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX, _ARENA_MAX = -1, -2, -4, -8
_MB = 2**20
_KEEPING = {_TRIM_THRESHOLD: 1024 * _MB, _TOP_PAD: 64 * _MB}
_KEEPING[_MMAP_MAX] = 0  # a large array would otherwise get new pages each time
_KEEPING[_ARENA_MAX] = 1  # so that each thread can use what another has freed
_WORTH_COLLECTING = 32 * _MB  # a full collection takes 0.2 s once PyTorch is imported

_in_own_process = False
_tidy_size: int | None = None  # the process's least size since it was last tidied


def tune_own_process() -> None:
    global _in_own_process
    _in_own_process = True
    gc.set_threshold(500_000)  # collect seldom: imports make many objects and no garbage
    atexit.register(gc.freeze)  # collecting numba's objects on the way out takes 0.3 s
    # A stage's arrays are freed all at once. glibc would hand their pages back, and the next stage
    # would fault them in again, which takes a quarter of the time. A user's own settings stay.
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if _has_glibc() and not tuned:
        for parameter, value in _KEEPING.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def tidying_up(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hands back the memory of a call that has made its host grow.

    A trace leaves weights in reference cycles, PyTorch's own among them. Python's collector goes by
    the number of objects and not by their size, so it would let gigabytes of them pile up.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        __tracebackhide__ = True
        if _in_own_process:
            return function(*arguments, **options)
        _tidy()  # after a call that raised, whose traceback held its frames until now
        result = function(*arguments, **options)
        _tidy()
        return result

    return call


def _tidy() -> None:
    global _tidy_size
    size = _resident_bytes()
    if _tidy_size is None or size < _tidy_size:
        _tidy_size = size
    elif size > _tidy_size + _WORTH_COLLECTING and gc.isenabled():
        gc.collect()
        if _has_glibc():  # freed pages would otherwise count as in use, and hide the next garbage
            ctypes.CDLL(None).malloc_trim(0)
        _tidy_size = _resident_bytes()


def _resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
