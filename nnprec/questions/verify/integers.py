"""Integer outputs, such as labels: each must be one that a correct implementation could give."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import in_parallel
from nnprec.engine.simulation import Simulation
from nnprec.engine.variants import Loose
from nnprec.errors import UserError
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import ELEMENTWISE, STAIRCASES
from nnprec.numerics.arrays import Array
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Judgement
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel
from nnprec.reference.owners import sample_orders

_REACH = 6.0  # a tie is near if this many times a draw's errors, in either direction, cross it
_UNSEEN_TIES = 100  # of every so many near ties, one more may have escaped the draws


def judge_integers(
    subject: ReferenceModel,
    simulation: Simulation,
    observed: Observed,
    loose: Sequence[Loose],
    batches: Sequence[range],
) -> Judgement:
    graph, index = subject.graph, observed.node
    steps, sources = _exact_steps(simulation, index)
    order = sample_orders(subject.model, {index}).get(index)

    # A cast may give any number between two that it gives, but class 4 is not between 3 and 5.
    ordered = any(n.op in STAIRCASES for n in steps) and all(n.op != "max" for n in steps)

    def decided(values: Mapping[int, Array]) -> Array:
        given = {i: FLOAT64.lift(values[i]) for i in sources}
        try:
            return evaluate(steps, FLOAT64.step, given, {index})[index]
        except UserError:  # the errors took an index out of range, so this run tells nothing
            return np.asarray(np.nan)

    def run(batch: range) -> Array:
        """For each sample: its wrong values, those that no tie can excuse, and its near ties."""
        feed, padded = subject.model.feed(batch), len(batch) * graph.rows
        values = subject.reference.run(feed).of
        right = values[index].real
        given = observed.read(batch)
        lowest, highest, possible = right, right, given == right
        with np.errstate(all="ignore"):
            gauges = subject.gauges(values, len(batch), sources, {})
            variants: list[Simulation | Loose] = [simulation, *loose]
            for variant in variants:
                for erring in _magnified(variant.run(feed, batch.start, sources), gauges):
                    found = decided(erring)
                    lowest, highest = np.fmin(lowest, found), np.fmax(highest, found)
                    possible = possible | (given == found)
        near = (lowest != highest) & (lowest.min() <= given) & (given <= highest.max())
        if ordered:
            possible = (lowest <= given) & (given <= highest)
            near = (lowest - 1 <= given) & (given <= highest + 1)
        padding = subject.left_out(values)["padding"].get(index, np.False_)
        wrong, tied = ~possible & ~padding, (lowest != highest) & ~padding
        rows = JudgedValues(graph.nodes[index], right, padded, order).by_sample
        counts = np.zeros((3, padded), int)
        kinds = wrong, wrong & ~near, tied
        counts[:, :: padded // len(rows(tied))] = [rows(kind).sum(1) for kind in kinds]
        return counts[:, : len(subject.samples_in(batch))]

    wrong, far, ties = np.concatenate(list(in_parallel(run, batches)), 1)
    total = len(wrong) * graph.nodes[index].size // graph.rows
    rejected = wrong if wrong.sum() > ties.sum() // _UNSEEN_TIES else far
    sample = int(np.flatnonzero(rejected)[0]) if rejected.any() else None
    message = f"{observed.name} is wrong in {wrong.sum():,} of its {total:,} values"
    message += f", of which {ties.sum():,} are near a tie" * bool(ties.sum())
    return Judgement(
        name=observed.name,
        layer=graph.layers[graph.nodes[index].layer].name,
        output=True,
        outcome="ok" if sample is None else "wrong_integers",
        message=message if sample is None else f"{message}, first in sample {sample}",
        sample=sample,
    )


def _exact_steps(simulation: Simulation, index: int) -> tuple[list[Node], set[int]]:
    """The steps that lead to a node without rounding, and the values that they start from."""
    program, rules = simulation.program, simulation.table.rules
    steps, sources = [], {index}
    for node in reversed(program.live):
        exact = node.op in ELEMENTWISE and ELEMENTWISE[node.op].exact
        if node.index in sources and node.args and (exact or node.index not in rules):
            steps.append(node)
            sources = sources - {node.index} | set(node.args)
    return steps[::-1], sources


def _magnified(
    values: Mapping[int, Array], gauges: Mapping[int, JudgedValues]
) -> Iterator[Mapping[int, Array]]:
    """A draw as it is, and then with larger errors."""
    yield values
    errors = {
        i: np.nan_to_num(gauge.error(values[i]), posinf=0.0, neginf=0.0)
        for i, gauge in gauges.items()
    }
    for times in (_REACH, -_REACH):
        yield {i: gauge.reference.real + times * errors[i] for i, gauge in gauges.items()}
