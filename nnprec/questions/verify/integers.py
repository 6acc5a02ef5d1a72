"""Integer outputs, such as labels: each must be one that a correct implementation could give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.executor import Batch
from nnprec.engine.simulation import Simulation
from nnprec.errors import UserError
from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array
from nnprec.questions.verify.observed import Observed
from nnprec.questions.verify.results import Examined, Judgement
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.judged import JudgedValues
from nnprec.reference.model import ReferenceModel

_REACH = 6.0  # a tie is near if this many times a draw's errors, in either direction, cross it
_UNSEEN_TIES = 100  # of every so many near ties, one more may have escaped the draws


def examine_integers(
    reference: ReferenceModel,
    correct: Sequence[Simulation],
    batches: Sequence[range],
    names_samples: bool,
    observed: Observed,
) -> Examined:
    """`correct` is the simulation, and then its draws."""
    graph, index = reference.graph, observed.node
    steps, sources = _exact_steps(correct[0], index)

    # A cast may give any number between two that it gives, but class 4 is not between 3 and 5.
    ordered = any(x.kind is Kind.STAIRCASE for x in steps) and all(x.op != "max" for x in steps)

    def decided(values: Mapping[int, Array]) -> Array:
        given = {i: FLOAT64.lift(values[i]) for i in sources}
        try:
            return evaluate(steps, FLOAT64.step, given, {index})[index]
        except UserError:  # the errors took an index out of range, so this run tells nothing
            return np.asarray(np.nan)

    def run(part: Batch) -> Array:
        """For each sample: counts of its wrong values, of those that no tie can excuse, and of its
        near ties; and then the place of its worst value.
        """
        batch, feed = part.evaluations, part.feed()
        with np.errstate(all="ignore"):
            judged = reference.judged_values(reference.trace(feed, whole=True), {*sources, index})
        output, right = judged[index], judged[index].reference.real
        judged = {i: replace(judged[i], left_out={}) for i in sources}
        given = observed.read(batch)
        lowest, highest, possible = right, right, given == right
        scores = [x for x in judged.values() if not (x.node.integer or x.node.constant)]
        if len(scores) == 1 and not ordered:
            possible = possible | _picks_equal(scores[0].reference.real, given, right)
        with np.errstate(all="ignore"):
            for variant in correct:
                for erring in _magnified(variant.run(feed, batch.start, sources), judged):
                    found = decided(erring)
                    lowest, highest = np.fmin(lowest, found), np.fmax(highest, found)
                    possible = possible | (given == found)
        near = (lowest != highest) & (lowest.min() <= given) & (given <= highest.max())
        if ordered:
            possible = (lowest <= given) & (given <= highest)
            near = (lowest - 1 <= given) & (given <= highest + 1)
        padding = output.left_out.get("padding", np.False_)
        wrong, tied = ~possible & ~padding, (lowest != highest) & ~padding
        rows = output.by_sample
        counts = np.zeros((4, output.samples), int)
        figures = [rows(kind).sum(1) for kind in (wrong, wrong & ~near, tied)]
        figures.append(rows(wrong * (1 + ~near)).argmax(1))
        counts[:, :: output.samples // len(rows(tied))] = figures
        return counts[:, : len(reference.model.samples_in(batch))]

    counts = reference.executor.map(
        run, reference.model, reference.program, batches, "Verifying labels"
    )
    wrong, far, ties, places = np.concatenate(list(counts), 1)
    total = len(wrong) * graph.nodes[index].size // graph.rows
    rejected = wrong if wrong.sum() > ties.sum() // _UNSEEN_TIES else far
    sample = int(np.flatnonzero(rejected)[0]) if rejected.any() else None
    reason = f"is wrong in {wrong.sum():,} of its {total:,} values"
    if ties.any():
        reason += f", of which {ties.sum():,} are near a tie"
    if names_samples and sample is not None:
        reason += f", first in sample {sample}"
    judgement = Judgement(
        name=observed.name,
        layer=graph.layers[graph.nodes[index].layer].name,
        module=observed.module,
        output=True,
        outcome="ok" if sample is None else "wrong_integers",
        message=f"{observed.name} {reason}",
        sample=sample,
    )
    return Examined(judgement, reason, places)


def _picks_equal(scores: Array, given: Array, right: Array) -> Array:
    """Among equal scores along the last axis, a sort or an argmax may name any."""
    lead, count = scores.shape[:-1], scores.shape[-1]
    if lead not in (right.shape, right.shape[:-1]) or not ((right >= 0) & (right < count)).all():
        return np.zeros(right.shape, bool)
    inside = (given >= 0) & (given < count) & (given == np.rint(given))
    theirs, ours = (
        np.take_along_axis(scores, x.astype(int).reshape(*lead, -1), -1).reshape(right.shape)
        for x in (np.where(inside, given, 0), right)
    )
    return np.asarray(inside & (theirs == ours))


def _exact_steps(simulation: Simulation, index: int) -> tuple[list[Node], set[int]]:
    """The steps that lead to a node without rounding, and the values that they start from."""
    program, rules = simulation.program, simulation.table.rules
    steps, sources = [], {index}
    for node in reversed(program.live):
        exact = node.primitive.elementwise and node.primitive.exact
        if node.index in sources and node.args and (exact or node.index not in rules):
            steps.append(node)
            sources = sources - {node.index} | set(node.args)
    return steps[::-1], sources


def _magnified(
    values: Mapping[int, Array], judged: Mapping[int, JudgedValues]
) -> Iterator[Mapping[int, Array]]:
    """A draw as it is, and then with larger errors."""
    yield values
    errors = {
        i: np.nan_to_num(truth.error(values[i]), posinf=0.0, neginf=0.0)
        for i, truth in judged.items()
    }
    for times in (_REACH, -_REACH):
        yield {i: truth.reference.real + times * errors[i] for i, truth in judged.items()}
