"""Keeping freed memory while a call runs, where the C library is glibc.

A large model frees a stage's arrays all at once. glibc would hand their pages back, and the next
stage would fault them in again, which takes a quarter of the whole time.
"""

import ctypes
import os
import platform
from collections.abc import Callable

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MEGABYTE = 2**20
_KEEPING = {_TRIM_THRESHOLD: 1024 * _MEGABYTE, _TOP_PAD: 64 * _MEGABYTE}
# What glibc itself arrives at, once it has freed one large array.
_USUAL = {
    _TRIM_THRESHOLD: 64 * _MEGABYTE,
    _TOP_PAD: _MEGABYTE // 8,
    _MMAP_THRESHOLD: 32 * _MEGABYTE,
}


def keep_freed_memory() -> Callable[[], None]:
    """Returns the function that ends it. A user's own settings are left alone."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return lambda: None
    library = ctypes.CDLL(None)

    def apply(settings: dict[int, int]) -> None:
        for parameter, value in settings.items():
            library.mallopt(parameter, value)

    apply(_USUAL | _KEEPING)
    return lambda: apply(_USUAL)
