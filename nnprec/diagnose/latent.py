"""Findings with no known harm: limits that are passed at no measured cost, or nearly reached."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

from nnprec.diagnose.excerpt import Excerpt
from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.fixed_formats import (
    integer_bits_for,
    is_signed,
    key_of,
    spelt,
    with_integer_bits,
)
from nnprec.diagnose.hazards import Hazard, format_at
from nnprec.diagnose.wording import capitalised, evidence, number, step_name
from nnprec.graph.flow import origin
from nnprec.graph.nodes import Graph, Node, Role
from nnprec.numerics.formats import FLOAT32, FLOAT64
from nnprec.precision.rules import Round
from nnprec.precision.table import Table
from nnprec.results import Finding

_MOST_OF_A_KIND = 3
_NEAR_UNDERFLOW = 1e3  # times the format's smallest value, for a layer's first percentile
# Their slopes overflow with them. A kernel such as a sigmoid's has a gradient of its own.
_EXPONENTIALS = ("exp", "expm1", "exp2", "sinh", "cosh")

# What a finding says of a limit that is passed, and its remedy.
HARMLESS = "With these inputs it costs the output little.", "None is needed."
UNTESTED = "What it costs the output was not tested.", "`nnprec analyze` tests it."


def latent(table: Table, hazards: Iterable[Hazard], words: tuple[str, str]) -> list[Finding]:
    findings: dict[tuple[str, int], Finding] = {}
    for hazard in hazards:
        if sum(code == hazard.code for code, _ in findings) < _MOST_OF_A_KIND:
            findings.setdefault((hazard.code, hazard.node.layer), _finding(table, hazard, words))
    return list(findings.values())


def lowest_constants(table: Table) -> Iterator[Finding]:
    """One finding for them all, since an exporter may write the same mask in every block."""
    nodes = [
        (table.graph.nodes[index], rule)
        for index, rule in table.rules.items()
        if isinstance(rule, Round) and rule.extreme > rule.rounding.format.largest
    ]
    for node, rule in nodes[:1]:
        format, others = rule.rounding.format, len({n.layer for n, _ in nodes}) - 1
        yield Finding(
            code="constant_out_of_range",
            severity="info",
            layer=table.graph.layers[node.layer].name,
            message=f"{capitalised(step_name(table.graph, node))} holds the limit of the file's "
            f"type, {number(rule.extreme)}, which stands for finfo(dtype).min or max. It was taken "
            f"as {format.name}'s, {number(format.largest)}"
            + f", here and in {others:,} more layer{'s' * (others > 1)}" * bool(others)
            + ".",
            remedy="None is needed, unless a converter casts this constant without clamping it.",
        )


def _finding(table: Table, hazard: Hazard, words: tuple[str, str]) -> Finding:
    layer = table.graph.layers[hazard.node.layer].name
    if hazard.code != "low_headroom":
        cost, remedy = words
        if words == HARMLESS and (cure := _for_gradient(table.graph, hazard)):
            cost, remedy = "It is harmless in the forward pass, but the gradient is NaN.", cure
        message = f"{evidence(table, hazard)}. {cost}"
        return Finding(
            code=hazard.code, severity="info", layer=layer, message=message, remedy=remedy
        )
    format, step = format_at(table, hazard.node), step_name(table.graph, hazard.node)
    roomy = next((f for f in (FLOAT32, FLOAT64) if f.largest > 4 * format.largest), None)
    remedy = "scale its values down" + (f" or keep this layer in {roomy.name}" if roomy else "")
    name = format.name
    if format.fixed:
        remedy = f"it {roomier(table, hazard)}"
        name = spelt(table, hazard.node.layer, format, "storage")
    return Finding(
        code="low_headroom",
        severity="warning",
        layer=layer,
        message=f"Only a factor of {format.largest / hazard.size:.1f} is left before {step}, "
        f"now {number(hazard.size)}, overflows {name}.",
        remedy=f"If larger inputs can occur, {remedy}.",
    )


def _for_gradient(graph: Graph, hazard: Hazard) -> str:
    """A remedy if the step's slope is infinite, which the backward pass multiplies by 0."""
    if hazard.pole:
        return "None is needed for inference. To train, add an epsilon before the root."
    function = graph.layers[hazard.node.layer].type.lower()
    if hazard.code == "overflow" and function in _EXPONENTIALS:
        return f"None is needed for inference. To train, clamp the operand of {function}."
    return ""


def vanished_roots(figures: RunFigures) -> list[Hazard]:
    """Layers' results that underflow to 0 and go into a square root, whose slope is infinite."""
    reference, table = figures.reference, figures.simulation.table
    roots = {}
    for node in filter(partial(_is_root, table.graph), reference.program.live):
        result = origin(table.graph, node.args[0])
        result = origin(table.graph, result.args[0]) if result.role == Role.READ else result
        low, _ = reference.pilot.quantiles.get(result.index) or (math.inf, 0)
        smallest = table.layers[result.layer].storage.smallest
        if low < _NEAR_UNDERFLOW * smallest and not node.constant:
            roots[node] = result
    if not roots:
        return []
    excerpt = Excerpt(figures, figures.worst_evaluations([]))
    values = figures.simulation.run(excerpt.feed, excerpt.first, [x.args[0] for x in roots])
    hazards = []
    for root, result in roots.items():
        true = excerpt.trace(root.args[0]).real
        if (lost := true[(values[root.args[0]] == 0) & (true > 0)]).size:
            hazards.append(Hazard("underflow", result, float(lost.min()), pole=root))
    excerpt.trace.close()
    return hazards


def _is_root(graph: Graph, node: Node) -> bool:
    if node.op == "pow":
        exponent = graph.nodes[node.args[1]]
        while exponent.op in ("cast", "broadcast", "reshape"):
            exponent = graph.nodes[exponent.args[0]]
        return exponent.op == "constant" and exponent.size == 1 and 0 < exponent.value < 1
    return node.op == "sqrt"


def roomier(table: Table, hazard: Hazard) -> str:
    """For a fixed-point step: "needs 7 integer bits: use q7.9"."""
    format, key = format_at(table, hazard.node), key_of(table, hazard.node)
    count = max(integer_bits_for(hazard.size, is_signed(format)), format.integer_bits + 1)
    name = spelt(table, hazard.node.layer, with_integer_bits(format, count, is_signed(format)), key)
    return f"needs {count} integer bits: use {name}" + f" for `{key}`" * (key != "dtype")
