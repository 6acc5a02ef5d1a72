"""What findings say of a training step, whose outputs are gradients and whose samples are batches.

Each names the line of the user's code, where there is one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nnprec.diagnose import wording
from nnprec.diagnose.hazards import Hazard, Subnormals
from nnprec.diagnose.naming import number, operation, percent, step_name
from nnprec.diagnose.ranges import format_at
from nnprec.diagnose.search import parts_of
from nnprec.diagnose.severity import digits_kept, is_biased
from nnprec.diagnose.suspects import Cause
from nnprec.diagnose.wording import Words, sentences
from nnprec.engine.model import LOSS
from nnprec.errors import counted
from nnprec.graph.nodes import Graph, Layer, Node
from nnprec.graph.primitives import Fact
from nnprec.harm import SMALL, is_usable
from nnprec.precision.table import Table
from nnprec.results import OutputResult, Run


def cause(table: Table, cause: Cause, run: Run, batches: int) -> Words:
    hazard, harmed = cause.hazard, [run.outputs[each.position] for each in cause.outputs]
    broken = math.isinf(cause.error)
    effect = _not_finite(run, harmed, batches) if broken else _digits(cause, harmed, batches)
    message = f"{_evidence(table, hazard)}. {effect}"
    if cause.severity == "info":
        advice = "None is needed: the gradients keep their direction, and training averages noise."
        return Words(message, advice)
    if hazard.in_reference:
        return _fault_of_the_formula(table.graph, hazard, message, _is_loss_finite(run))
    change = _untried_change(table, hazard, broken)
    return Words(message, wording.not_tried(change))


def growing_errors(graph: Graph, run: Run, name: str, long_sums: bool) -> Words:
    growth = "add up over its long sums" if long_sums else "grow on the way to the gradients"
    worst = min((x for x in run.outputs if not is_usable(x)), key=lambda x: x.digits or 0.0)
    layer = _layer(graph, name)
    return Words(
        f"{_where(layer)}, the rounding errors of {operation(layer)} {growth}. So {worst.tensor} "
        f"keeps {worst.digits:.1f} digits, where one rounding leaves {run.ordinary_digits:.1f}."
    )


def biased(gradients: Sequence[OutputResult]) -> Words:
    """The worst comes first."""
    others = f", like {counted(len(gradients) - 1, 'more gradient')}" if gradients[1:] else ""
    return Words(f"{gradients[0].tensor} is biased{others}: {_bias(gradients[0])}.")


def bias_from(table: Table, message: str, name: str) -> str:
    layer = _layer(table.graph, name)
    if any(rule.rounding.mode == "toward_zero" for rule in table.rules.values()):
        why = "Rounding toward zero shortens it at each step."
    else:
        why = "Its rounding errors share their sign, and so add up."
    return f"{message} {why} {_where(layer)}, {operation(layer)} has the largest part in that."


# What happened


def _evidence(table: Table, hazard: Hazard) -> str:
    graph, node = table.graph, hazard.node
    layer, pole = graph.layers[node.layer], hazard.pole
    if hazard.code == "invalid" and not hazard.masked_row:
        moved = "" if hazard.in_reference else ", where rounding has moved its operand"
        happened = f"{_singular(graph, node)}{moved}"
    elif hazard.code == "saturation" and not hazard.too_large:
        happened = (
            f"{operation(layer)} rounds to exactly {number(hazard.size)} in {_format(table, node)}"
        )
        if not pole:
            happened += ", though the gradient depends on how far from that it is"
    elif hazard.code == "decision_flip":
        happened = (
            f"rounding has moved some values across a threshold, so {operation(layer)} differs"
        )
    elif hazard.code == "underflow" and pole:
        happened = f"{step_name(graph, node)} underflows to 0 in {_format(table, node)}"
    elif hazard.subnormals:
        happened = _too_small(table, node, hazard.subnormals)
    else:
        happened = wording.evidence(table, replace(hazard, pole=None))
    sentence = f"{_where(layer)}, {happened[0].lower()}{happened[1:]}"
    if not pole:
        return sentence
    later = graph.layers[pole.layer]
    there = "" if later.line == layer.line else f", at {later.short_line},"
    return f"{sentence}. Then{there} {_singular(graph, pole)}"


def _too_small(table: Table, node: Node, subnormals: Subnormals) -> str:
    format, how_many = format_at(table, node), percent(subnormals.part)
    gone = subnormals.median < format.smallest / 2
    return (
        f"{step_name(table.graph, node)} is too small for {format.name}: {how_many} of its "
        f"values are below the smallest normal one, {number(format.smallest_normal)}. Those are "
        f"typically {number(subnormals.median)}, and {'become 0' if gone else 'lose digits'}"
    )


def _singular(graph: Graph, node: Node) -> str:
    layer = graph.layers[node.layer]
    if not layer.backward:
        return f"the result of {operation(layer)} is NaN or infinite"
    return f"the slope of {_differentiated(graph, layer)} is NaN or infinite"


def _differentiated(graph: Graph, backward: Layer) -> str:
    """The forward step on its line that has a singular point, if only one kind has."""
    parts = parts_of(graph)
    place = parts[backward.name], backward.line
    own = {
        number
        for number, x in enumerate(graph.layers)
        if not x.backward and (parts[x.name], x.line) == place
    }
    steps = [node for node in graph.nodes if node.layer in own and _is_singular(graph, node)]
    kinds = {graph.layers[node.layer].type for node in steps}
    return kinds.pop() if len(kinds) == 1 else "a step"


def _is_singular(graph: Graph, node: Node) -> bool:
    if node.op == "div":
        return not graph.nodes[node.args[1]].constant
    return node.primitive.has(Fact.PARTIAL)


def _format(table: Table, node: Node) -> str:
    return format_at(table, node).name


def _where(layer: Layer) -> str:
    line = f" at {layer.short_line}" if layer.line else ""
    return f"In the {'backward' if layer.backward else 'forward'} pass{line}"


def _layer(graph: Graph, name: str) -> Layer:
    return next(layer for layer in graph.layers if layer.name == name)


# What it does


def _not_finite(run: Run, harmed: Sequence[OutputResult], batches: int) -> str:
    which = wording.how_often(run, batches, "batches")
    gradients = [output.tensor for output in harmed if output.tensor != LOSS]
    if not gradients:
        return f"The loss is NaN or infinite{which}."
    named = gradients[0]
    if others := len(gradients) - 1:
        named += f" and {counted(others, 'more gradient')}"
    if not _is_loss_finite(run):
        return f"The loss is NaN or infinite{which}, like {named}."
    return f"The loss is finite, but {named} {'are' if others else 'is'} NaN or infinite{which}."


def _is_loss_finite(run: Run) -> bool:
    return not any(output.nonfinite_samples for output in run.outputs if output.tensor == LOSS)


def _digits(cause: Cause, harmed: Sequence[OutputResult], batches: int) -> str:
    worst, others, (_, error, ordinary) = harmed[0], len(harmed) - 1, cause.outputs[0]
    which = f" in batch {cause.sample}" if batches > 1 else ""
    instead = f" instead of {digits_kept(ordinary):.1f}" if ordinary < 1 else ""
    who = "the loss" if worst.tensor == LOSS else worst.tensor
    kept = f"So {who} keeps {digits_kept(error):.1f} digits{instead}{which}"
    bias = ""
    if is_biased(worst, error, cause.hazard.is_noise):
        bias = f"It {'vanishes' if _vanishes(worst) else 'is biased'}: {_bias(worst)}."
    also = f"Likewise for {counted(others, 'more gradient')}."
    return sentences(f"{kept}.", bias, also if others else "")


def _vanishes(gradient: OutputResult) -> bool:
    """Its length, over the true one's, is gain / cosine."""
    short = abs(gradient.gain or 0.0) < SMALL * abs(gradient.cosine or 0.0)
    return short or (gradient.underflow or 0.0) > 1 - SMALL


