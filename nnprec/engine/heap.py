"""Two costs of managing memory, which a call on a large model avoids while it runs."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_MB = 2**20
_KEEPING = {_TRIM_THRESHOLD: 1024 * _MB, _TOP_PAD: 64 * _MB, _MMAP_THRESHOLD: 32 * _MB}
# What glibc itself arrives at, once it has freed one large array.
_USUAL = {_TRIM_THRESHOLD: 64 * _MB, _TOP_PAD: _MB // 8}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """A stage's arrays are freed all at once. glibc would hand their pages back, and the next stage
    would fault them in again, which takes a quarter of the time. A user's own settings stay.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set(_KEEPING)
    try:
        yield
    finally:
        _set(_USUAL)


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """Each full collection would otherwise walk all of PyTorch's objects, and the graph's."""
    if gc.get_freeze_count():  # the host has its own use for this
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _set(settings: dict[int, int]) -> None:
    for parameter, value in settings.items():
        ctypes.CDLL(None).mallopt(parameter, value)
