"""Handling signals for a while, and leaving the host program's handlers as they were."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import current_thread, main_thread

_ENDING = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def handling(
    numbers: Iterable[int], handler: Callable[[int, object], object]
) -> AbstractContextManager[object]:
    """An ignored signal stays ignored, as under nohup. Only the main thread can have handlers."""
    restore = ExitStack()
    for number in numbers if current_thread() is main_thread() else ():
        if signal.getsignal(number) not in (None, signal.SIG_IGN):  # None: set from C
            restore.callback(signal.signal, number, signal.signal(number, handler))
    return restore


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that would end the process takes effect only after the block."""
    caught: list[int] = []
    try:
        with handling(_ENDING, lambda number, _: caught.append(number)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)
