"""One batch of the reference, of which only a few stages are in memory at any time.

For a converted model the reference is its original. That runs alongside, on the same samples, and
each twin takes its value from there. So those who read a trace need not know of originals.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from nnprec.engine.evaluate import Stage, evaluate
from nnprec.engine.model import Model, StoredSamples, evaluations_in
from nnprec.engine.program import STAGE_VALUES
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.arrays import Array
from nnprec.reference.runner import ReferenceRunner, StageValues

_HELD_VALUES = 3 * STAGE_VALUES  # in the stages that a trace keeps, if it remembers


class Trace:
    """With `remember`, it keeps each stage's checkpoint, and computes any value again from that."""

    def __init__(
        self,
        runner: ReferenceRunner,
        stages: Sequence[Stage],
        feed: Mapping[int, Array],
        remember: bool,
    ) -> None:
        self.stages, self.feed = stages, feed
        self._runner, self.remember = runner, remember
        self._checkpoints = {0: runner.start(feed)}
        self._held: dict[int, StageValues] = {}
        self.original: Trace | None = None
        if runner.original:  # its layers may come in another order, so it must remember
            same = original_feed(runner.program.graph, feed)
            theirs = runner.original.program
            whole = any(x.attrs.get("original") in theirs.tiles for x in runner.program.live)
            own_stages = theirs.stages(evaluations_in(same), whole)
            self.original = Trace(runner.original, own_stages, same, remember=True)

    def __iter__(self) -> Iterator[StageValues]:
        return map(self.stage, range(len(self.stages)))

    def __call__(self, index: int) -> Array:
        """A node's value. Ask in the stages' order, or in its reverse."""
        for found in reversed(self._held.values()):
            if index in found.values:
                return found.values[index]
        if index in self._runner.program.frozen:
            return self._runner.constant(index)
        return self.stage(self._numbers[index]).values[index]

    def stage(self, number: int) -> StageValues:
        """A stage that is dropped to make room is emptied, whoever still refers to it."""
        if self.remember:
            for earlier in range(len(self._checkpoints) - 1, number):
                self.stage(earlier)
        if number not in self._held:
            room = (_HELD_VALUES if self.remember else 0) - self.stages[number].values
            while self._held and sum(x.stage.values for x in self._held.values()) > room:
                self._held.pop(next(iter(self._held))).values.clear()
            start = self._checkpoints[number] if self.remember else self._checkpoints.pop(number)
            found = self._runner.run(self.stages[number], start, self.feed, self._twins)
            self._held[number], end = found
            self._checkpoints.setdefault(number + 1, end)
        return self._held[number]

    def recomputed(self, runner: ReferenceRunner, wanted: Collection[int]) -> Mapping[int, Array]:
        """The same batch in a finer arithmetic, in whose own form the values stay."""
        steps, given = runner.program.live, dict(runner.start(self.feed).values)
        if runner.original and self.original:
            twins = {node.attrs["original"] for node in steps if node.role == Role.TWIN}
            theirs = self.original.recomputed(runner.original, twins)
            given |= _twin_values(steps, theirs.__getitem__, evaluations_in(self.feed))
        return evaluate(steps, runner.arithmetic.step, given, wanted, runner.constants)

    def close(self) -> None:
        """Frees its values now, since those who read it may outlive it in a cycle."""
        self._held.clear()
        self._checkpoints.clear()
        if self.original:
            self.original.close()

    def _twins(self, nodes: Sequence[Node]) -> dict[int, Array]:
        if not self.original:
            return {}
        return _twin_values(nodes, self.original, evaluations_in(self.feed))

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {node.index: i for i, stage in enumerate(self.stages) for node in stage.nodes}


def outputs_of(
    runner: ReferenceRunner, feeds: Sequence[Mapping[int, Array]], outputs: Collection[int]
) -> Iterator[dict[int, Array]]:
    """For each feed of one evaluation. They run together as far as memory allows."""
    program, runner = runner.program, runner.for_erring_input()
    for batch in program.batches(len(feeds)):
        feed = {index: np.concatenate([feeds[i][index] for i in batch]) for index in feeds[0]}
        found: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for stage in Trace(
                runner, program.stages(len(batch), whole=True), feed, remember=False
            ):
                found |= {i: stage.values[i].real for i in outputs if i in stage.values}
        for row in range(len(batch)):
            yield {index: values[row] for index, values in found.items()}


def original_feed(graph: Graph, feed: Mapping[int, Array]) -> dict[int, Array]:
    """The same samples, for the original. It may take another number of them at once."""
    assert graph.original
    samples = {
        name: feed[index].reshape(len(feed[index]) * graph.rows, -1)
        for name, index in graph.inputs.items()
    }
    same = Model("", graph.original, StoredSamples(samples))
    return same.feed(range(same.evaluations))


def _twin_values(
    nodes: Iterable[Node], values: Callable[[int], Array], evaluations: int
) -> dict[int, Array]:
    """Of the twins among these nodes, from the `values` of the original's nodes."""
    return {
        node.index: as_twin(node, values(node.attrs["original"]), evaluations)
        for node in nodes
        if node.role == Role.TWIN
    }


def as_twin(node: Node, value: Array, evaluations: int) -> Array:
    """In the node's shape, without the samples that only filled the original's last batch."""
    return value.reshape(-1)[: evaluations * node.size].reshape(evaluations, *node.shape)
