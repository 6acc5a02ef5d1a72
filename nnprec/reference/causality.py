"""Tells a causal language model from a masked one, by changing tokens and watching the logits."""

import numpy as np

from nnprec.engine.model import Model, token_inputs
from nnprec.reference.judged import deviation
from nnprec.reference.padding import Padding
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trials import UNMOVED, outputs_of

_WATCHED_CLASSES = 1024


def predicted_tokens(model: Model, runner: ReferenceRunner, padding: Padding) -> dict[int, int]:
    """For each output node that predicts the next token, the input node with those tokens."""
    return {
        output: tokens
        for name, output in model.graph.outputs.items()
        for tokens in token_inputs(model, name)
        if model.tokens is not None or _is_causal(model, runner, padding, tokens, output)
    }


@np.errstate(all="ignore")
def _is_causal(
    model: Model, runner: ReferenceRunner, padding: Padding, tokens: int, output: int
) -> bool:
    """The last token is changed, and then all but the first, which shows up a two-way prefix."""
    graph = model.graph
    *_, length, classes = graph.nodes[output].shape
    starts = [length, length - 1, 1]
    # Padding would hide a changed token.
    feed = padding.removed({i: x.real for i, x in model.feed(range(1)).items()})
    own = feed[tokens].astype(np.int64)
    feeds = [
        {**feed, tokens: np.where(np.arange(length) < start, own, (own + 1) % classes)}
        for start in starts
    ]
    every = classes // _WATCHED_CLASSES + 1  # all of them may take gigabytes
    trials = outputs_of(runner, feeds, [output])
    original, *changed = (each[output][..., ::every].copy() for each in trials)
    moved = (np.abs(deviation(each, original)) for each in changed)
    return all(
        x[..., :start, :].max() < UNMOVED * x[..., start:, :].max()
        for x, start in zip(moved, starts[1:], strict=True)
    )
