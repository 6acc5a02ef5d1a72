"""Lines up one model's traces in several modes, so that one graph can serve them all.

Mostly they differ only in their types. Where the model's code asks for the type and takes another
path, as T5 clamps in float16, the kernels of both paths are kept.
"""

from collections.abc import Hashable, Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np

from nnprec.config.document import as_array
from nnprec.frontends.torch.kernels import STORED, Kernel, KernelTrace, with_values

Step = dict[str, int]  # one kernel's position in the trace of each mode that runs it


def merged(traces: Mapping[str, KernelTrace]) -> list[Step]:
    """In an order that suits every mode. The first mode's kernel stands for a step's others."""
    steps: list[Step] = []
    for mode, trace in traces.items():
        known = [next(traces[m].kernels[i] for m, i in step.items()) for step in steps]
        joined, ours, theirs = list[Step](), 0, 0
        for first, second, length in _runs(known, trace.kernels):
            joined += [*steps[ours:first], *({mode: i} for i in range(theirs, second))]
            for ours, theirs in zip(
                range(first, first + length), range(second, second + length), strict=True
            ):
                alike = _same_values(known[ours], trace.kernels[theirs])
                joined += [steps[ours] | {mode: theirs}] if alike else [steps[ours], {mode: theirs}]
            ours, theirs = first + length, second + length
        steps = joined
    return steps


def _runs(first: Sequence[Kernel], second: Sequence[Kernel]) -> Sequence[tuple[int, int, int]]:
    """Where the two agree: each run's two starts and its length. The last one is empty."""
    ours, theirs = [*map(_signature, first)], [*map(_signature, second)]
    if ours == theirs:
        return [(0, 0, len(ours)), (len(ours), len(ours), 0)]
    return SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()


def _signature(kernel: Kernel) -> Hashable:
    arguments = [
        with_values(x, lambda _: ...) for n, x in kernel.arguments.items() if n != "tensor"
    ]
    shapes = tuple(result and result.shape for result in kernel.results)
    return kernel.operator, kernel.module, repr(arguments), shapes


def _same_values(first: Kernel, second: Kernel) -> bool:
    """`torch.tensor(x, dtype=h.dtype)` is one constant, though each mode has rounded it."""
    if first.operator != STORED or first.arguments["tensor"] is second.arguments["tensor"]:
        return True
    ours, theirs = (as_array(kernel.arguments["tensor"]) for kernel in (first, second))
    with np.errstate(all="ignore"):
        rounded, extreme = (
            ours.astype(theirs.dtype).astype(float),
            abs(ours) == first.format.largest,
        )
    expected = np.where(extreme, np.sign(ours) * second.format.largest, rounded)
    return np.array_equal(expected, theirs.astype(float), equal_nan=True)