def _bias(gradient: OutputResult) -> str:
    lost = gradient.underflow or 0.0
    zeros = f", and {lost:.0%} of its values have become 0" if lost >= SMALL else ""
    return f"its gain is {gradient.gain:.2f} instead of 1{zeros}"


# What to do


def _fault_of_the_formula(graph: Graph, hazard: Hazard, message: str, loss_finite: bool) -> Words:
    """No setting can try another formula, so the search for these faults mended each step."""
    if hazard.masked_row:
        change = "Use a large finite mask, or leave a position of each row unmasked."
    elif loss_finite and not graph.layers[hazard.node.layer].backward:
        message += " A branch that is not taken is still differentiated, and 0 x NaN is NaN."
        change = "Mask the operand too: where(ok, f(where(ok, x, 1)), other)."
    else:
        change = (
            "Keep its operand away from where that happens, such as 0 for a root, a logarithm or "
            "a divisor, even if the result goes unused: f(x + eps), or f(x.clamp(min=eps))."
        )
    tried = "Tried: with each such line kept finite, every gradient is finite."
    return Words(f"{message} It is so in every dtype.", f"{change} {tried}")


def _untried_change(table: Table, hazard: Hazard, not_finite: bool) -> str:
    if hazard.code == "saturation" and not hazard.too_large:
        return wording.STAY_OFF_LIMIT
    if hazard.pole and hazard.code in ("underflow", "constant_out_of_range"):
        # The size matters, since what vanished may be the user's own epsilon.
        least = number(format_at(table, hazard.node).smallest_normal)
        return f"an epsilon or a clamp that keeps the value at {least} or more"
    if hazard.pole:
        return wording.STAY_IN_DOMAIN
    if not_finite and wording.exponential(table.graph, hazard):
        return "a clamp on the operand, or a stable form such as softplus or logsumexp"
    return wording.untried_change(table, hazard)
