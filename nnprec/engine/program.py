"""A graph in two parts: constants that are computed once, and the steps that run for each batch."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TypeVar

from nnprec.engine import blas
from nnprec.engine.evaluate import evaluate
from nnprec.graph.movement import MOVEMENT
from nnprec.graph.nodes import Graph, Node
from nnprec.graph.primitives import IDENTITIES
from nnprec.numerics.arrays import Array

Result = TypeVar("Result")

_SMALL = 2**16  # a computed constant up to this size runs with each batch, and so is attributed
_VIEWS = IDENTITIES | {"transpose", "broadcast", "slice", "windows"}
_BATCH_VALUES = 2**26
_STEP_VALUES = 2**14
_MOST_EVALUATIONS = 2048
_MOST_THREADS = 8
_WORTH_A_THREAD = 2e7
_STEP_COST = 30  # of one elementwise value, in terms of a dot product


class Program:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.results = {index for layer in graph.layers for index in layer.results}
        self.nodes = graph.ancestors(self.results | set(graph.outputs.values()))
        large = (node.index for node in self.nodes if node.constant and node.size > _SMALL)
        self.frozen = {node.index for node in graph.ancestors(large)}
        for node in self.nodes:
            simple = node.integer or node.op in MOVEMENT or node.op in ("constant", "cast")
            if node.constant and simple and self.frozen.issuperset(node.args):
                self.frozen.add(node.index)
        self.live = [node for node in self.nodes if node.index not in self.frozen]

    def constants(self, step: Callable[[Node, list[Array]], Array]) -> dict[int, Array]:
        """The frozen values that a batch's steps or results need."""
        needed = self.results.union(*(node.args for node in self.live), self.graph.outputs.values())
        return evaluate([n for n in self.nodes if n.index in self.frozen], step, {}, keep=needed)

    def fan_in(self, node: Node) -> int:
        return self.graph.nodes[node.args[0]].shape[-1]

    @cached_property
    def values(self) -> int:
        """How many one evaluation holds, if none is freed."""
        copies = (n for n in self.live if n.op not in _VIEWS and not self._is_free_reshape(n))
        return max(1, sum(node.size for node in copies))

    @cached_property
    def terms(self) -> int:
        """Of all the dot products in one evaluation."""
        return sum(node.size * self.fan_in(node) for node in self.live if node.op == "dot")

    @property
    def work(self) -> int:
        return self.terms + _STEP_COST * self.values

    def batches(self, evaluations: int, copies: int = 1) -> list[range]:
        """Even batches, whatever the thread count, with room for `copies` of every value.

        They are as small as is efficient, to stay in the cache: large enough to outweigh Python's
        cost for each step, and that of reading the weights.
        """
        weights = sum(self.graph.nodes[n.args[1]].size for n in self.live if n.op == "dot")
        efficient = max(_STEP_VALUES * len(self.live), weights) // self.values + 1
        most = min(efficient, max(_BATCH_VALUES // (copies * self.values), 1), _MOST_EVALUATIONS)
        count = math.ceil(evaluations / most)
        if self.work * evaluations > _WORTH_A_THREAD:
            count = min(count + count % 2, evaluations)
        return [
            range(evaluations * i // count, evaluations * (i + 1) // count) for i in range(count)
        ]

    def _is_free_reshape(self, node: Node) -> bool:
        return node.op == "reshape" and self.graph.nodes[node.args[0]].op not in (
            "transpose",
            "windows",
        )


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wanted = os.environ.get("NNPREC_THREADS", "")
    return max(1, int(wanted)) if wanted.isdecimal() else min(cores or 1, _MOST_THREADS)


def one_blas_thread() -> AbstractContextManager[object]:
    """BLAS's own threads would change the reference's last bits, and fight ours for the cores."""
    return blas.single_threaded()


def in_parallel(function: Callable[[range], Result], batches: Sequence[range]) -> Iterator[Result]:
    """Results in order. Threads take whole batches, so their number changes no bit."""
    threads = max(1, min(thread_count(), len(batches)))
    with one_blas_thread():
        pool = ThreadPoolExecutor(threads, initializer=blas.limit_this_thread)
        try:
            running = [pool.submit(function, batch) for batch in batches[: 2 * threads]]
            for position in range(2 * threads, 2 * threads + len(batches)):
                yield running.pop(0).result()
                if position < len(batches):
                    running.append(pool.submit(function, batches[position]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a batch
