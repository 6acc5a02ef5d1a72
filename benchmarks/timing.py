"""What every benchmark shares: a row of results, and best-of-N timing."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

Work = Callable[[], Any]


class Row(NamedTuple):
    name: str
    seconds: float
    peer: str
    peer_seconds: float
    goal: float  # the least that the peer's time over ours should be

    def __str__(self) -> str:
        ratio = self.peer_seconds / self.seconds
        return (
            f"{self.name:52} {self.seconds * 1e3:9.2f} ms  {self.peer:20} "
            f"{self.peer_seconds * 1e3:9.2f} ms {ratio:8.2f}x  goal {self.goal:.3g}x"
            f"{'' if ratio >= self.goal else ': missed'}"
        )


def fastest(work: Work, repeats: int = 7) -> tuple[float, Any]:
    """The least time, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result
