"""Tells a causal language model from a masked one, by changing tokens and watching the logits."""

from collections.abc import Iterator

import numpy as np

from nnprec.engine.model import Model, evaluations_in
from nnprec.engine.vector_outputs import token_inputs
from nnprec.numerics.arrays import Array
from nnprec.reference.judged import deviation
from nnprec.reference.padding import MASK_INPUT
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trace import Trace

_UNMOVED = 1e-9  # of the change at a changed token: more than the reference's own rounding
_WATCHED_CLASSES = 1024


def predicted_tokens(model: Model, runner: ReferenceRunner) -> dict[int, int]:
    """For each output node that predicts the next token, the input node with those tokens."""
    return {
        output: tokens
        for name, output in model.graph.outputs.items()
        for tokens in token_inputs(model, name)
        if model.tokens is not None or _is_causal(model, runner, tokens, output)
    }


@np.errstate(all="ignore")
def _is_causal(model: Model, runner: ReferenceRunner, tokens: int, output: int) -> bool:
    """The last token is changed, and then all but the first, which shows up a two-way prefix."""
    graph = model.graph
    *_, length, classes = graph.nodes[output].shape
    starts = [length, length - 1, 1]
    feed = {i: np.repeat(x.real, len(starts), 0) for i, x in model.feed(range(1)).items()}
    feed[tokens] = feed[tokens].astype(np.int64)
    for row, start in zip(feed[tokens], starts, strict=True):
        row[..., start:] = (row[..., start:] + 1) % classes
    if (mask := graph.inputs.get(MASK_INPUT)) is not None:  # padding would hide a changed token
        feed[mask][...] = feed[mask].max()
    original, *changed = _logits(runner.for_erring_input(), feed, output)
    moved = (np.abs(deviation(each, original)) for each in changed)
    return all(
        x[..., :start, :].max() < _UNMOVED * x[..., start:, :].max()
        for x, start in zip(moved, starts[1:], strict=True)
    )


def _logits(runner: ReferenceRunner, feed: dict[int, Array], output: int) -> Iterator[Array]:
    """Of each evaluation, for some classes only: all of them may take gigabytes."""
    program = runner.program
    every = program.graph.nodes[output].shape[-1] // _WATCHED_CLASSES + 1
    for batch in program.batches(evaluations_in(feed)):
        part = {index: values[batch.start : batch.stop] for index, values in feed.items()}
        stages = Trace(runner, program.stages(len(batch)), part, remember=False)
        found = next(stage for stage in stages if output in stage.values)
        yield from found.values[output].real[..., ::every].copy()
