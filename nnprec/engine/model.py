"""What the engine runs: a graph, the samples to feed it, and what its outputs hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from nnprec.engine.checkpoint import Checkpoint
from nnprec.engine.witness import Witness
from nnprec.graph.nodes import Graph, Node, Trait
from nnprec.numerics.arrays import Array
from nnprec.results import ChangedSetting, Finding, Note, TensorResult, TrainingStep

OutputKind = Literal["values", "logits", "embedding"]
Box = Mapping[str, tuple[Array, Array]]  # each input's lowest and highest sample

# A training step's outputs are the loss, and GRADIENT + each trainable parameter's name.
LOSS, GRADIENT = "loss", "grad/"
# Its exact inputs, whose names no argument can have.
TARGETS, LOSS_SCALE = "train.targets", "train.loss_scale"


class Samples(Protocol):
    @property
    def count(self) -> int: ...

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        """Each input's samples along the first axis, in any real type or as double-doubles.

        A sample is the same whatever range it is read in. Several threads may read at once.
        """
        ...

    def part(self, start: int, stop: int) -> "Samples":
        """What a worker needs to read within [start, stop), with the same numbering and count.

        It can be pickled, and holds only those rows of stored data.
        """
        ...


def evaluations_in(feed: Mapping[int, Array]) -> int:
    return len(next(iter(feed.values())))


@dataclass(frozen=True)
class StoredSamples:
    arrays: Mapping[str, Array]
    first: int = 0  # the number of the arrays' first row
    total: int | None = None  # of samples, if the arrays hold only some

    @property
    def count(self) -> int:
        return self._held if self.total is None else self.total

    @property
    def _held(self) -> int:
        return len(next(iter(self.arrays.values())))

    def read(self, start: int, stop: int) -> Mapping[str, Array]:
        rows = slice(start - self.first, min(stop, self.count) - self.first)
        if rows.start < 0 or rows.stop > self._held:
            raise IndexError(f"samples {start} to {stop} are outside this part")
        return {name: array[rows] for name, array in self.arrays.items()}

    def part(self, start: int, stop: int) -> Samples:
        return StoredSamples(self.read(start, stop), start, self.count)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    graph: Graph
    samples: Samples
    seed: int = 0
    assumptions: tuple[Note, ...] = ()  # for the report: what was drawn, what was folded
    fingerprint: str = ""  # of the samples
    calibration: Samples | None = None  # for static scales, if the user gave any
    output_kinds: Mapping[str, OutputKind] = field(default_factory=dict)  # "values" if not named
    levels: frozenset[str] = frozenset()  # integer outputs that are quantities, such as pixels
    quantised: bool = False  # the file is, and no original shows what its weights have lost
    code_bits: int | None = None  # of a quantised file's narrowest codes
    findings: tuple[Finding, ...] = ()  # about the file itself, in whatever dtype it is run
    original: str | None = None  # the name of the model whose graph is `graph.original`
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    tensors: tuple[TensorResult, ...] = ()  # the checkpoint's, beside the original's
    changed_settings: tuple[ChangedSetting, ...] = ()  # likewise
    features: tuple[str, ...] = ()  # the names along the only input's first axis, if it has any
    tokens: str | None = None  # the input whose next token the logits predict, if that is known
    text: Literal["given", "own"] | None = None  # if we made, and padded, the samples from text
    fixed: Mapping[str, object] = field(default_factory=dict)  # a module's other arguments
    box: Box | None = None  # of the inputs for which the answer must hold
    witness: Witness | None = None  # a PyTorch model itself
    parts: tuple["Model", ...] = ()  # a converted model and its original, each as it was loaded
    step: TrainingStep | None = None  # if the graph is one, and its samples are `Batches`

    @property
    def given_samples(self) -> int:
        """How many of the user's samples are run."""
        return self.samples.count * (self.step.batch_size if self.step else 1)

    @property
    def evaluations(self) -> int:
        return -(-self.samples.count // self.graph.rows)

    def range_of(self, input: str) -> tuple[Array, Array]:
        """The ends of its `box` for one evaluation, each flat."""
        assert self.box
        low, high = (np.tile(end.ravel(), self.graph.rows) for end in self.box[input])
        return low, high

    def samples_in(self, evaluations: range) -> range:
        rows = self.graph.rows
        return range(evaluations.start * rows, min(evaluations.stop * rows, self.samples.count))

    def feed(self, evaluations: range) -> dict[int, Array]:
        """The input nodes' values. The last sample fills what is left of a fixed batch."""
        rows = self.graph.rows
        start, stop = evaluations.start * rows, evaluations.stop * rows
        arrays = self.samples.read(start, min(stop, self.samples.count))
        values = {}
        for name, index in self.graph.inputs.items():
            array = arrays[name]
            if len(array) < stop - start:
                array = array[np.minimum(np.arange(stop - start), len(array) - 1)]
            values[index] = array.reshape(len(evaluations), *self.graph.nodes[index].shape)
        return values


def vector_kind(model: Model, output: str) -> OutputKind:
    """The declared kind, if each sample has whole vectors of two or more values. Else "values"."""
    node = model.graph.nodes[model.graph.outputs[output]]
    width = node.shape[-1] if node.shape else 1
    whole = width > 1 and node.size > 0 and node.size % (width * model.graph.rows) == 0
    return model.output_kinds.get(output, "values") if whole and not node.constant else "values"


def holds_probabilities(graph: Graph, output: str) -> bool:
    """Whether its values come from a sigmoid or a softmax, and have only been moved since."""
    graph = _unquantised(graph, output)
    steps = graph.lineage(graph.outputs[output], lambda node: node.primitive.copies)
    return any(Trait.PROBABILITY in step.traits for step in steps)


def is_one_probability(graph: Graph, output: str) -> bool:
    """Whether each of its vectors is a lone probability."""
    graph = _unquantised(graph, output)
    node = graph.nodes[graph.outputs[output]]
    lone = node.size == graph.rows or node.shape[-1:] == (1,)
    return lone and holds_probabilities(graph, output)


def _unquantised(graph: Graph, output: str) -> Graph:
    """Quantising hides what a value is, so an original that has this output is asked instead."""
    return graph.original if graph.original and output in graph.original.outputs else graph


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
