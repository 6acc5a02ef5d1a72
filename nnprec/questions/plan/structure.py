"""What the graph says of each layer in fixed point, for any input: whether its result needs
rounding, whether it has a sign, and how wide an accumulator holds its sums.
"""

import math
from collections import Counter, defaultdict

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.graph.flow import origin, values_of
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, Format
from nnprec.numerics.rounding import round_array
from nnprec.precision.fixed import Span, exact_span
from nnprec.precision.rules import Round
from nnprec.precision.table import Table
from nnprec.questions.plan.results import AccumulatorWidth
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.model import ReferenceModel

_READ = Span(0.5, 1.0)  # any step but 1, which a product would keep


def sources_of(graph: Graph) -> dict[int, set[int]]:
    """The layers whose results each layer reads."""
    sources: dict[int, set[int]] = defaultdict(set)
    for node in graph.nodes:
        for arg in map(graph.nodes.__getitem__, node.args):
            if arg.layer != node.layer and arg.index in graph.layers[arg.layer].results:
                sources[node.layer].add(arg.layer)
    return sources


def exact_layers(graph: Graph) -> set[int]:
    """Those that need no more fraction bits than they read: a ReLU, a reshape, a residual sum."""
    spans: dict[int, Span] = {}
    rounding = set()
    for node in graph.nodes:
        span = Span(math.inf, 0.0) if _is_filler(node) else exact_span(graph, node, spans)
        if node.index in graph.layers[node.layer].results:
            if not span or span.step != _READ.step:
                rounding.add(node.layer)
            span = _READ
        if span:
            spans[node.index] = span
    return sources_of(graph).keys() - rounding


def moving_layers(graph: Graph) -> set[int]:
    return _made_of(graph)


def products(graph: Graph) -> set[int]:
    """The layers that are one product with weights, and perhaps a bias."""
    weights = stored_in(graph, Role.WEIGHTS)
    return {layer for layer in _made_of(graph, "dot", "add") if len(weights[layer]) == 1}


def separate_biases(graph: Graph) -> dict[int, list[int]]:
    """For each layer that only adds a product's bias, as TensorFlow's BiasAdd does: that product's
    layer, and then any that only move its result there.
    """
    sources, biases = sources_of(graph), stored_in(graph, Role.PARAMETER)
    readers = Counter(source for read in sources.values() for source in read)
    readers.update(graph.nodes[index].layer for index in graph.outputs.values())
    moving, bare = moving_layers(graph), {x for x in products(graph) if not biases[x]}
    found = {}
    for layer in _made_of(graph, "add") - moving:
        if len(biases[layer]) != 1:
            continue
        chain = [layer]
        while len(read := sources[chain[0]]) == 1 and readers[min(read)] == 1:
            chain.insert(0, min(read))
            if chain[0] not in moving:
                break
        if chain[0] in bare:
            found[layer] = chain[:-1]
    return found


def never_negative(graph: Graph) -> set[int]:
    """The nodes of which no input could make a value negative."""
    found: set[int] = set()
    for node in graph.nodes:
        known = [arg in found for arg in values_of(node)]
        keeping = (_passes_on(node) or node.op in ("max", "add", "sum")) and all(known)
        rectified = node.op == "maximum" and any(known)
        zero = _is_filler(node) and np.all(node.value >= 0)
        if keeping or rectified or zero or Trait.PROBABILITY in node.traits:
            found.add(node.index)
    return found


def padded_for_pools(graph: Graph) -> set[int]:
    """The values that are padded with -inf, as a max-pool's input is, and those moved into them."""
    found: set[int] = set()
    for node in reversed(graph.nodes):
        parts = (origin(graph, arg) for arg in node.args)
        pads = node.op == "concat" and any(_is_filler(x) and x.value == -math.inf for x in parts)
        if pads or (node.index in found and _passes_on(node)):
            found.update(values_of(node))
    return found


def stored_in(graph: Graph, role: Role) -> dict[int, list[Node]]:
    """Each layer's casts of that role."""
    found: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.role == role and not node.integer:
            found[node.layer].append(node)
    return found


def _made_of(graph: Graph, *ops: str) -> set[int]:
    """The layers that compute nothing else."""
    computing = (node for node in graph.nodes if not (_passes_on(node) or node.integer))
    others = {node.layer for node in computing if node.op not in (*ops, "constant")}
    return set(range(len(graph.layers))) - others


def _passes_on(node: Node) -> bool:
    """Noise is an identity too, but it may change a value's sign."""
    return node.op == "cast" or node.kind is Kind.MOVEMENT


def _is_filler(node: Node) -> bool:
    """A ReLU's 0, or padding."""
    if node.op != "constant" or node.is_parameter or node.size != 1:
        return False
    return bool(np.all((node.value == 0) | (node.value == -math.inf)))


def accumulators(reference: ReferenceModel, table: Table) -> dict[int, AccumulatorWidth]:
    """For the layers that are one product of what they read with weights, and perhaps a bias."""
    graph, sources = reference.graph, sources_of(reference.graph)
    # A bias that is added in a layer of its own shares the accumulator if nothing is rounded first.
    product_of = {
        bias: chain[0]
        for bias, chain in separate_biases(graph).items()
        if all(table.layers[layer].storage == EXACT for layer in chain)
    }
    steps, parameters = defaultdict(list), stored_in(graph, Role.PARAMETER)
    for node in reference.program.nodes:
        steps[node.layer].append(node)
    found = {}
    for number, layer in enumerate(graph.layers):
        product = product_of.get(number, number)
        dots = [node for node in steps[product] if node.op == "dot"]
        step = min((table.steps.get(index, 0.0) for index in layer.results), default=0.0)
        if len(dots) != 1 or not 0 < step < math.inf:
            continue
        axes = [axis for axis in (0, 1) if graph.nodes[dots[0].args[axis]].constant]
        if len(axes) != 1:
            continue
        operands = table.layers[product].operands
        own = [operands] if isinstance(operands, Format) and operands.fixed else []
        read = own or [table.layers[source].storage for source in sources[product]]
        if not read or not all(format.fixed for format in read):
            continue
        weights = _rounded(table, dots[0].args[axes[0]])
        biases = [_rounded(table, node.index) for node in parameters[number] if node.constant]
        # |sum| <= max |x| sum |w| + |bias|, and so is every partial sum.
        reach = max(max(x.largest, -x.lowest) for x in read) * abs(weights).sum(-1 - axes[0]).max()
        reach += sum(abs(bias).max() for bias in biases)
        found[number] = AccumulatorWidth(
            bits=int(reach / step).bit_length() + 1, fraction_bits=round(-math.log2(step))
        )
    return found


def _rounded(table: Table, constant: int) -> Array:
    def step(node: Node, args: list[Array]) -> Array:
        value, rule = FLOAT64.step(node, args), table.rules.get(node.index)
        return round_array(value, rule.rounding) if isinstance(rule, Round) else value

    return np.real(evaluate(table.graph.ancestors([constant]), step, {}, {constant})[constant])
