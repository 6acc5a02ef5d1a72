"""Which outputs have the shape of logits, of embeddings, or of a language model's predictions."""

from nnprec.engine.model import Model, OutputKind
from nnprec.graph.nodes import Graph, Node, Trait
from nnprec.graph.primitives import MOVEMENT


def vector_kind(model: Model, output: str) -> OutputKind:
    """The declared kind, if each sample has whole vectors of two or more values. Else "values"."""
    node = model.graph.nodes[model.graph.outputs[output]]
    width = node.shape[-1] if node.shape else 1
    whole = width > 1 and node.size > 0 and node.size % (width * model.graph.rows) == 0
    return model.output_kinds.get(output, "values") if whole and not node.constant else "values"


def is_one_probability(graph: Graph, output: str) -> bool:
    """Whether each of its vectors is a lone value from a sigmoid or a softmax."""
    if graph.original and output in graph.original.outputs:  # which no quantising has hidden
        graph = graph.original
    node = graph.nodes[graph.outputs[output]]
    steps = graph.lineage(node.index, {"cast", *MOVEMENT})
    lone = node.size == graph.rows or node.shape[-1:] == (1,)
    return lone and any(Trait.PROBABILITY in step.traits for step in steps)


def token_inputs(model: Model, output: str) -> list[int]:
    """The inputs whose next token the output may predict: it has a position for each of theirs."""
    graph = model.graph
    if vector_kind(model, output) != "logits":
        return []
    *positions, classes = graph.nodes[graph.outputs[output]].shape
    if model.tokens is not None:
        inputs = [graph.nodes[graph.inputs[model.tokens]]]
    else:
        inputs = _indexing_inputs(graph, classes)
    return [
        node.index
        for node in inputs
        if node.shape == tuple(positions) and node.size == graph.rows * node.shape[-1] > graph.rows
    ]


def _indexing_inputs(graph: Graph, rows: int) -> list[Node]:
    """The integer inputs that lead to the indices of a stored table with so many rows."""
    lookups = ((graph.nodes[n.args[0]], n.args[1]) for n in graph.nodes if n.op == "take")
    indices = [index for table, index in lookups if table.constant and table.shape[-2] == rows]
    return [n for n in graph.ancestors(indices) if n.op == "input" and n.integer and n.shape]
